"""Tells the calls, and the rows of a call, whose values a tuned program was not checked for."""

import math
from collections.abc import Mapping

import numpy as np

from enginetune.api.domain import ValueRange
from enginetune.api.signature import Signature
from enginetune.model.prepared import Array, Arrays

# Up to this many, finding the place of an extreme is quicker than a call of `min` or `max`, which takes 2 us to start.
_FEW_VALUES = 2**15
_BLOCK = 2**17

Bounds = Mapping[str, tuple[float, float]]
"""The lowest and the highest value of each guarded input."""


def is_within(array: Array, low: float, high: float) -> bool:
    """True if all values are within the bounds, which NaN never is."""
    if not array.size:
        return True
    if array.size > _BLOCK and array.flags.c_contiguous:  # The second search of each block then finds it in the cache.
        values = array.reshape(-1)
        return all(is_within(values[start : start + _BLOCK], low, high) for start in range(0, values.size, _BLOCK))
    if array.dtype.kind == "f" and array.itemsize == 2:  # NumPy has no fast search among those.
        array = array.astype(np.float32)
    if array.size > _FEW_VALUES:
        return bool(low <= array.min() and array.max() <= high)
    return bool(low <= array.item(array.argmin()) and array.item(array.argmax()) <= high)


class Guard:
    """Holds the inputs of calls against the ranges of their values."""

    def __init__(self, ranges: Mapping[str, ValueRange], signature: Signature) -> None:
        self._ranges = ranges
        self._specs = {spec.name: spec for spec in signature.inputs if spec.name in ranges}
        self.bounds: Bounds = {name: _bounds(ranges[name], spec.dtype) for name, spec in self._specs.items()}

    def admits(self, arrays: Arrays) -> bool:
        """The quick test of host arrays. Where it fails, `outside` has the last word."""
        for name, (low, high) in self.bounds.items():  # noqa: SIM110, since a generator costs more than the test.
            if not is_within(arrays[name], low, high):
                return False
        return True

    def outside(self, arrays: Arrays) -> Array:
        """Returns a flag for each row, or one for the whole call if only inputs without rows are guarded."""
        found = np.zeros(1, bool)
        for name, (low, high) in self.bounds.items():
            array, axis = np.asarray(arrays[name]), self._specs[name].batch_axis
            if array.dtype.kind not in "iu":
                array = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
            with np.errstate(all="ignore"):
                wrong = ~((low <= array) & (array <= high))
            if not self._ranges[name].only_finite:
                wrong &= np.isfinite(array)
            found = found | wrong.any(tuple(other for other in range(array.ndim) if other != axis))
        return found

    def refusal(self) -> str:
        ranges = ", ".join(f"{name} from {low:g} to {high:g}" for name, (low, high) in self.bounds.items())
        return (
            f"This engine was checked for {ranges}, and takes new weights, so the original model cannot answer "
            "for it. Keep within that, or tune it again in a higher precision."
        )


def _bounds(values: ValueRange, dtype: str) -> tuple[float, float]:
    low, high = -math.inf if values.min is None else values.min, math.inf if values.max is None else values.max
    if np.dtype(dtype).kind == "f":
        return low, high
    limits = np.iinfo(dtype)
    return int(max(low, limits.min)), int(min(high, limits.max))
