"""Scores a task: how well the original and an engine each do on the same samples."""

import base64
import hashlib
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from enginetune.api.accuracy import Metric, Task
from enginetune.api.errors import InvalidSamplesError, InvalidSpecError
from enginetune.api.figures import TaskAccuracy
from enginetune.api.messages import spec_field
from enginetune.model.prepared import Array
from enginetune.model.reference.distance import norms

_RESAMPLES = 400
# With no failure among n samples, the rate of failures is below 3 / n with 95% confidence.
_RULE_OF_THREE = 3
# Stands for a score that is no number, which JSON cannot hold.
_WORST = 1e30

functions: dict[str, str] = {}
"""The callables that this process was given as metrics, pickled for its children. None is ever stored."""

_SAME_BOX = 0.5
# A box at the threshold comes and goes with any rounding, so its match may have a score this much lower.
_SLACK = 0.05

Found = tuple[Array, Array | None]
"""The boxes, and their scores if those are an output of their own."""


@dataclass(frozen=True)
class Answers:
    """The answers of one model, with an entry for each sample."""

    outputs: Sequence[Array]
    scores: Sequence[Array | None] | None = None


def register(function: Callable[..., float]) -> str:
    """Returns the name by which a job refers to a metric's function. The name changes with the function's code."""
    try:
        pickled = cloudpickle.dumps(function)
    except Exception as error:
        raise InvalidSpecError(f"metric: cannot be sent to the process that runs the trials: {error}") from None
    code = getattr(getattr(function, "__code__", None), "co_code", b"")
    name = f"{getattr(function, '__name__', 'metric')[:200]}-{hashlib.sha256(pickled + code).hexdigest()[:12]}"
    functions[name] = base64.b64encode(pickled).decode()
    return name


def score(
    task: Task, original: Answers, engine: Answers, labels: Sequence[Array] | None, *, exact: bool
) -> TaskAccuracy:
    """Scores the original and the engine on the same samples.

    With `exact`, the engine differs by rounding alone, so samples that were not seen hide nothing.
    """
    count = len(original.outputs)
    before, after = (_scorer(task, answers, original, labels) for answers in (original, engine))
    sign, everything = -1 if task.metric is Metric.REGRESSION else 1, np.arange(count)
    was, value = before(everything), after(everything)
    if not math.isfinite(was):
        raise InvalidSamplesError(
            f"The original model's score on the task is {was}, so no engine could be held against it. Check the "
            "labels, and " + spec_field("accuracy.task.metric") + "."
        )
    value = value if math.isfinite(value) else -sign * _WORST
    drop = sign * (was - value)
    draws = np.random.default_rng(0).integers(0, count, (_RESAMPLES, count))
    resampled = np.array([before(draw) for draw in draws])

    def interval(other: Callable[[Array], float], estimate: float) -> Array:
        gaps = sign * (resampled - [other(draw) for draw in draws])
        return np.percentile([estimate, *gaps[np.isfinite(gaps)]], [2.5, 97.5])

    low, high = interval(after, drop)
    guessers = {guesser: guesser(everything) for guesser in _guessers(task, original, labels)}
    best = max(
        filter(lambda each: math.isfinite(guessers[each]), guessers),
        key=lambda each: sign * guessers[each],
        default=None,
    )
    # A function that gives no number for a guess would fail such an engine too.
    chance = guessers[best] if best else -sign * _WORST
    lead = interval(best, sign * (was - chance))[0] if best else _WORST
    # Resampling cannot show a failure that no sample had. An error or a cosine has no such failures, only degrees.
    if not exact and task.metric not in (Metric.REGRESSION, Metric.COSINE):
        high = max(high, drop + _RULE_OF_THREE / count * (abs(was) if task.metric is Metric.PYTHON else 1))
    figures = {"original": was, "value": value, "drop": drop, "low": min(low, drop), "high": max(high, drop)}
    figures |= {"chance": chance, "lead": lead}
    return TaskAccuracy(
        metric=task.function.rpartition("-")[0] if task.function else task.metric.value,
        output=str(task.output),
        samples=count,
        **{name: float(f"{figure:.6g}") + 0 for name, figure in figures.items()},
    )


