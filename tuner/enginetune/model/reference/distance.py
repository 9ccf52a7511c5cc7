"""The distance between two answers."""

import math

import numpy as np

from enginetune.model.prepared import Array

_BLOCK = 2**15


def distance(found: Array, wanted: Array) -> float:
    """Returns the relative L2 error. It is infinite if the shapes differ, or the values that are not finite do."""
    if found.shape != wanted.shape:
        return np.inf
    _, size, difference = sizes = norms(found, wanted)
    if not math.isfinite(sum(sizes)):
        finite = np.isfinite(wanted) & np.isfinite(found)
        if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
            return np.inf
        _, size, difference = norms(found[finite], wanted[finite])
    return difference / max(size, 1e-30)


def norms(first: Array, second: Array) -> tuple[float, float, float]:
    """Returns the norms of two arrays and of their difference, in float64.

    It works in blocks that stay in the cache, since an output may hold hundreds of megabytes.
    """
    first, second, squares = first.ravel(), second.ravel(), np.zeros(3)
    with np.errstate(all="ignore"):
        for start in range(0, first.size, _BLOCK):
            one, other = (each[start : start + _BLOCK].astype(np.float64) for each in (first, second))
            squares += [_square(each) for each in (one, other, one - other)]
    return math.sqrt(squares[0]), math.sqrt(squares[1]), math.sqrt(squares[2])


def _square(values: Array) -> float:
    # Not np.dot: BLAS would leave threads spinning into the timing that follows.
    return float(np.einsum("i,i", values, values, dtype=np.float64))


def norm(values: Array) -> float:
    return math.sqrt(_square(values.ravel()))
