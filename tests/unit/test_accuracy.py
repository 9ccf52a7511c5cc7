"""The gate must fail every kind of wrong answer."""

import numpy as np
import pytest

from enginetune.api.accuracy import AccuracyLimits
from enginetune.model.prepared import Purpose
from enginetune.tuning.measure.accuracy import AccuracyReport, OutputTally
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from tests.builders import original, tuning_context

RIGHT = np.array([[3.0, 0.0, 4.0]], np.float32)


def verdict(*pairs, repeatable=True, **limits):
    tally = OutputTally("y", repeatable=repeatable)
    for got, expected in pairs:
        tally.add(np.asarray(got, getattr(got, "dtype", expected.dtype)), expected)
    return AccuracyReport(outputs=[tally.result()]).worst(AccuracyLimits(**limits))


def test_the_error_is_that_of_the_worst_sample_not_the_mean():
    excess, text = verdict(*[(RIGHT, RIGHT)] * 99, ([[3, 0.1, 4]], RIGHT))
    assert excess == pytest.approx(2)
    assert text == "output 'y' has a relative error of 0.02; spec.accuracy.maxRelativeError is 0.01"


@pytest.mark.parametrize(
    ("got", "words"),
    [
        ([[3, np.nan, 4]], "NaN or infinity"),
        ([[3, np.inf, 4]], "NaN or infinity"),
        ([3, 0, 4], "has shape [3], not [1, 3]"),
        (RIGHT.astype(np.float16), "has type float16"),
    ],
)
def test_no_limit_is_loose_enough_for(got, words):
    excess, text = verdict((got, RIGHT), max_relative_error=1e9)
    assert excess > 1
    assert words in text


def test_infinities_of_the_original_must_be_kept():
    masked = np.array([[1, -np.inf]], np.float32)
    assert verdict((masked, masked))[0] == 0
    assert verdict(([[1, -65504]], masked))[0] > 1


def test_an_all_zero_reference_still_catches_a_wrong_answer():
    assert verdict((RIGHT, RIGHT), (RIGHT, 0 * RIGHT))[0] > 1


def test_neighbouring_indices_are_as_wrong_as_distant_ones():
    indices = np.array([[100_000, 200_000]])
    assert verdict((indices + np.array([0, 1]), indices))[0] == pytest.approx(50)


def test_cosine_and_top1_limits_apply_on_their_own():
    close = np.array([[1.0, 1.001]], np.float32)
    assert verdict((close[:, ::-1], close))[0] < 1
    assert "minTop1Agreement" in verdict((close[:, ::-1], close), min_top1_agreement=0.99)[1]
    assert "minCosine" in verdict((-close, close), max_relative_error=10, min_cosine=0.9)[1]
    assert verdict((close, close), min_cosine=1, min_top1_agreement=1)[0] <= 1


def test_an_unrepeatable_output_only_has_to_be_finite():
    assert verdict((RIGHT + 5, RIGHT), repeatable=False)[0] == 0
    assert verdict((RIGHT * np.nan, RIGHT), repeatable=False)[0] > 1


class TestGate:
    @pytest.fixture
    def context(self, tmp_path):
        return tuning_context("token_ids", tmp_path)

    def check(self, context, run, rows=4, **limits):
        return AccuracyCheck(context.model, Purpose.SEARCH).check((run, rows)).worst(AccuracyLimits(**limits))

    @pytest.mark.parametrize("rows", [1, 4, 50])
    def test_the_original_passes(self, context, rows):
        assert self.check(context, lambda inputs: original(context.model.path, inputs), rows)[0] < 0.01

    @pytest.mark.parametrize("rows", [1, 50])
    def test_replaying_the_first_answer_fails_under_any_limit(self, context, rows):
        answers = {}

        def replay(inputs):
            return answers.setdefault(inputs["input_ids"].shape, original(context.model.path, inputs))

        assert "the same for different inputs" in self.check(context, replay, rows, max_relative_error=1e9)[1]

    @pytest.mark.parametrize("length", [2, 16, 64])
    def test_being_wrong_at_one_shape_only_fails(self, context, length):
        def run(inputs):
            wrong = inputs["input_ids"].shape[1] == length
            return {"y": original(context.model.path, inputs)["y"] * np.float32(1.1 if wrong else 1)}

        assert self.check(context, run)[0] > 1

    def test_being_wrong_in_the_last_row_only_fails(self, context):
        def run(inputs):
            outputs = original(context.model.path, inputs)
            outputs["y"][-1] = outputs["y"][0]
            return outputs

        assert self.check(context, run, rows=32)[0] > 1


def test_a_pipelines_scores_are_judged_by_the_probabilities_that_callers_get():
    def error(pairs, activation):
        tally = OutputTally("logits", activation=activation)
        for pair in pairs:
            tally.add(*np.array(pair, np.float32))
        return tally.result().relative_error

    close_call = [([100.4, 100], [100, 100])]
    assert error(close_call, None) < 0.01 < error(close_call, "softmax") == pytest.approx(0.0987, abs=1e-4)
    near_zero = [([0.02], [0.01]), ([8], [8]), ([-9], [-9])]
    assert error(near_zero, "none") < 0.01 < error(near_zero, None)