def _scorer(
    task: Task, answers: Answers, original: Answers, labels: Sequence[Array] | None
) -> Callable[[Array], float]:
    """Returns a function that scores the samples with the given numbers."""
    if task.metric is Metric.PYTHON:
        return _users(task, answers, original.outputs if labels is None else labels)
    if task.metric is Metric.F1:
        return _f1(predictions(answers, labels or (), original), labels or (), original)
    if task.metric is Metric.COSINE:
        each = [_cosine(*pair) for pair in zip(answers.outputs, original.outputs, strict=True)]
    elif task.metric is Metric.RETRIEVAL:
        each = _overlaps(_similarities(answers.outputs), _similarities(original.outputs), task.top_k)
    elif task.metric is Metric.RANKING:
        each = _ranking(answers.outputs, original.outputs, task.top_k)
    elif task.metric is Metric.DETECTION:
        sides = (
            zip(side.outputs, side.scores or [None] * len(side.outputs), strict=True) for side in (answers, original)
        )
        each = [box_agreement(task, ours, theirs) for ours, theirs in zip(*sides, strict=True)]
    elif task.metric is Metric.REGRESSION:
        each = [_absolute_error(*pair) for pair in zip(answers.outputs, labels or (), strict=True)]
    else:
        each = [
            _correct(*pair) for pair in zip(predictions(answers, labels or (), original), labels or (), strict=True)
        ]
    return _mean_of(each)


def _mean_of(each: Sequence[float]) -> Callable[[Array], float]:
    scores = np.array(each, float)
    return lambda chosen: float(scores[chosen].mean())


def _guessers(task: Task, original: Answers, labels: Sequence[Array] | None) -> list[Callable[[Array], float]]:
    """Returns the scorers of models that ignore their inputs. The best of them is what chance gives."""
    outputs = original.outputs
    if task.metric.has_classes:
        given = np.concatenate([label.ravel() for label in labels or ()])
        classes, counts = np.unique(given[given >= 0], return_counts=True)
        commonest = classes[counts.argmax()] if classes.size else 0
        same = [np.full_like(label, commonest) for label in labels or ()]
        if task.metric is Metric.F1:  # It rewards answering each class now and then.
            return [_f1(guess, labels or (), original) for guess in (same, _scrambled(labels or ()))]
        return [_mean_of([_correct(*pair) for pair in zip(same, labels or (), strict=True)])]
    if task.metric is Metric.REGRESSION:
        guesses = [_medians([label.astype(float) for label in labels or ()])]
    elif task.metric is Metric.DETECTION:
        guesses = [[np.zeros((0, 4))] * len(outputs)]
    else:
        guesses = [_scrambled(outputs), *([_medians(outputs)] if task.metric in (Metric.PYTHON, Metric.COSINE) else [])]
    return [_or_nan(_scorer(task, Answers(guess), original, labels)) for guess in guesses]


def _or_nan(scorer: Callable[[Array], float]) -> Callable[[Array], float]:
    """Wraps a scorer of guesses, for which a user's function need not be prepared."""

    def guarded(chosen: Array) -> float:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return scorer(chosen)
        return math.nan

    return guarded


def _medians(arrays: Sequence[Array]) -> list[Array]:
    """Returns one answer for all samples: the median at each place, or of all values if their shapes differ."""
    if len({array.shape for array in arrays}) == 1:
        return [np.median(arrays, axis=0).astype(arrays[0].dtype)] * len(arrays)
    median = np.median(np.concatenate([array.ravel() for array in arrays]))
    return [np.full_like(array, median) for array in arrays]


