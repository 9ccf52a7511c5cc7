"""The back-end contract for OpenVINO, and what is particular to it."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import enginetune
from enginetune.api.errors import BackendUnavailableError, IncompatibleEngineError
from enginetune.api.spec import DeviceKind, Precision
from enginetune.backends.base import LoadRequest
from enginetune.backends.openvino import library
from enginetune.backends.registry import backend
from enginetune.device.discover import describe
from enginetune.runtime.inspector import Inspector
from enginetune.tuning.measure import messages
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.search.space_builder import build_space
from tests.backend_contract import BackendContract
from tests.builders import assert_close, candidate, context_for, original, quick_job, tuning_context
from tests.engines import write_engine
from tests.models import Net, tensor

SIXTEEN_BITS = [Precision.BF16, Precision.FP16]
RANGE = {"min": 1, "opt": 4, "max": 32}
needs_bf16 = pytest.mark.skipif(not library.has_instructions_for(Precision.BF16), reason="needs a CPU with bf16")


class TestDefaults(BackendContract):
    backend = "openvino"


class TestPinned(BackendContract):
    backend = "openvino"
    options = {"pin_dimensions": "1", "inference_num_threads": "1", "enable_cpu_pinning": "0"}


def ours(precision="fp32", **fields):
    return candidate(precision, backend="openvino", **fields)


def test_every_option_reaches_the_compiled_model(tmp_path):
    builder = Builder(tuning_context("control_cnn", tmp_path))
    asked = {"performance_hint": "THROUGHPUT", "num_streams": "1", "inference_num_threads": "1"}
    asked |= {"enable_hyper_threading": "0", "enable_cpu_pinning": "0"}
    with builder.open(builder.build(ours(**asked))) as engine:
        got = {name: str(Inspector(engine).session._compiled.get_property(name.upper())) for name in asked}
    assert got == asked | {"enable_hyper_threading": "False", "enable_cpu_pinning": "False"}


@needs_bf16
def test_an_attention_is_right_at_a_length_at_which_another_has_run(tmp_path):
    n = Net("two attentions")

    def attend(queries, keys, name):
        scores = n.op(
            "MatMul", [queries, n.op("Transpose", [keys], f"{name}_keys", perm=[0, 1, 3, 2])], f"{name}_scores"
        )
        return n.op("MatMul", [n.op("Softmax", [scores], f"{name}_weights", axis=-1), keys], name)

    queries, own = (n.op("MatMul", [x, n.weight(f"{x}_w", (64, 64), 0.05)], f"{x}_projected") for x in ("x", "past"))
    attend(n.op("MatMul", [attend(queries, own, "own"), n.weight("w", (64, 64), 0.1)], "between"), "source", "y")
    lengths = {"x": "tokens", "past": "past_length", "source": "source_length"}
    ports = [tensor(name, ["batch", 4, axis, 64]) for name, axis in lengths.items()]
    graph = n.build(ports, [tensor("y", ["batch", 4, "tokens", 64])])
    context = context_for(graph, tmp_path, describe(DeviceKind.CPU), dims=dict.fromkeys(lengths.values(), RANGE))
    builder, rng = Builder(context), np.random.default_rng(0)
    with builder.open(builder.build(ours("bf16"))) as engine:
        for sizes in ((2, 18, 5), (2, 7, 18), (2, 9, 9)):
            call = {
                name: rng.standard_normal((1, 4, size, 64), "f4") for name, size in zip(lengths, sizes, strict=True)
            }
            assert_close(engine.run(call), original(context.model.path, call), 0.02)


def test_short_texts_run_at_few_lengths_and_get_their_own_answers(tmp_path, monkeypatch):
    context = context_for(
        "token_ids", tmp_path, describe(DeviceKind.CPU), dims={"seq": {"min": 1, "opt": 12, "max": 40}}
    )
    builder, rng, shapes = Builder(context), np.random.default_rng(0), set()
    with builder.open(builder.build(ours(batch_size=4, pad_lengths="1"))) as engine:
        run = (session := Inspector(engine).session).run
        monkeypatch.setattr(session, "run", lambda inputs: shapes.add(inputs["input_ids"].shape) or run(inputs))
        for shape in [(3, 9), *((1, length) for length in range(1, 41))]:
            ids = rng.integers(0, 100, shape)
            call = {"input_ids": ids, "token_type_ids": ids % 2, "attention_mask": np.ones_like(ids)}
            assert_close(engine.run(call), original(context.model.path, call), 1e-4)
    assert shapes == {(3, 9), (1, 16), (1, 24), (1, 32), (1, 40)}


@pytest.mark.parametrize("precision", SIXTEEN_BITS)
def test_16_bits_are_offered_exactly_where_the_cpu_computes_in_them(tmp_path, precision):
    context = tuning_context("control_cnn", tmp_path, search={"precisions": ["fp32", precision]})
    space, evaluator = build_space(context), Evaluator(context)

    def error(at):
        return (
            evaluator.evaluate(messages.Evaluate(candidate=ours(at), seconds=0.05)).accuracy.outputs[0].relative_error
        )

    assert error("fp32") < 1e-5
    if library.has_instructions_for(precision):
        assert precision in space.branches["openvino"].precisions
        assert 1e-5 < error(precision) < 0.05
    else:
        assert space.branches["openvino"].precisions == ("fp32",)
        assert f"{precision} skipped: it needs a CPU with {precision} instructions" in space.notes


@needs_bf16
def test_a_node_that_a_repair_keeps_computes_in_fp32_and_the_others_in_bf16(tmp_path):
    context = tuning_context("control_cnn", tmp_path)
    first, *others = [node.name for node in onnx.load(context.model.path).graph.node if node.op_type == "Conv"]
    builder = Builder(context)

    def precisions(keep):
        with builder.open(builder.build(ours("bf16").replace(keep=keep))) as engine:
            layers = [
                node.get_rt_info() for node in Inspector(engine).session._compiled.get_runtime_model().get_ordered_ops()
            ]
        convolutions = [layer for layer in layers if layer["layerType"].astype(str) == "Convolution"]
        return [layer["runtimePrecision"].astype(str) for layer in convolutions]

    assert precisions(()) == ["bf16"] * (1 + len(others))
    assert precisions((first,)) == ["f32"] + ["bf16"] * len(others)


@needs_bf16
def test_bf16_is_repaired(tmp_path):
    # A large number is added and taken off again, which leaves nothing in bf16.
    net = Net("offset")
    offset = net.const("offset", np.full(64, 3000))
    raised = net.op("Add", [net.dense("x", 64, 64, "first"), offset], "raised")
    lowered = net.op("Sub", [net.op("MatMul", [raised, net.const("same", np.eye(64))], "copied"), offset], "lowered")
    net.dense(lowered, 64, 64, "y")
    model = net.build([tensor("x", ["n", 64])], [tensor("y", ["n", 64])])
    evaluator = Evaluator(context_for(model, tmp_path, describe(DeviceKind.CPU)))

    def error(keep):
        request = messages.Evaluate(candidate=ours("bf16").replace(keep=keep), seconds=0.05)
        return evaluator.evaluate(request).accuracy.outputs[0].relative_error

    keep = evaluator.repair(messages.Repair(candidate=ours("bf16"), seconds=60)).keep
    assert keep == ("copied",)
    assert 1e-4 < error(keep) < 0.01 < error(())


def test_a_bf16_engine_is_refused_on_a_cpu_without_it(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "has_instructions_for", lambda _: False)
    folder = write_engine(tmp_path / "engine", backend="openvino", precision="bf16", runtimeVersion=library.VERSION)
    with pytest.raises(IncompatibleEngineError, match=r"computes in bf16, which .* lacks"):
        enginetune.load(folder)


def test_int8_runs_int8_kernels(tmp_path):
    context = tuning_context("control_cnn", tmp_path, search={"precisions": ["int8"]})
    result = Evaluator(context).evaluate(messages.Evaluate(candidate=ours("int8"), seconds=0.05))
    assert (result.precision, result.accuracy.outputs[0].relative_error < 0.1) == ("int8", True)

    builder = Builder(context)
    with builder.open(builder.build(ours("int8"))) as engine:
        layers = [node.get_rt_info() for node in Inspector(engine).session._compiled.get_runtime_model().get_ops()]
        kinds = {
            layer["runtimePrecision"].astype(str) for layer in layers if layer["layerType"].astype(str) == "Convolution"
        }
    assert kinds
    assert kinds <= {"u8", "i8"}


def test_layers_are_timed_under_the_models_own_names(tmp_path):
    context = tuning_context("control_cnn", tmp_path)
    layers = Evaluator(context).profile(messages.Profile(candidate=ours())).layers
    assert {layer.name for layer in layers} & {node.name for node in onnx.load(context.model.path).graph.node}
    assert layers[0].ms > 0


def test_it_is_left_out_of_a_job_that_refits(tmp_path):
    space = build_space(tuning_context("control_cnn", tmp_path, refit={}))
    assert "openvino skipped: OpenVINO cannot take new weights, which spec.refit asks for." in space.notes
    with pytest.raises(BackendUnavailableError, match="cannot take new weights"):
        build_space(tuning_context("control_cnn", tmp_path, refit={}, search={"backends": ["openvino"]}))


def test_tensors_keep_their_names_whatever_openvino_merges_or_drops(tmp_path):
    net = Net("aliases")
    net.op("Identity", ["x"], "same")
    net.op("Identity", [net.op("Relu", ["x"], "y")], "again")
    net.op("Greater", ["x", "y"], "mask")
    outputs = [tensor(name, ["n", 4]) for name in ("same", "y", "again")] + [
        tensor("mask", ["n", 4], onnx.TensorProto.BOOL)
    ]
    onnx.save(net.build([tensor("unused", ["n", 2]), tensor("x", ["n", 4])], outputs), path := tmp_path / "m.onnx")
    inputs = {"unused": np.ones((1, 2), np.float32), "x": np.array([[1, -2, 3, -4]], np.float32)}
    inputs["x"].flags.writeable = False

    session = backend("openvino").load_host(LoadRequest(path.rename(tmp_path / "model.onnx").parent, ours()))
    expected, got = original(tmp_path / "model.onnx", inputs), session.run(inputs)
    assert list(session.input_types) == ["unused", "x"]
    assert_close({name: got[name] for name in expected}, expected)


def test_a_job_on_it_alone_is_measured_against_the_baseline(tmp_path):
    context = tuning_context("control_cnn", tmp_path, DeviceKind.CPU)
    status = enginetune.tune(quick_job(context.spec.model.uri, search={"backends": ["openvino"]}), output=tmp_path)
    (target,) = status.targets
    assert (target.trials.completed, target.trials.failed) == (3, 0)


def test_openvinos_telemetry_is_never_loaded(tmp_path):
    # A package of that name that would leave a mark, ahead of the real one.
    (tmp_path / "openvino_telemetry.py").write_text("open(__file__ + '.imported', 'w')")
    script = """
import sys
sys.path.insert(0, sys.argv[1])
from enginetune.backends.openvino import library
from openvino.tools.ovc import telemetry_utils
print(telemetry_utils.tm.__name__)
"""
    used = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert (used.strip(), list(tmp_path.glob("*.imported"))) == ("openvino.tools.ovc.telemetry_stub", [])
