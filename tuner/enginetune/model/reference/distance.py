"""The distance between two answers."""

import math

import numpy as np

from enginetune.model.prepared import Array


def distance(found: Array, wanted: Array) -> float:
    """Returns the relative L2 error. It is infinite if the shapes differ, or the values that are not finite do."""
    if found.shape != wanted.shape:
        return np.inf
    finite = np.isfinite(wanted) & np.isfinite(found)
    if not finite.all():
        if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
            return np.inf
        found, wanted = found[finite], wanted[finite]
    return norm(np.subtract(found, wanted, dtype=np.float64)) / max(norm(wanted), 1e-30)


def dot(first: Array, second: Array) -> float:
    """Returns the dot product in float64, without copying an output that may hold hundreds of megabytes."""
    # Not np.dot: BLAS would leave threads spinning into the timing that follows.
    return float(np.einsum("i,i", first.ravel(), second.ravel(), dtype=np.float64))


def norm(values: Array) -> float:
    return math.sqrt(dot(values, values))