def _scrambled(arrays: Sequence[Array]) -> list[Array]:
    """Returns arrays of the same shapes, with all their values shuffled among them."""
    values = np.concatenate([array.ravel() for array in arrays])
    np.random.default_rng(0).shuffle(values)
    parts = np.split(values, np.cumsum([array.size for array in arrays])[:-1])
    return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]


def _users(task: Task, answers: Answers, labels: Sequence[Array]) -> Callable[[Array], float]:
    if task.function not in functions:
        raise InvalidSpecError(
            spec_field("accuracy.task") + ": a function can be a metric only in enginetune.tune(metric=...)."
        )
    function = cloudpickle.loads(base64.b64decode(functions[task.function]))

    def taken(arrays: Sequence[Array], chosen: Array) -> Any:
        some = [arrays[index] for index in chosen]
        return np.stack(some) if len({array.shape for array in arrays}) == 1 else some

    def scored(chosen: Array) -> float:
        try:
            return float(function(taken(answers.outputs, chosen), taken(labels, chosen)))
        except Exception as error:
            problem = f": the function fails with {type(error).__name__}: {error}. It gets the outputs and the labels."
            raise InvalidSpecError(spec_field("accuracy.task.metric") + problem) from error

    return scored


def predictions(answers: Answers, labels: Sequence[Array], original: Answers | None = None) -> list[Array]:
    """Returns the class that each output stands for. The original's outputs tell probabilities from logits."""
    middle = 0.5 if all(0 <= output.min() <= output.max() <= 1 for output in (original or answers).outputs) else 0

    def predicted(output: Array, label: Array) -> Array:
        if output.dtype.kind != "f":
            return output
        # One value for each label is a probability or a logit for two classes.
        return np.asarray(output.argmax(-1) if output.size > label.size else output > middle)

    return [predicted(*pair) for pair in zip(answers.outputs, labels, strict=True)]


def _correct(predicted: Array, label: Array) -> float:
    """Returns the share of a sample's predictions that are right. A negative label is skipped, as for padding."""
    counted = label.ravel() >= 0
    return float(np.mean(predicted.ravel()[counted] == label.ravel()[counted])) if counted.any() else 1


def _f1(predicted: Sequence[Array], labels: Sequence[Array], original: Answers) -> Callable[[Array], float]:
    """Returns a scorer for the mean F1 of the classes that occur. Of labels that are yes or no, only yes counts."""
    said, given = (np.concatenate([each.ravel() for each in side]).astype(int) for side in (predicted, labels))
    owners = np.repeat(np.arange(len(labels)), [label.size for label in labels])
    counted = given >= 0
    if original.outputs[0].dtype.kind == "f" and original.outputs[0].size == labels[0].size:
        columns = np.concatenate([np.arange(label.size) % (label.shape or (1,))[-1] for label in labels])
        said, given = (np.where(side > 0, columns, -1) for side in (said, given))
    # Class 0 collects what counts for none.
    said, given = (np.where(counted, np.maximum(side + 1, 0), 0) for side in (said, given))

    def scored(chosen: Array) -> float:
        weights, classes = np.bincount(chosen, minlength=len(labels))[owners], max(said.max(), given.max()) + 1
        hits, answered, asked = (np.bincount(x, weights, classes)[1:] for x in (given * (said == given), said, given))
        occur = answered + asked > 0
        return float(np.mean(2 * hits[occur] / (answered + asked)[occur])) if occur.any() else 1

    return scored


def _cosine(ours: Array, theirs: Array) -> float:
    first, second, difference = norms(ours, theirs)
    return (first**2 + second**2 - difference**2) / (2 * first * second) if first * second else float(not difference)


def _absolute_error(output: Array, label: Array) -> float:
    return float(np.abs(output.ravel().astype(float) - label.ravel()).mean())


