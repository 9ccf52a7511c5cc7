"""What every back end has to do on every device. A subclass names the back end, the device and the options."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from enginetune.api.errors import InvalidInputsError
from enginetune.api.spec import DeviceKind
from enginetune.backends.base import LoadRequest
from enginetune.backends.options.shared import CUDA_GRAPH
from enginetune.runtime.engine import Engine
from enginetune.tuning.measure import messages
from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.measure.variants import Use, rules_for
from enginetune.tuning.search.space_builder import build_space
from tests.builders import INPUTS, assert_close, candidate, original, tuning_context


def images(rows, seed=0):
    return {"x": np.random.default_rng(seed).normal(size=(rows, 3, 32, 32)).astype(np.float32)}


def tokens(rows, length, seed=0):
    random = np.random.default_rng(seed)
    return {
        "input_ids": random.integers(0, 100, (rows, length)),
        "token_type_ids": random.integers(0, 2, (rows, length)),
        "attention_mask": np.ones((rows, length), np.int64),
    }


class BackendContract:
    backend = "onnxruntime"
    device = DeviceKind.CPU
    options = {}
    """Those that cannot apply to a model are left out for it."""

    @pytest.fixture
    def build(self, tmp_path):
        """Gives the tuning_context of one of the hard models, and this suite's candidate for it."""

        def build(name, batch_size=4, concurrency=1, **fields):
            search = fields.pop("search", {}) | {"backends": ["onnxruntime", self.backend]}
            context = tuning_context(name, tmp_path, self.device, search=search, **fields)
            space = build_space(context)
            offered = {option.name for option in space.branches[self.backend].options}
            options = {name: value for name, value in self.options.items() if name in offered}
            return context, candidate("fp32", batch_size, concurrency, self.backend, **options)

        return build

    @pytest.fixture
    def load(self, build, tmp_path):
        """Gives an engine for one of the hard models, and a function that computes what it should answer."""
        engines = []

        def load(name, batch_size=4, concurrency=1):
            context, chosen = build(name, batch_size, concurrency, search={"batchSizes": [batch_size]})
            built = Evaluator(context).export(messages.Export(candidate=chosen, folder=tmp_path / "engine")).built
            rules = rules_for(context, built, Use.SERVICE)
            request = LoadRequest(tmp_path / "engine", built)
            engines.append(Engine(request, context.model.info.signature, self.device, rules=rules))
            return engines[-1], lambda inputs: original(context.spec.model.uri, inputs)

        yield load
        for engine in engines:
            engine.close()

    def test_any_number_of_rows_gives_the_originals_outputs(self, load):
        engine, expected = load("control_cnn")
        for seed, rows in enumerate([4, 4, 1, 3, 9, 4]):
            assert_close(engine.run(images(rows, seed)), expected(images(rows, seed)))

    def test_outputs_outlive_the_next_call(self, load):
        engine, expected = load("control_cnn")
        first = engine.run(images(4, seed=1))
        engine.run(images(4, seed=2))
        assert_close(first, expected(images(4, seed=1)))

    def test_shapes_can_change_from_call_to_call(self, load):
        engine, expected = load("token_ids")
        for seed, length in enumerate([16, 2, 16, 64, 33, 16, 2]):
            assert_close(engine.run(tokens(4, length, seed)), expected(tokens(4, length, seed)))

    def test_a_shape_outside_the_range_is_refused_by_name(self, load):
        engine, _ = load("token_ids")
        with pytest.raises(InvalidInputsError, match=r"seq is 65 .* tuned for 2 to 64"):
            engine.run(tokens(4, 65))

    def test_arrays_need_not_be_contiguous(self, load):
        engine, expected = load("control_cnn")
        turned = {"x": images(4)["x"].transpose(0, 1, 3, 2)}
        assert_close(engine.run(turned), expected({"x": turned["x"].copy()}))

    def test_more_threads_than_lanes_each_get_their_own_answer(self, load):
        engine, expected = load("token_ids", concurrency=2)
        calls = [tokens(1 + seed % 6, [8, 16, 40][seed % 3], seed) for seed in range(48)]
        with ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(engine.run, calls))
        for inputs, answer in zip(calls, answers, strict=True):
            assert_close(answer, expected(inputs))

    def test_a_setting_can_change_the_shape_of_an_output(self, load):
        engine, expected = load("scalar_inputs", batch_size=1)
        x = np.random.default_rng(0).normal(size=(1, 64)).astype(np.float32)
        settings = {"temperature": np.array(0.7, np.float32), "normalise": np.array(True), "k": np.array(3)}
        assert set(settings) == set(INPUTS["scalar_inputs"]["values"])
        assert_close(engine.run({"x": x}), expected({"x": x, **settings}))
        assert_close(engine.run({"x": x, "k": 7}), expected({"x": x, **settings, "k": np.array(7)}))

    def test_control_flow_takes_either_branch(self, load):
        engine, expected = load("control_flow", batch_size=1)
        for level in (0, 5, 0):
            inputs = {"x": np.random.default_rng(0).normal(level, size=(1, 32)).astype(np.float32)}
            assert_close(engine.run(inputs), expected(inputs))

    @pytest.mark.parametrize("io", ["host", "device"])
    def test_a_trial_passes_the_gate_and_is_timed(self, build, io):
        context, chosen = build("multi_dynamic_axes", concurrency=2, objective={"io": io}, search={"batchSizes": [4]})
        result = Evaluator(context).evaluate(messages.Evaluate(candidate=chosen, seconds=0.1))
        assert result.accuracy.worst(context.spec.accuracy)[0] < 0.01
        assert result.precision == "fp32"
        assert result.timing.calls >= 6

    def test_graph_capture_is_not_offered_for_control_flow(self, build):
        context, _ = build("control_flow")
        assert CUDA_GRAPH.name not in {option.name for option in build_space(context).branches[self.backend].options}
