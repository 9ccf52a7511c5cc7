"""Limits for each output, and tasks."""

import numpy as np
import pytest

from enginetune.api.accuracy import AccuracyLimits, Task
from enginetune.api.errors import InvalidSamplesError, InvalidSpecError
from enginetune.api.figures import OutputAccuracy
from enginetune.api.signature import TensorSpec
from enginetune.model.outputs import class_scores
from enginetune.model.prepared import Purpose
from enginetune.model.sample_formats.preprocessor import class_numbers
from enginetune.tuning.labels import check_task
from enginetune.tuning.measure.accuracy import AccuracyReport
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.task_metrics import Answers, register, score
from tests.builders import original
from tests.models import mlp
from tests.preparing import Preparer

RNG = np.random.default_rng(0)


def scored(before, after, labels=None, scores=(None, None), **task):
    sides = Answers(list(before), scores[0]), Answers(list(after), scores[1])
    return score(Task(output="y", **task), *sides, None if labels is None else list(np.array(labels)), exact=False)


def test_accuracy_is_against_the_labels_and_its_drop_has_an_interval():
    labels = np.arange(400) % 3
    before, after = np.eye(3)[labels], np.eye(3)[labels]
    before[:40], after[:60] = before[:40, [1, 2, 0]], after[:60, [1, 2, 0]]
    found = scored(before, after, labels)
    assert (found.original, found.value, found.drop, found.samples) == (0.9, 0.85, 0.05, 400)
    assert (found.low, found.high) == pytest.approx((0.03, 0.072), abs=0.006)


@pytest.mark.parametrize("outputs", [[[0.9], [0.2], [0.4]], [[3.0], [-2.0], [-0.1]], [1, 0, 0]])
def test_one_value_decides_between_two_classes(outputs):
    assert scored(np.array(outputs), np.array(outputs), [1, 0, 1]).value == pytest.approx(2 / 3)


@pytest.mark.parametrize(("count", "doubts"), [(100, 1), (1000, 0)])
def test_no_failure_among_few_samples_does_not_vouch_for_a_limit(count, doubts):
    answers = np.eye(2)[labels := np.arange(count) % 2]
    report = AccuracyReport(outputs=[], task=scored(answers, answers, labels))
    assert len(report.doubts(AccuracyLimits(task={"maxDrop": 0.005}))) == doubts


def test_f1_shows_the_loss_of_a_rare_class_that_accuracy_hides():
    labels = np.repeat([0, 1], [98, 2])
    found = scored(np.eye(2)[labels], np.eye(2)[labels * 0], labels, metric="f1")
    assert (found.original, found.value) == (1, pytest.approx(98 / 198, abs=1e-5))


def test_f1_of_several_labels_for_each_sample_is_the_mean_over_their_columns():
    labels, logits = [[1, 0], [1, 1], [0, 0]], np.array([[2.0, -2], [-2, 2], [-2, -2]])
    assert scored(logits, logits, labels, metric="f1").value == pytest.approx((2 / 3 + 1) / 2)


def test_the_cosine_is_the_mean_over_the_samples_and_chance_is_one_embedding_for_all():
    before = np.random.default_rng(1).standard_normal((100, 16)) + 2
    after = 3 * before
    after[0] *= -1
    found = scored(before, after, metric="cosine")
    assert (found.original, found.value) == (1, 0.98)
    assert 0.85 < found.chance < 0.95


def test_for_regression_a_larger_error_is_a_drop():
    found = scored(np.array([[1.0], [2.0]]), np.array([[1.5], [2.5]]), [1, 1], metric="regression")
    assert (found.original, found.value, found.drop) == (0.5, 1, 0.5)


def test_ranking_compares_the_best_of_a_list_or_the_order_of_single_scores():
    lists = np.array([[9.0, 8, 1, 0], [9, 8, 1, 0]])
    assert scored(lists, np.array([[8.0, 9, 0, 1], [9, 0, 8, 1]]), metric="ranking", top_k=2).value == 0.75
    singles = np.arange(5.0)[:, None]
    assert scored(singles, singles[[1, 0, 2, 3, 4]], metric="ranking").value == 0.9


def test_retrieval_asks_only_that_neighbours_stay_neighbours():
    vectors = RNG.normal(size=(60, 16))
    turned = 3 * vectors @ np.linalg.qr(RNG.normal(size=(16, 16)))[0]
    assert scored(vectors, turned, metric="retrieval").value == 1
    assert scored(vectors, RNG.permutation(vectors), metric="retrieval").value < 0.3


BOXES = np.array([[0, 0, 10, 10, 0.9, 1], [20, 20, 40, 40, 0.51, 2], [5, 5, 9, 9, 0.1, 1]])