def _similarities(outputs: Sequence[Array]) -> Array:
    """Returns each sample's similarity to every other. The vectors of a sample's tokens are averaged first."""
    vectors = np.stack([(x.mean(0) if x.ndim == 2 else x.ravel()).astype(float) for x in outputs])
    vectors /= np.maximum(np.sqrt(np.square(vectors).sum(1, keepdims=True)), 1e-30)
    others = ~np.eye(len(vectors), dtype=bool)
    similarities: Array = np.einsum("id,jd->ij", vectors, vectors)[others].reshape(len(vectors), -1)
    return similarities


def _overlaps(ours: Any, theirs: Any, most: int) -> list[float]:
    """Returns, for each list of scores, the share of the original's best that are among the engine's."""

    def best(scores: Array) -> set[int]:
        # Among so few that all would be the best, half are.
        return set(np.argsort(-scores.ravel(), kind="stable")[: max(1, min(most, scores.size // 2))].tolist())

    return [len(best(a) & best(b)) / len(best(b)) for a, b in zip(ours, theirs, strict=True)]


def _ranking(ours: Sequence[Array], theirs: Sequence[Array], most: int) -> list[float]:
    """Returns, for each sample, the share of the others that both models order it alike with.

    This is for models that give one score for a sample, as a reranker does.
    """
    if any(output.size > 1 for output in theirs):
        return _overlaps(ours, theirs, most)
    orders = [np.sign(np.subtract.outer(flat := np.ravel(side).astype(float), flat)) for side in (ours, theirs)]
    return list(((orders[0] == orders[1]).sum(1) - 1) / (len(ours) - 1))


def box_agreement(task: Task, ours: Found, theirs: Found) -> float:
    """Returns the share of both sides' boxes that have a match of their class on the other, with an IoU of 0.5."""
    (boxes, scores, classes), (wanted, wanted_scores, wanted_classes) = (_read(task, *side) for side in (ours, theirs))
    overlaps = _iou(boxes, wanted) * np.equal.outer(classes, wanted_classes)
    counts, wanted_counts = scores >= task.min_score, wanted_scores >= task.min_score
    matched = 0
    while overlaps.size and overlaps.max() >= _SAME_BOX:
        row, column = np.unravel_index(overlaps.argmax(), overlaps.shape)
        matched += int(counts[row]) + int(wanted_counts[column])
        overlaps[row], overlaps[:, column] = 0, 0
    total = int(counts.sum() + wanted_counts.sum())
    return matched / total if total else 1


def _read(task: Task, output: Array, given: Array | None) -> tuple[Array, Array, Array]:
    """Returns the corners, the scores and the classes of the boxes."""
    rows = output.reshape(-1, output.shape[-1]).astype(float)
    boxes, scores, classes = rows[:, :4], np.ones(len(rows)), np.zeros(len(rows))
    if given is not None and given.size > len(rows):
        logits = given.reshape(len(rows), -1).astype(float)
        is_probability = logits.min() >= 0 and logits.max() <= 1
        chances = logits if is_probability else (1 + np.tanh(logits / 2)) / 2
        scores, classes = chances.max(1), logits.argmax(1)
    elif given is not None or rows.shape[1] > 4:
        scores = rows[:, 4] if given is None else given.ravel()
        classes = rows[:, 5].round() if rows.shape[1] > 5 else classes
    if task.box_format == "cxcywh":
        boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    kept = scores >= task.min_score - _SLACK
    return boxes[kept], scores[kept], classes[kept]


def _iou(first: Array, second: Array) -> Array:
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = np.clip(sides, 0, None).prod(-1)
    areas = [np.clip(boxes[:, 2:] - boxes[:, :2], 0, None).prod(-1) for boxes in (first, second)]
    union = np.add.outer(*areas) - shared
    # Boxes without an area overlap nothing, and are the same if their corners are.
    return np.where(union > 0, shared / np.maximum(union, 1e-30), np.isclose(first[:, None], second).all(-1))
