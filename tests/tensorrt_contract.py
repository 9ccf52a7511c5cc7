"""The back-end contract for TensorRT, and what its sessions have to do beyond it."""

import functools
import gc
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from enginetune.api.errors import CandidateError, InvalidInputsError
from enginetune.api.spec import DeviceKind
from enginetune.backends.base import LoadRequest, Profiling, Refitting
from enginetune.backends.context import TuningContext
from enginetune.backends.options.shared import CUDA_GRAPH
from enginetune.backends.registry import backend
from enginetune.device.cuda import Buffer
from enginetune.device.discover import describe
from enginetune.graph.recipe import Graph
from enginetune.model.prepare import prepare_model
from enginetune.runtime.cuda.runner import CudaRunner
from enginetune.runtime.cuda.transfer import upload
from enginetune.tuning.measure import messages
from enginetune.tuning.measure.builder import Build, Builder, request_for
from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.measure.variants import Use
from tests import odd_models
from tests.backend_contract import images
from tests.builders import assert_close, candidate, context_for, original, spec, tuning_context
from tests.gpu_contract import GpuContract
from tests.models import Net, batch_norms, passthrough, tensor

TENSORRT = backend("tensorrt")


def open_runner(context, batch_size=4, refittable=(), fixed_shapes=True, profile=False, **options):
    chosen = candidate("fp32", batch_size, backend="tensorrt", **options)
    request = request_for(context, Graph(context.model.path, chosen.precision), chosen)
    folder = TENSORRT.build(replace(request, refittable=refittable))
    load = functools.partial(TENSORRT.load_device, LoadRequest(folder, chosen, profile=profile))
    return CudaRunner(load, capture=CUDA_GRAPH.is_set_in(options), fixed_shapes=fixed_shapes)


def answer(runner, inputs, **types):
    runner.submit(inputs)
    return runner.result(types or {"y": np.float32})


def on_device(runner, array):
    placed = Buffer(array.nbytes).tensor(array.shape, array.dtype)
    upload(array, placed, runner.stream)
    return placed


def mixed_traffic(folder, device):
    net = Net("tokens")
    net.op("Relu", [net.op("MatMul", ["x", net.weight("w", (8, 8), 0.3)], "product")], "y")
    model = net.build([tensor("x", ["n", "length", 8])], [tensor("y", ["n", "length", 8])])
    calls = [(2, 8, 1), (1, 8, 50), (4, 16, 30), (9, 64, 10)]
    traffic = [{"rows": rows, "dims": {"length": length}, "share": share} for rows, length, share in calls]
    return context_for(model, folder, device, dims={"length": {"min": 1, "opt": 16, "max": 64}}, traffic=traffic)


class TensorRtContract(GpuContract):
    backend = "tensorrt"

    def test_resident_tensors_give_the_answer_to_their_latest_values(self, load):
        engine, expected = load("control_cnn")
        with engine.resident(images(4, seed=1)) as batch:
            for seed in (2, 3):
                batch.write(images(4, seed))
                batch.run()
                assert_close(batch.read(), expected(images(4, seed)))


class PartsContract:
    @pytest.fixture(params=[{}, {"enable_cuda_graph": "1"}], ids=["plain", "captured"])
    def check(self, request, tmp_path):
        def check(model, rows, calls, **fields):
            """Holds a copy of the engine against the original, and returns the operators that TensorRT left."""
            builder = Builder(context := context_for(model, tmp_path, describe(DeviceKind.CUDA), **fields))
            build = builder.build(candidate("fp32", rows, backend="tensorrt", **request.param))
            build.copy_to(tmp_path / "engine")
            with builder.open(Build(tmp_path / "engine", build.candidate), Use.TRIAL) as engine:
                for call in calls:
                    assert_close(engine.run(call), original(context.model.path, call), 1e-3)
                assert not engine.original_calls
            return {name for program in build.programs.summary for name in program.operators or ()}

        return check

    def test_a_node_that_the_parser_lacks_costs_only_itself(self, check):
        sizes = [(3, 16, 16), (1, 8, 8), (2, 9, 39), (7, 40, 40), (3, 16, 16)]
        calls = [odd_models.pictures(*size, seed) for seed, size in enumerate(sizes)]
        dims = {axis: {"min": 8, "opt": 16, "max": 40} for axis in ("height", "width")}
        assert check(odd_models.determinants(), 3, calls, dims=dims) == {"Det"}

    def test_a_cut_graph_leaves_what_the_data_shapes_to_onnxruntime_too(self, check):
        samples = {"x": np.stack([odd_models.pictures(seed=seed, level=seed / 40)["x"][0] for seed in range(8)])}
        calls = [
            {"x": level + np.eye(16, dtype=np.float32) / 4 + np.zeros((1, 3, 1, 1), np.float32)}
            for level in (0.1, 2, -0.5, 0.1)
        ]
        left = check(odd_models.detector_with_determinant(), 1, calls, samples=samples)
        assert {"Det", "NonMaxSuppression"} <= left


