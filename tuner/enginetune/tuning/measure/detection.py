"""Compares the boxes that an engine finds in an image with those that the original finds."""

import numpy as np

from enginetune.api.accuracy import Task
from enginetune.model.prepared import Array

_SAME_BOX = 0.5
# A box at the threshold comes and goes with any rounding, so its match may have a score this much lower.
_SLACK = 0.05

Found = tuple[Array, Array | None]
"""The boxes, and their scores if those are an output of their own."""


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
