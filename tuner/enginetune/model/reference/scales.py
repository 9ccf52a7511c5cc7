"""Finds the values of an output that are far smaller than its others, so that their error can be measured apart."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from enginetune.model.prepared import Array
from enginetune.model.reference.distance import norm

_MOST_VALUES = 4_000_000
# Empty octaves that set small values apart: below a fill such as -100, and below any other numbers.
_GAP_BELOW_FILL, _GAP = 3, 6
_FEWEST_BELOW_GAP = 3
# Below these a value may be what is left of a cancellation, or of a dead channel. Its digits then mean nothing.
_NOISE_BELOW_GAP, _DEAD_CHANNEL = 1e-4, 1e-6
_TIER = 10
_SPARSE_TIER = 100
# The mean size over the root mean square: 0.8 for normal noise, and far less for a channel that is mostly near zero.
_STEADY = 0.65
_PROBABILITY = 1e-4


@dataclass(frozen=True)
class _Group:
    ceiling: float
    """The bound below which all of the group's values lie."""
    usual: float
    """The root mean square that a sample is taken to have at least, so that passing through zero is no error."""
    axis: int = 0
    channels: Array | None = None
    least_norm: float = 0

    def error(self, got: Array, expected: Array) -> float:
        if self.channels is not None:
            if expected.shape[self.axis] != len(self.channels):
                return 0
            got, expected = (np.compress(self.channels, array, self.axis) for array in (got, expected))
        small = np.abs(expected) < self.ceiling
        scale = max(norm(expected[small]), self.usual * math.sqrt(small.sum()), self.least_norm)
        return norm(np.subtract(got[small], expected[small], dtype=np.float64)) / scale if scale else 0


class Scales:
    """The groups of small values in one output, learned from the original's answers."""

    def __init__(self, answers: Sequence[Array]) -> None:
        self._groups: list[_Group] = []
        if not answers or answers[0].dtype.kind != "f":
            return
        some = answers[:: math.ceil(sum(answer.size for answer in answers) / _MOST_VALUES) or 1]
        arrays = [array.astype(np.float64) for array in some if array.ndim == answers[0].ndim]
        values = np.concatenate([array[np.isfinite(array)] for array in arrays])
        # Probabilities have every size, and only their absolute error matters.
        if not values.size or (values.min() >= 0 and values.max() <= 1):
            return
        self._groups += _below_gaps(values)
        ceiling = self._groups[0].ceiling if self._groups else math.inf
        for axis in range(arrays[0].ndim):
            if len({answer.shape[axis : axis + 1] for answer in answers}) == 1 and arrays[0].shape[axis] > 1:
                rows = [np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1) for array in arrays]
                self._groups += _small_channels(np.concatenate(rows, 1), axis, ceiling)

    def error(self, got: Array, expected: Array) -> float:
        """Returns the relative error of the worst group, or 0 if the output has values of one scale."""
        return max((group.error(got, expected) for group in self._groups), default=0.0)


def _below_gaps(values: Array) -> Iterator[_Group]:
    """Yields groups of values that lie far below the rest.

    Their positions may change from sample to sample, as under a mask.
    """
    sizes = np.abs(values[values != 0])
    octaves = np.unique(np.frexp(sizes)[1]).tolist()
    for low, high in reversed(list(itertools.pairwise(octaves))):
        if high - low - 1 < _GAP_BELOW_FILL:
            continue
        ceiling = 2 ** ((low + high - 1) / 2)
        below, above = sizes[sizes < ceiling], sizes[sizes >= ceiling]
        is_fill = above.size > 1 and above.min() == above.max()
        usual = norm(below) / math.sqrt(below.size)
        is_many = below.size >= max(_FEWEST_BELOW_GAP, 0 if is_fill else sizes.size / 100)
        if (is_fill or high - low - 1 >= _GAP) and is_many and usual > _NOISE_BELOW_GAP:
            yield _Group(ceiling, usual / 2)


def _small_channels(channels: Array, axis: int, ceiling: float) -> Iterator[_Group]:
    """Yields the small channels, given a row of values for each.

    A channel is small only if it varies little too: in an output of one scale some lie near zero by chance, and have
    the same absolute error as all the others.
    """
    kept = np.abs(channels) < ceiling
    values, counts = np.where(kept, channels, 0), np.maximum(kept.sum(1), 1)
    sizes = np.sqrt(np.square(values).sum(1) / counts)
    spreads = np.sqrt(np.maximum(sizes**2 - (values.sum(1) / counts) ** 2, 0))
    if not spreads.any():
        return
    shares = np.maximum(*(part / np.sqrt(np.square(part).mean()) for part in (sizes, spreads)))
    # With few values, some of many channels look small by luck.
    luck = np.maximum(_TIER, 4 * (100.0 * len(sizes)) ** (1 / np.maximum(counts - 1, 0.25)))
    is_small = (shares * luck < 1) & (sizes > _DEAD_CHANNEL)
    is_share = (values.min(1) >= 0) & (values.max(1) <= 1)
    is_steady = (np.abs(values).sum(1) / counts > _STEADY * sizes) & ~(is_share & (sizes < _PROBABILITY))
    tiers = np.floor(np.log(np.maximum(shares, 1e-30)) / math.log(_TIER))
    steady = [is_small & is_steady & (tiers == tier) for tier in np.unique(tiers[is_small & is_steady])]
    sparse = is_small & ~is_steady & ~is_share & (shares * _SPARSE_TIER < 1)
    for group in (group for group in (*steady, sparse) if group.any()):
        yield _Group(ceiling, math.sqrt(np.square(sizes[group]).mean()), axis, group)
    # Scores beside coordinates, as a detector gives them, are measured against one confident answer.
    is_score = is_share & ((values.min(1) > 0) | (shares * _SPARSE_TIER < 1))  # A ReLU's features have zeros.
    if (scores := is_small & ~is_steady & is_score).any():
        yield _Group(ceiling, 0, axis, scores, least_norm=1)
