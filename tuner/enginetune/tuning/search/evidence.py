"""Reads a profile for the kinds of layer whose options are worth trying first."""

from collections import Counter

from enginetune.api.base import Record
from enginetune.api.figures import LayerTime
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.layers import LayerKind, layer_kind
from enginetune.tuning.measure.messages import Work

# Below this share of the time, even a perfect kernel would gain little.
_WORTHWHILE = 0.2
# A kind is suspect if its share of the time is this many times its share of the work.
_UNEXPLAINED = 3
# So is one that has a layer with this many times the time of the model's average layer.
_OUTSIZED = 10


class Evidence(Record):
    """What the profile of one trial shows."""

    candidate: Candidate
    suspects: list[LayerKind] = []
    """The kinds that take far longer than they should, the slowest first."""
    heavy: list[LayerKind] = []
    """The kinds that take much of the time, for whatever reason."""


def read_profile(candidate: Candidate, layers: list[LayerTime], work: Work) -> Evidence:
    total = sum(layer.ms for layer in layers)
    times: dict[LayerKind, list[float]] = {}
    for layer in layers:
        if total and (kind := layer_kind(layer.operator)):
            times.setdefault(kind, []).append(layer.ms / total)
    heavy = [kind for kind in sorted(times, key=lambda kind: -sum(times[kind])) if sum(times[kind]) >= _WORTHWHILE]

    def is_suspect(kind: LayerKind) -> bool:
        explained = max(_share(work.operations, kind), _share(work.values, kind))
        is_outsized = max(times[kind]) >= max(_WORTHWHILE, _OUTSIZED / len(layers))
        return is_outsized or sum(times[kind]) > _UNEXPLAINED * explained

    return Evidence(candidate=candidate, suspects=list(filter(is_suspect, heavy)), heavy=heavy)


def _share(amounts: dict[LayerKind, int], kind: LayerKind) -> float:
    """All of it, where nothing could be counted."""
    return amounts.get(kind, 0) / total if (total := Counter(amounts).total()) else 1