@pytest.mark.parametrize(
    ("boxes", "agreement"),
    [
        (BOXES[::-1] + np.array([1, 0, 1, 0, -0.02, 0]), 1),
        (BOXES[:1], 2 / 3),
        (BOXES + np.array([6, 0, 6, 0, 0, 0]), 0.5),
        (BOXES + np.array([0, 0, 0, 0, 0, 1]), 0),
        (BOXES[:0], 0),
    ],
)
def test_detection_matches_boxes_by_their_overlap_and_class(boxes, agreement):
    assert scored([BOXES] * 2, [boxes] * 2, metric="detection").value == pytest.approx(agreement)


def test_detection_reads_centres_and_the_logits_of_another_output():
    boxes, logits = np.array([[5.0, 5, 4, 4], [50, 50, 4, 4]]), np.array([[3.0, -3], [-4, -5]])
    task = {"metric": "detection", "box_format": "cxcywh"}
    assert scored([boxes] * 2, [boxes + 0.3] * 2, scores=([logits] * 2,) * 2, **task).value == 1
    assert scored([boxes] * 2, [boxes] * 2, scores=([logits] * 2, [logits[:, ::-1]] * 2), **task).value == 0


def test_any_callable_is_a_metric():
    def recall(outputs, labels):
        return (outputs[labels == 1] > 0).mean()

    before, labels = np.ones(40), np.arange(40) % 2
    found = scored(before, np.where(np.arange(40) < 10, -1, before), labels, metric="python", function=register(recall))
    assert (found.metric, found.drop) == ("recall", 0.25)


REPORT = AccuracyReport(
    outputs=[OutputAccuracy(name="y", relative_error=0.04), OutputAccuracy(name="z", relative_error=0.002)],
    task=scored(np.eye(2)[[1, 0] * 50], np.eye(2)[[1, 0] * 49 + [1, 1]], [1, 0] * 50),
)


@pytest.mark.parametrize(
    ("limits", "violation"),
    [
        ({}, "accuracy.maxRelativeError is 0.01"),
        ({"task": {}}, "accuracy.maxRelativeError is 0.01"),
        ({"outputs": {"y": {"check": False}}}, None),
        ({"outputs": {"y": {"maxRelativeError": 0.05}}}, None),
        (
            {"maxRelativeError": 0.1, "outputs": {"z": {"maxRelativeError": 0.001}}},
            "outputs.z.maxRelativeError is 0.001",
        ),
        ({"task": {"maxDrop": 0.01}}, None),
        ({"task": {"maxDrop": 0.005}}, "accuracy.task.maxDrop is 0.005"),
        ({"task": {"maxDrop": 0.3}}, "accuracy.maxRelativeError is 0.01"),
        ({"task": {"maxDrop": 0.01}, "maxRelativeError": 0.03}, "accuracy.maxRelativeError is 0.03"),
    ],
)
def test_which_limit_counts(limits, violation):
    excess, text = REPORT.worst(AccuracyLimits.model_validate(limits))
    assert (excess > 1, (violation or "") in text) == (bool(violation), True)


CLASSES, VALUES = RNG.integers(0, 5, 300), RNG.normal(size=(300, 1))
SCORES, RARE = np.eye(5)[CLASSES], np.arange(300) < 2


def hits(outputs, labels):
    return (outputs.argmax(-1) == labels).mean()


@pytest.mark.parametrize(
    ("outputs", "labels", "task", "can_fail"),
    [
        (SCORES, CLASSES, {}, True),
        (SCORES, RNG.permutation(CLASSES), {}, False),
        (SCORES, np.full(300, -1), {}, False),
        (np.eye(2)[RARE * 1], RARE * 1, {}, False),
        (VALUES, VALUES + 0.1, {"metric": "regression"}, True),
        (VALUES, 100 * VALUES + 500, {"metric": "regression"}, False),
        (VALUES, None, {"metric": "ranking"}, True),
        (0 * VALUES, None, {"metric": "ranking"}, False),
        (RNG.normal(size=(60, 8)), None, {"metric": "retrieval"}, True),
        (RNG.normal(size=(2, 8)), None, {"metric": "retrieval"}, False),
        ([BOXES] * 20, None, {"metric": "detection"}, True),
        ([BOXES[2:]] * 20, None, {"metric": "detection"}, False),
        (SCORES, CLASSES, {"metric": "python", "function": register(hits)}, True),
        (SCORES, CLASSES + 1, {"metric": "python", "function": register(hits)}, False),
        (SCORES, CLASSES, {"metric": "python", "function": register(lambda *both: -hits(*both))}, False),
        (SCORES, None, {"metric": "python", "function": register(lambda *_: 1)}, False),
    ],
)
def test_a_task_replaces_the_limit_on_the_error_only_if_it_can_fail(outputs, labels, task, can_fail):
    report = REPORT.replace(task=scored(outputs, outputs, labels, **task))
    assert (report.worst(AccuracyLimits(task={"maxDrop": 0.01}))[0] <= 1) == can_fail


