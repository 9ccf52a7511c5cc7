"""Checks before any trial that a job's task can fail, and says what looks wrong with its labels if it cannot."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from enginetune.api.accuracy import Metric, Task
from enginetune.api.errors import InvalidSamplesError
from enginetune.api.figures import TaskAccuracy
from enginetune.api.messages import spec_field
from enginetune.model.prepared import Array, ExampleKind, PreparedModel, Purpose
from enginetune.tuning.measure import task_metrics
from enginetune.tuning.measure.accuracy_check import AccuracyCheck

# Other numbers for the classes count as the true ones if they raise the accuracy by this much.
_FAR_BETTER = 0.25
_FEWEST_LABELS = 20
_STRONG_CORRELATION = 0.8


def check_task(model: PreparedModel, max_drop: float | None) -> list[str]:
    """Returns a note if the original does not clearly beat chance.

    Labels with a mistake that can be named raise InvalidSamplesError if a limit rests on them.
    """
    if not (task := model.info.task) or not model.examples_of(Purpose.HOLDOUT, ExampleKind.TASK):
        return []
    original, labels = AccuracyCheck(model, Purpose.HOLDOUT).original_answers(task)
    found = task_metrics.score(task, original, original, labels, exact=True)
    mistake = None
    if labels and task.metric.has_classes:
        mistake = _other_classes(task_metrics.predictions(original, labels), labels)
    elif labels and task.metric is Metric.REGRESSION and not found.can_fail(0):
        mistake = _other_scale(original.outputs, labels)
    if mistake and max_drop is not None:
        raise InvalidSamplesError(f"The labels do not fit the output {task.output}. {mistake}")
    if mistake:
        return [f"The labels do not fit the model. {mistake}"]
    if found.can_fail(max_drop or 0):
        return []
    scores = f"The original scores {found.original:.3g} on the task, and chance {found.chance:.3g}"
    effect = "" if max_drop is None else ", so " + spec_field("accuracy.maxRelativeError") + " still holds"
    return [scores + effect + ". " + _advice(task, found, labels)]


def _advice(task: Task, found: TaskAccuracy, labels: Sequence[Array] | None) -> str:
    if found.can_fail(0):
        return "Lower " + spec_field("accuracy.task.maxDrop") + " to under half of that gap, or give more samples."
    if task.metric is Metric.DETECTION:
        return "It finds too few boxes: check the samples, and " + spec_field("accuracy.task.minScore") + "."
    if task.metric is Metric.PYTHON:
        return "Check the labels, and that the function gives more for better answers."
    if not labels:
        return "Give more samples, and check " + spec_field("accuracy.task.output") + "."
    values = np.concatenate([label.ravel() for label in labels])
    if len(np.unique(values[values >= 0] if task.metric.has_classes else values)) < 2:
        skipped = ", and negative ones are skipped" if task.metric.has_classes and values.min() < 0 else ""
        return f"The labels do not vary{skipped}."
    return "Check that the labels belong to these samples and to this model, or give more samples."


def _other_classes(predictions: Sequence[Array], labels: Sequence[Array]) -> str | None:
    """Finds another numbering of the classes under which the original does far better.

    It is taken from every other label and tried on the rest, since among many classes some numbering always fits.
    """
    said, given = (np.concatenate([each.ravel() for each in side]).astype(int) for side in (predictions, labels))
    if set(given) != {-1, 1} or any(label.size > 1 for label in labels):  # Otherwise -1 is a class, and no padding.
        said, given = said[given >= 0], given[given >= 0]
    if len(given) < _FEWEST_LABELS:
        return None
    needed = max(np.mean(said == given), max(Counter(given).values()) / len(given)) + _FAR_BETTER
    needed = min(needed, 1) if np.mean(said == given) < 0.5 else needed
    for shift, fix in ((-1, "seem to count from 1. Subtract 1"), (1, "seem to be 1 too low. Add 1")):
        if (share := np.mean(said == given + shift)) >= needed and len(set(given)) > 1:
            return f"They {fix}, and the original gets {share:.0%} of them right, not {np.mean(said == given):.0%}."
    numbers: dict[int, int] = {}
    for (label, answer), _ in Counter(zip(given[::2], said[::2], strict=True)).most_common():
        if label not in numbers and answer not in numbers.values():
            numbers[label] = answer
    renumbered = np.array([numbers.get(label, label) for label in given[1::2]])
    if len(numbers) < 2 or np.mean(said[1::2] == renumbered) < needed:
        return None
    moved = [f"{label} is its {answer}" for label, answer in sorted(numbers.items()) if label != answer]
    return f"They seem to number the classes in another way: {', '.join(moved[:4])}. Use the model's own numbers."


def _other_scale(outputs: Sequence[Array], labels: Sequence[Array]) -> str | None:
    """Finds labels that follow the outputs closely, but in another unit."""
    said, given = (np.concatenate([each.ravel() for each in side]).astype(float) for side in (outputs, labels))
    if len(given) < _FEWEST_LABELS or not (np.isfinite(said).all() and said.std() and given.std()):
        return None
    slope, offset = np.polyfit(said, given, 1)
    is_closer = np.abs(slope * said + offset - given).mean() < np.abs(said - given).mean() / 2
    if not is_closer or abs(np.corrcoef(said, given)[0, 1]) < _STRONG_CORRELATION:
        return None
    return f"They are about {slope:.3g} times its values, plus {offset:.3g}. Give them in the model's own unit."
