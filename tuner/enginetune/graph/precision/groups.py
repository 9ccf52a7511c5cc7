"""Rounds weights to a few bits, with a scale for each group of neighbouring inputs."""

from typing import NamedTuple

import numpy as np

from enginetune.graph.precision.quantize import TINY
from enginetune.graph.precision.rounding import LayerInputs, Levels
from enginetune.model.prepared import Array

# With 16 levels, cutting off a group's extremes often gains more on its other weights than it loses.
_SHARES_OF_RANGE = {4: (1, 0.94, 0.88, 0.82), 8: (1,)}
_VALUES_AT_A_TIME = 2**18


class Grouped(NamedTuple):
    """A weight as (levels - zeros) * scales."""

    levels: Array
    """uint8 [outputs, groups, group size]"""
    scales: Array
    """float32 [outputs, groups]"""
    zeros: Array
    """uint8 [outputs, groups]"""


def round_in_groups(
    columns: Array, bits: int, size: int, inputs: LayerInputs | None = None, factors: Array | int = 1
) -> Grouped:
    """Rounds a weight that has a column for each output, whose last group is filled with zeros.

    With `inputs`, it is rounded for those, which reach it multiplied by `factors`.
    """
    groups = np.pad(columns.T, ((0, 0), (0, -len(columns) % size))).reshape(columns.shape[1], -1, size)
    step = max(_VALUES_AT_A_TIME // groups[0].size, 1)
    parts = [
        _rounded(np.ascontiguousarray(groups[start : start + step]), bits) for start in range(0, len(groups), step)
    ]
    grouped = Grouped(*map(np.concatenate, zip(*parts, strict=True)))
    if inputs is not None:
        steps, zeros = (np.ascontiguousarray(each.T, np.float32) for each in (grouped.scales, grouped.zeros))
        levels = inputs.rounded(columns, Levels(steps, -zeros, 2**bits - 1 - zeros, size), factors)
        levels = levels + np.repeat(grouped.zeros.T, size, 0)[: len(columns)]
        grouped.levels.reshape(len(groups), -1)[:, : len(columns)] = levels.T
    return grouped


def _rounded(groups: Array, bits: int) -> Grouped:
    top = 2**bits - 1
    low, high = np.minimum(groups.min(-1, keepdims=True), 0), np.maximum(groups.max(-1, keepdims=True), 0)
    zeros = np.rint(-low / np.maximum(high - low, TINY) * top)

    def levels_at(scales: Array) -> Array:
        return np.asarray(np.clip(np.rint(groups / scales) + zeros, 0, top))

    tried = [np.maximum(share * (high - low) / top, TINY) for share in _SHARES_OF_RANGE[bits]]
    gaps = ((levels_at(scales) - zeros) * scales - groups for scales in tried)
    scales = np.choose(np.argmin([np.vecdot(gap, gap)[..., None] for gap in gaps], 0), tried) if tried[1:] else tried[0]
    return Grouped(
        levels_at(scales).astype(np.uint8), scales[..., 0].astype(np.float32), zeros[..., 0].astype(np.uint8)
    )
