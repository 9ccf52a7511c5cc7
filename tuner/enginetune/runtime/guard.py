"""Tells the calls, and the rows of a call, whose values a tuned program was not checked for."""

import functools
import math
import struct
from collections.abc import Callable, Mapping

import numpy as np

from enginetune.api.domain import ValueRange
from enginetune.api.signature import Signature, TensorSpec
from enginetune.model.prepared import Array, Arrays

# Up to this many, finding the place of an extreme is quicker than a call of `min` or `max`, which takes 2 us to start.
_FEW_VALUES = 2**15
# A large array is read in blocks of this many values, which each further pass then finds in the cache.
_BLOCK = 2**17
_FLOAT, _SIGN_BIT = struct.Struct(">f"), 2**31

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
    if size <= _FEW_VALUES:
        return bool(low <= array.item(array.argmin()) and array.item(array.argmax()) <= high)
    if array.dtype == np.float32 and low <= 0 <= high:
        return _is_within_by_bits(array, low, high)
    return bool(low <= array.min() and array.max() <= high)


def _is_within_by_bits(array: Array, low: float, high: float) -> bool:
    """Searches floats as integers, which is quicker. The bounds must have zero between them.

    The highest unsigned integer is the negative float that is farthest from zero, and the highest signed one is the
    positive float that is. NaN lies beyond infinity on both sides. Without a negative value, one pass is enough.
    """
    bits = int(np.maximum.reduce(array.view(np.uint32), None))
    if not low <= _FLOAT.unpack(bits.to_bytes(4))[0] <= high:
        return False
    if bits < _SIGN_BIT:
        return True
    bits = int(np.maximum.reduce(array.view(np.int32), None))
    return bool(_FLOAT.unpack(bits.to_bytes(4, signed=True))[0] <= high)


def _squares(rows: Array, centre: float) -> Array:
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
        self._tests = [(name, _quick_test(ranges[name], spec)) for name, spec in self._specs.items()]

    def admits(self, arrays: Arrays) -> bool:
        """The quick test of host arrays. Where it fails, `outside` has the last word."""
        for name, test in self._tests:  # noqa: SIM110, since a generator costs more than the test.
            if not test(arrays[name]):
                return False
        return True

    def outside(self, arrays: Arrays) -> Array:
        """Returns a flag for each row, or one for the whole call if only inputs without rows are guarded."""
        found = np.zeros(1, bool)
        for name, (low, high) in self.bounds.items():
            values, rows = self._ranges[name], _as_rows(np.asarray(arrays[name]), self._specs[name].batch_axis)
            if rows.dtype.kind not in "iu":
                rows = rows.astype(np.promote_types(rows.dtype, np.float32), copy=False)
            with np.errstate(all="ignore"):
                wrong = ~((low <= rows) & (rows <= high))
                if values.spread:
                    found = found | (_squares(rows, values.centre or 0) > values.spread**2 * rows.shape[1])
            if not values.only_finite:
                wrong &= np.isfinite(rows)
            found = found | wrong.any(1)
        return found

    def refusal(self) -> str:
        ranges = ", ".join(f"{name} from {low:g} to {high:g}" for name, (low, high) in self.bounds.items())
        return (
            f"This engine was checked for {ranges}, and takes new weights, so the original model cannot answer "
            "for it. Keep within that, or tune it again in a higher precision."
        )


def _quick_test(values: ValueRange, spec: TensorSpec) -> Callable[[Array], bool]:
    low, high = _bounds(values, spec.dtype)
    if values.spread:
        return functools.partial(_are_usual, low, high, values.centre or 0, values.spread**2, spec.batch_axis)
    if values.is_far and spec.dtype == "float32" and low < 0 < high:
        return functools.partial(_is_far_within, low, high, min(-low, high) ** 2)
    return lambda array: is_within(array, low, high)


def _is_far_within(low: float, high: float, square: float, array: Array) -> bool:
    """Mostly takes one pass, as even the sum of a block's squares is below that of a far bound."""
    values = array.ravel()
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        if not (np.vdot(block, block) < square or is_within(block, low, high)):
            return False
    return True


def _are_usual(low: float, high: float, centre: float, square: float, axis: int | None, array: Array) -> bool:
    """True if all values are within the bounds, and no row's mean square is above `square`."""
    if array.itemsize == 4 and (axis is None or array.shape[axis] == 1):  # A small call has no time for more steps.
        offsets = array - centre if centre else array
        return is_within(array, low, high) and float(np.vdot(offsets, offsets)) <= square * array.size
    rows = _as_rows(array, axis)
    step, most = _BLOCK // (rows.shape[1] or 1) or 1, square * rows.shape[1]
    for start in range(0, len(rows), step):
        if not is_within(block := rows[start : start + step], low, high):
            return False
        sums = _squares(block, centre)
        if not sums.item(sums.argmax()) <= most:
            return False
    return True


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
