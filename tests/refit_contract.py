"""What a refittable engine has to do, on every back end and device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from enginetune.api.errors import InvalidInputsError
from enginetune.api.spec import DeviceKind
from enginetune.tuning.measure import messages
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.evaluator import Evaluator
from tests.backend_contract import images
from tests.builders import assert_close, candidate, original, tuning_context

SHAPES = {"c1_w": (16, 3, 3, 3), "y_w": (2048, 10), "y_b": (10,)}


def new_weights(seed, *names):
    random = np.random.default_rng(seed)
    return {name: random.normal(0, 0.1, SHAPES[name]).astype(np.float32) for name in names or SHAPES}


def with_weights(path, weights, target):
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name], tensor.name))
    onnx.save(model, target)
    return target


class RefitContract:
    backend = "onnxruntime"
    device = DeviceKind.CPU
    precision = "fp32"
    options = {}

    @pytest.fixture
    def context(self, tmp_path):
        return tuning_context("control_cnn", tmp_path, self.device, refit={"weights": ["c1_w", "y_*"]})

    @pytest.fixture
    def chosen(self):
        return candidate(self.precision, 4, 2, self.backend, **self.options)

    @pytest.fixture
    def engine(self, context, chosen):
        builder = Builder(context)
        with builder.open(builder.build(chosen)) as engine:
            engine.warm_up(images(4))
            yield engine

    @pytest.fixture
    def answers_like(self, context, engine, tmp_path):
        def check(weights):
            expected = original(with_weights(context.spec.model.uri, weights, tmp_path / "new.onnx"), images(6))
            for _ in range(2):  # Once on each lane.
                assert_close(engine.run(images(6)), expected, tolerance=1e-4 if self.precision == "fp32" else 1e-2)

        return check

    def test_refits_add_up_and_the_callers_arrays_are_free_afterwards(self, engine, answers_like):
        answers_like({})
        for seed in range(2):
            engine.refit(new_weights(seed))
            answers_like(new_weights(seed))
        engine.refit(given := new_weights(7, "y_b"))
        given["y_b"][:] = 0
        answers_like(new_weights(1) | new_weights(7, "y_b"))

    @pytest.mark.parametrize(
        ("bad", "words"),
        [
            ({"y_ww": np.zeros((2048, 10))}, "did you mean y_w"),
            ({"c2_w": np.zeros((32, 16, 3, 3))}, "not a refittable weight"),
            ({"y_w": np.zeros((10, 2048))}, "may need transposing"),
            ({"y_b": np.zeros(10, np.int32)}, "give floating point"),
            ({"y_b": np.full(10, np.nan)}, "holds nan"),
        ],
    )
    def test_one_bad_weight_changes_nothing(self, engine, answers_like, bad, words):
        with pytest.raises(InvalidInputsError, match=words):
            engine.refit(new_weights(0, "c1_w") | bad)
        answers_like({})

    def test_a_call_sees_the_old_weights_or_the_new_and_never_a_mix(self, engine):
        sets, answers = [new_weights(0), new_weights(1)], []
        for weights in sets:
            engine.refit(weights)
            answers.append(engine.run(images(12))["y"])
        with ThreadPoolExecutor(3) as pool:
            calls = [pool.submit(engine.run, images(12)) for _ in range(60)]
            for number in range(10):
                engine.refit(sets[number % 2])
        for call in calls:
            assert any(np.allclose(call.result()["y"], answer, atol=0.02) for answer in answers)

    def test_a_trial_proves_and_times_the_refit(self, context, chosen):
        result = Evaluator(context).evaluate(messages.Evaluate(candidate=chosen, seconds=0.1))
        assert result.accuracy.worst(context.spec.accuracy)[0] <= 1
        assert (result.precision, result.refit.weights) == (self.precision, 3)