def test_an_engine_whose_score_is_no_number_fails():
    function = register(lambda outputs, _: outputs.mean() if outputs.min() >= 0 else np.nan)
    assert scored(VALUES**2, VALUES, metric="python", function=function).drop > 1e9


def test_top1_agreement_is_for_scores_and_not_for_boxes_or_features():
    shapes = {
        "logits": [1, 100, 92],
        "pred_boxes": [1, 100, 4],
        "out2": [1, 9, 4],
        "out3": [1, 8, 7, 7],
        "out4": [1, 10],
    }
    outputs = [TensorSpec(name=name, dtype="float32", shape=shape) for name, shape in shapes.items()]
    assert class_scores(outputs) == ["logits", "out4"]


class TestPrepared:
    x = RNG.standard_normal((300, 64), np.float32)

    @pytest.mark.parametrize("rows", [1, 8])
    def test_labels_stay_with_their_samples_and_the_final_ones_are_unseen(self, tmp_path, rows):
        prepare = Preparer(tmp_path)
        labels = original(prepare.spec(mlp("task")).model.uri, {"x": self.x})["y"].argmax(1)
        model = prepare(
            mlp("task"), samples={"x": self.x, "gold": labels}, accuracy={"task": {"labels": "gold", "maxDrop": 0}}
        )
        check = AccuracyCheck(model, Purpose.HOLDOUT)
        right = check.check((lambda inputs: original(model.path, inputs), rows)).task
        wrong = check.check((lambda inputs: {"y": -original(model.path, inputs)["y"]}, rows)).task
        assert (right.original, right.value, right.high, right.samples, wrong.value) == (1, 1, 0, 136, 0)
        seen = [*model.examples_of(Purpose.SEARCH, "task"), *model.examples(Purpose.CALIBRATION)]
        unseen = model.examples_of(Purpose.HOLDOUT, "task")
        assert not {e.inputs["x"].tobytes() for e in seen} & {e.inputs["x"].tobytes() for e in unseen}

    @pytest.mark.parametrize(
        ("metric", "labels_from", "words"),
        [
            ("accuracy", lambda y: np.minimum(y.argmax(1) + 1, 9), "count from 1"),
            ("accuracy", lambda y: 9 - y.argmax(1), "number the classes in another way"),
            ("regression", lambda y: 5 * y + 30, "about 5 times its values, plus 30"),
        ],
    )
    def test_a_mistake_in_the_labels_is_named(self, tmp_path, metric, labels_from, words):
        prepare = Preparer(tmp_path)
        labels = labels_from(original(prepare.spec(mlp("task")).model.uri, {"x": self.x})["y"])
        model = prepare(mlp("task"), samples={"x": self.x, "label": labels}, accuracy={"task": {"metric": metric}})
        assert words in check_task(model, None)[0]
        with pytest.raises(InvalidSamplesError, match=words):
            check_task(model, 0.01)

    def test_labels_that_tell_nothing_keep_the_limit_on_the_error(self, tmp_path):
        samples = {"x": self.x, "label": np.arange(300) % 10}
        model = Preparer(tmp_path)(mlp("task"), samples=samples, accuracy={"task": {"maxDrop": 0.01}})
        assert "maxRelativeError still holds. Check that the labels belong" in check_task(model, 0.01)[0]

    @pytest.mark.parametrize(
        ("labels", "accuracy", "error", "words"),
        [
            ({}, {"task": {}}, InvalidSamplesError, "needs labels"),
            ({"label": np.zeros(300)}, {"task": {"labels": "lable"}}, InvalidSamplesError, "did you mean label"),
            ({"label": np.zeros(7)}, {"task": {}}, InvalidSamplesError, "300 samples, and labels of the shape"),
            ({"label": np.full(300, 10)}, {"task": {}}, InvalidSamplesError, "label 10 is not among the classes"),
            ({"label": np.full(300, np.nan)}, {"task": {}}, InvalidSamplesError, "NaN"),
            ({"label": np.zeros((300, 5))}, {"task": {}}, InvalidSamplesError, "do not fit the output"),
            ({}, {"outputs": {"yy": {"check": False}}}, InvalidSpecError, "no output 'yy'; did you mean y"),
            ({}, {"outputs": {"y": {"check": False}}}, InvalidSpecError, "no output is left"),
            ({}, {"task": {"metric": "detection"}}, InvalidSpecError, "needs boxes"),
        ],
    )
    def test_what_cannot_be_scored_is_refused_before_any_trial(self, tmp_path, labels, accuracy, error, words):
        with pytest.raises(error, match=words):
            Preparer(tmp_path)(mlp("task"), samples={"x": self.x} | labels, accuracy=accuracy)


def test_a_taggers_labels_may_be_the_names_of_its_classes():
    assert class_numbers([["B-PER", "O", -100], ["B-LOC"]], {"0": "O", "1": "B-PER"}) == [[1, 0, -100], ["B-LOC"]]
