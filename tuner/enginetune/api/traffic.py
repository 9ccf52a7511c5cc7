"""Turns counted calls into a mix to tune for, and tells whether that mix has moved."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from enginetune.api.domain import ServedSizes
from enginetune.api.spec import Goal, Traffic

SizeClass = tuple[tuple[str, int], ...]

_MOST_ENTRIES = 8
_RARE = 0.01
# Below this size, an axis hardly changes the time of a call.
_SHORTEST = 8
_QUANTILES = 64
# In octaves, so that a mix has moved once its sizes have halved or doubled.
_MOVED = 1.0
_STEADY = 0.5
_MOST_OUTSIDE = 0.05
_ROWS = ""


def class_of(call: Traffic) -> SizeClass:
    """Returns a key that is equal for sizes within about half an octave of each other."""
    return tuple((axis, round(2 * math.log2(size + 1))) for axis, size in sorted(_axes(call).items()))


def merged(calls: Iterable[Traffic]) -> dict[SizeClass, Traffic]:
    """Adds up the calls of each class. The largest stands for all, since the model is known to take that size."""
    classes: dict[SizeClass, Traffic] = {}
    for call in calls:
        known = classes.get(key := class_of(call))
        classes[key] = max(known, call, key=_volume).replace(share=known.share + call.share) if known else call
    return classes


def mix_of(calls: Iterable[Traffic], goal: Goal) -> list[Traffic]:
    """Returns the few sizes that have most of the calls or of the work. Each other call counts for the nearest."""
    if goal is Goal.THROUGHPUT:  # A server fills its own batches, so only the rows' sizes count.
        calls = [call.replace(rows=None, share=call.share * (call.rows or 1)) for call in calls]
    classes = list(merged(calls).values())
    count, work = sum(call.share for call in classes), sum(map(_work, classes))

    def weight(call: Traffic) -> float:
        return max(call.share / count, _work(call) / work)

    ranked = sorted(classes, key=weight, reverse=True)[:_MOST_ENTRIES]
    kept = sorted([call for call in ranked if weight(call) >= _RARE] or ranked, key=_volume)
    shares = [0.0] * len(kept)
    for call in classes:
        shares[min(range(len(kept)), key=lambda index: _octaves(kept[index], call))] += call.share
    return [call.replace(share=float(f"{share / count:.2g}")) for call, share in zip(kept, shares, strict=True)]


def has_moved(mix: Sequence[Traffic], tuned_for: Sequence[Traffic], sizes: Mapping[str, ServedSizes]) -> bool:
    """True if the work is at other sizes than were tuned for, or if the original model has to answer many calls."""

    def is_outside(axis: str, size: int) -> bool:
        asked = [call.dims[axis] for call in tuned_for if axis in call.dims]
        return axis in sizes and not sizes[axis].is_tuned(size) and not (asked and min(asked) <= size <= max(asked))

    outside = sum(call.share for call in mix if any(is_outside(*each) for each in call.dims.items()))
    return outside > _MOST_OUTSIDE or _distance(mix, tuned_for) > _MOVED


def is_steady(earlier: Sequence[Traffic], later: Sequence[Traffic]) -> bool:
    return _distance(earlier, later) <= _STEADY


def described(mix: Sequence[Traffic]) -> str:
    def size(call: Traffic) -> str:
        return ",".join(f"{axis or 'rows'}={size}" for axis, size in _axes(call).items()) or "any size"

    return "; ".join(f"{call.share:.0%} at {size(call)}" for call in mix)


def _distance(first: Sequence[Traffic], second: Sequence[Traffic]) -> float:
    """Returns by how many octaves the work would have to move on average, on the axis where that is most."""
    calls = [*first, *second]
    shared = set.intersection(*(set(_axes(call)) for call in calls))
    pairs = (zip(_quantiles(first, axis), _quantiles(second, axis), strict=True) for axis in shared)
    return max((sum(abs(a - b) for a, b in each) / _QUANTILES for each in pairs), default=0)


def _quantiles(mix: Sequence[Traffic], axis: str) -> list[float]:
    ordered = sorted(mix, key=lambda call: _axes(call)[axis])
    ends = list(accumulate(map(_work, ordered)))
    places = (bisect_left(ends, ends[-1] * (step + 0.5) / _QUANTILES) for step in range(_QUANTILES))
    return [math.log2(max(_axes(ordered[place])[axis], _SHORTEST if axis != _ROWS else 1)) for place in places]


def _octaves(first: Traffic, second: Traffic) -> float:
    ours, theirs = _axes(first), _axes(second)
    return sum(abs(math.log2((ours[axis] + 1) / (theirs[axis] + 1))) for axis in ours.keys() & theirs.keys())


def _axes(call: Traffic) -> dict[str, int]:
    return ({_ROWS: call.rows} if call.rows else {}) | call.dims


def _volume(call: Traffic) -> int:
    return math.prod(max(size, 1) for size in _axes(call).values())


def _work(call: Traffic) -> float:
    return call.share * _volume(call)