class SessionContract:
    @pytest.fixture
    def precision(self):
        return "fp32"

    @pytest.fixture
    def cnn(self, tmp_path):
        return tuning_context("control_cnn", tmp_path, DeviceKind.CUDA)

    @pytest.fixture
    def positives(self, tmp_path):
        """A model whose output has a column for each positive input."""
        if TENSORRT.version(describe(DeviceKind.CUDA)).startswith("rtx"):
            pytest.skip("TensorRT-RTX cannot parse NonZero")
        net = Net("positives")
        net.op("NonZero", [net.op("Relu", ["x"], "positive")], "y")
        model = net.build([tensor("x", [1, 512])], [tensor("y", [2, "found"], onnx.TensorProto.INT64)])
        onnx.save(model, tmp_path / "model.onnx")
        (tmp_path / "prepared").mkdir()
        job = spec(tmp_path / "model.onnx")
        return TuningContext(prepare_model(job, tmp_path / "prepared"), job, describe(DeviceKind.CUDA), tmp_path)

    def test_the_data_can_decide_the_shape_of_an_output(self, positives):
        runner = open_runner(positives, 1, fixed_shapes=False)
        for count in (3, 500, 0, 40):
            x = np.where(np.arange(512) < count, 1, -1).astype(np.float32)[None]
            np.testing.assert_array_equal(answer(runner, {"x": x}, y=np.int64)["y"], np.nonzero(x > 0))

    def test_such_an_output_can_be_bound_while_its_shape_stays(self, positives):
        runner = open_runner(positives, 1)
        x = np.where(np.arange(512) < 100, 1, -1).astype(np.float32)[None]
        for moved in (x, x[:, ::-1]):
            np.testing.assert_array_equal(answer(runner, {"x": moved}, y=np.int64)["y"], np.nonzero(moved > 0))
        with pytest.raises(CandidateError, match=r"'y' has shape \(2, 412\), but was bound with shape \(2, 100\)"):
            answer(runner, {"x": -x}, y=np.int64)

    def test_an_output_allocator_is_set_once(self, positives):
        """The bindings keep a reference for each time that it is set."""
        runner, x = open_runner(positives, 1, fixed_shapes=False), np.ones((1, 512), np.float32)
        references = []
        for _ in range(3):
            answer(runner, {"x": x}, y=np.int64)
            references.append(sys.getrefcount(runner.session._outputs["y"]))
        assert len(set(references)) == 1

    @pytest.mark.parametrize("captured", ["0", "1"])
    def test_an_input_can_be_an_output_too(self, tmp_path, captured):
        context = context_for(passthrough(), tmp_path, describe(DeviceKind.CUDA))
        inputs = {"x": np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)}
        got = answer(open_runner(context, enable_cuda_graph=captured), inputs, y=np.float32, x=np.float32)
        assert_close(got, original(context.model.path, inputs))

    def test_a_context_goes_with_the_graph_that_was_captured_from_it(self, tmp_path, monkeypatch):
        monkeypatch.setattr("enginetune.runtime.cuda.runner._MAX_BOUND_SHAPES", 4)
        context = tuning_context("multi_dynamic_axes", tmp_path, DeviceKind.CUDA)
        runner = open_runner(context, 1, enable_cuda_graph="1")
        # Each larger size ends the graphs before it. The last two replay graphs after others have been captured.
        for side in (*range(8, 33, 4), *range(28, 7, -4), 32, 28):
            inputs = {"x": np.ones((1, 3, side, side), np.float32)}
            assert_close(answer(runner, inputs), original(context.model.path, inputs))
        kind, plan = type(runner.session._contexts[0]), runner.session._plan
        assert len([each for each in gc.get_objects() if type(each) is kind and each._plan is plan]) <= 4 + 1

    @pytest.mark.parametrize(("captured", "fixed_shapes"), [("0", False), ("0", True), ("1", True)])
    def test_a_call_runs_in_the_nearest_profile_that_holds_it(self, tmp_path, monkeypatch, captured, fixed_shapes):
        context = mixed_traffic(tmp_path, describe(DeviceKind.CUDA))
        runner = open_runner(context, fixed_shapes=fixed_shapes, optimization_profiles="3", enable_cuda_graph=captured)
        kind, used = type(runner.session._contexts[0]), []
        enqueue = kind.enqueue
        monkeypatch.setattr(
            kind, "enqueue", lambda c: (used.append(c._context.active_optimization_profile), enqueue(c))
        )
        for size, profile in {(4, 64): 2, (1, 8): 1, (4, 16): 0, (1, 3): 1, (1, 9): 0, (3, 50): 2}.items():
            used.clear()
            for seed in range(3):
                inputs = {"x": np.random.default_rng(seed).normal(size=(*size, 8)).astype(np.float32)}
                assert_close(answer(runner, inputs), original(context.model.path, inputs))
            assert set(used) == {profile}

    def test_batch_norms_are_refitted_by_default(self, tmp_path, precision):
        context = context_for(batch_norms(), tmp_path, describe(DeviceKind.CUDA), refit={})
        chosen = candidate(precision, 2, backend="tensorrt", pin_dimensions="1")
        result = Evaluator(context).evaluate(messages.Evaluate(candidate=chosen, seconds=0.02))
        assert (result.accuracy.worst(context.spec.accuracy)[0] <= 1, result.refit.weights) == (True, 9)

    def test_a_shape_input_outside_its_range_is_refused_by_name(self, tmp_path):
        context = tuning_context("scalar_inputs", tmp_path, DeviceKind.CUDA)
        runner = open_runner(context, 1, fixed_shapes=False, shape_input_headroom="2")
        inputs = {"x": np.ones((1, 64), np.float32), "temperature": np.float32(1), "normalise": np.True_}
        assert answer(runner, inputs | {"k": np.int64(6)}, values=np.float32, indices=np.int64)["values"].shape == (
            1,
            6,
        )
        with pytest.raises(InvalidInputsError, match=r"'k' is \[7\], but this engine was built for \[2\] to \[6\]"):
            runner.submit(inputs | {"k": np.int64(7)})

    def test_a_shape_outside_the_profile_is_an_error_and_the_session_goes_on(self, cnn):
        runner = open_runner(cnn)
        answer(runner, images(4))
        with pytest.raises(CandidateError, match=r"could not take input 'x' with shape \[5, 3, 32, 32\]"):
            runner.submit(images(5))
        assert_close(answer(runner, images(4, seed=1)), original(cnn.model.path, images(4, seed=1)))

    def test_layers_are_timed_on_request(self, cnn):
        runner = open_runner(cnn, profile=True)
        answer(runner, images(4))
        assert isinstance(runner.session, Profiling)
        layers = runner.session.layer_times()
        assert sum(layer.ms for layer in layers) > 0
        assert {layer.operator for layer in layers} - {"Layer"}

    def test_only_a_refittable_plan_offers_to_refit(self, cnn):
        assert not isinstance(open_runner(cnn).session, Refitting)

    def test_refits_add_up_and_leave_other_sessions_alone(self, cnn, tmp_path):
        names = ["c1_w", "c1_b", "y_w", "y_b"]
        runner, other = (open_runner(cnn, refittable=names) for _ in range(2))
        before, model = answer(runner, images(4)), onnx.load(cnn.model.path)
        weights = {weight.name: weight for weight in model.graph.initializer}
        # One of a node's weights alone, so that the other has to come from the build, and then from an earlier refit.
        for seed, changed in enumerate([["y_w"], ["y_b", "c1_w"], ["y_w"], names]):
            random = np.random.default_rng(seed)
            new = {name: random.normal(0, 0.2, weights[name].dims).astype(np.float32) for name in changed}
            runner.session.refit({name: on_device(runner, array) for name, array in new.items()})
            for name, array in new.items():
                weights[name].CopyFrom(onnx.numpy_helper.from_array(array, name))
            onnx.save(model, tmp_path / "refitted.onnx")
            assert_close(answer(runner, images(4)), original(tmp_path / "refitted.onnx", images(4)))
        assert_close(answer(other, images(4)), before)

    @pytest.mark.parametrize(
        ("name", "array", "message"),
        [
            ("c2_b", np.ones(32, np.float32), "no refittable weights named 'c2_b'"),
            ("c1_b", np.ones(15, np.float32), "holds 'c1_b' as 16 values of float32, not 15 of float32"),
            ("c1_b", np.ones(16, np.float16), "holds 'c1_b' as 16 values of float32, not 16 of float16"),
        ],
    )
    def test_a_refused_refit_changes_nothing(self, cnn, name, array, message):
        runner = open_runner(cnn, refittable=["y_b", "c1_b"])
        with pytest.raises(CandidateError, match=message):
            runner.session.refit({"y_b": on_device(runner, np.ones(10, np.float32)), name: on_device(runner, array)})
        unchanged = next(w for w in onnx.load(cnn.model.path).graph.initializer if w.name == "c1_b")
        runner.session.refit({"c1_b": onnx.numpy_helper.to_array(unchanged)})
        assert_close(answer(runner, images(4)), original(cnn.model.path, images(4)))

    def test_a_captured_engine_passes_the_gate_with_other_weights(self, tmp_path, precision):
        context = tuning_context("control_cnn", tmp_path, DeviceKind.CUDA, refit={"weights": ["*_w", "y_b"]})
        chosen = candidate(precision, 2, concurrency=2, backend="tensorrt", enable_cuda_graph="1")
        result = Evaluator(context).evaluate(messages.Evaluate(candidate=chosen, seconds=0.1))
        assert result.accuracy.worst(context.spec.accuracy)[0] <= 1
        assert (result.precision, result.refit.weights) == (precision, 4)
