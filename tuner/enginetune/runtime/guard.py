"""Tells the calls, and the rows of a call, whose values a tuned program was not checked for."""

import math
from collections.abc import Mapping

import numpy as np

from enginetune.api.domain import ValueRange
from enginetune.api.signature import Signature
from enginetune.model.prepared import Array, Arrays

# Up to this many, finding the place of an extreme is quicker than a call of `min` or `max`, which takes 2 us to start.
_FEW_VALUES = 2**15
# A large array is read in blocks of this many values, which each further pass then finds in the cache.
_BLOCK = 2**16

Bounds = Mapping[str, tuple[float, float]]
"""The lowest and the highest value of each guarded input."""


def is_within(array: Array, low: float, high: float) -> bool:
    """True if all values are within the bounds, which NaN never is."""
    if not (size := array.size):
        return True
    if size > _BLOCK and array.flags.c_contiguous:
        values = array.reshape(-1)
        return all(is_within(values[start : start + _BLOCK], low, high) for start in range(0, size, _BLOCK))
    if array.itemsize == 2 and array.dtype.kind == "f":  # NumPy has no fast search among those.
        array = array.astype(np.float32)
    if size > _FEW_VALUES:
        return bool(low <= array.min() and array.max() <= high)
    return bool(low <= array.item(array.argmin()) and array.item(array.argmax()) <= high)


def sums_of_squares(rows: Array, centre: float) -> Array:
    """Returns the sum of each row's squared distances from a centre."""
    if centre or rows.itemsize == 2:
        rows = np.subtract(rows, centre, dtype=np.promote_types(rows.dtype, np.float32))
    sums: Array = np.vecdot(rows, rows)
    return sums


class Guard:
    """Holds the inputs of calls against the ranges of their values."""

    def __init__(self, ranges: Mapping[str, ValueRange], signature: Signature) -> None:
        self._ranges = ranges
        self._specs = {spec.name: spec for spec in signature.inputs if spec.name in ranges}
        self.bounds: Bounds = {name: _bounds(ranges[name], spec.dtype) for name, spec in self._specs.items()}
        self._tests = [
            (name, *self.bounds[name], ranges[name].centre or 0, (ranges[name].spread or 0) ** 2, spec.batch_axis)
            for name, spec in self._specs.items()
        ]

    def admits(self, arrays: Arrays) -> bool:
        """The quick test of host arrays. Where it fails, `outside` has the last word."""
        for name, low, high, centre, square, axis in self._tests:
            array = arrays[name]
            if not square:
                if not is_within(array, low, high):
                    return False
                continue
            rows = array if axis == 0 and array.ndim == 2 else _as_rows(array, axis)
            count, width = rows.shape
            step = _BLOCK // (width or 1) or 1
            for block in (rows,) if count <= step else (rows[start : start + step] for start in range(0, count, step)):
                if not is_within(block, low, high):
                    return False
                sums = sums_of_squares(block, centre)
                if count and sums.item(0 if count == 1 else sums.argmax()) > square * width:
                    return False
        return True

    def outside(self, arrays: Arrays) -> Array:
        """Returns a flag for each row, or one for the whole call if only inputs without rows are guarded."""
        found = np.zeros(1, bool)
        for name, low, high, centre, square, axis in self._tests:
            rows = _as_rows(np.asarray(arrays[name]), axis)
            if rows.dtype.kind not in "iu":
                rows = rows.astype(np.promote_types(rows.dtype, np.float32), copy=False)
            with np.errstate(all="ignore"):
                wrong = ~((low <= rows) & (rows <= high))
                if square:
                    found = found | (sums_of_squares(rows, centre) > square * rows.shape[1])
            if not self._ranges[name].only_finite:
                wrong &= np.isfinite(rows)
            found = found | wrong.any(1)
        return found

    def refusal(self) -> str:
        ranges = ", ".join(f"{name} from {low:g} to {high:g}" for name, (low, high) in self.bounds.items())
        return (
            f"This engine was checked for {ranges}, and takes new weights, so the original model cannot answer "
            "for it. Keep within that, or tune it again in a higher precision."
        )


def _as_rows(array: Array, axis: int | None) -> Array:
    """Returns a matrix with each row's values. An input without a batch axis is one row."""
    rows = array[None] if axis is None else array.swapaxes(0, axis)
    return rows.reshape(len(rows), math.prod(rows.shape[1:]))


def _bounds(values: ValueRange, dtype: str) -> tuple[float, float]:
    low, high = -math.inf if values.min is None else values.min, math.inf if values.max is None else values.max
    if np.dtype(dtype).kind == "f":
        return low, high
    limits = np.iinfo(dtype)
    return int(max(low, limits.min)), int(min(high, limits.max))
