"""Predicts a figure of untried candidates from tried ones: a Gaussian process over categorical choices."""

import math
from dataclasses import dataclass

import numpy as np

from enginetune.model.prepared import Array

_NOISE = 0.02
_STEP = 3.0
_PRIOR_WIDTH = 1.3


@dataclass(frozen=True)
class Prediction:
    """The predicted mean and deviation for each candidate."""

    mean: Array
    deviation: Array

    def expected_gain(self, best: float) -> Array:
        """How far below `best` each candidate is expected to land, counting a miss as zero."""
        z = (best - self.mean) / self.deviation
        below = 0.5 * np.array([math.erfc(-value / math.sqrt(2)) for value in z])
        gain: Array = self.deviation * (z * below + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
        return gain


def predict(tried: Array, values: Array, untried: Array, weights: Array, *, least_spread: float) -> Prediction:
    """Rows are candidates, and columns the index of their choice on each axis.

    `weights` guesses how much each axis matters. Most options turn out not to matter at all, so the weights are
    refitted: that is what lets a few dozen trials cover thousands of candidates.
    """
    centre, scale = float(values.mean()), max(float(values.std()), least_spread)
    targets = (values - centre) / scale
    differs = (tried[:, None, :] != tried[None, :, :]).astype(float)
    weights = _refit(differs, targets, weights)
    inverse = np.linalg.inv(_kernel(differs @ weights, weights) + _NOISE * np.eye(len(tried)))
    cross = _kernel((untried[:, None, :] != tried[None, :, :]) @ weights, weights)
    variance = _kernel(np.zeros(1), weights) - ((cross @ inverse) * cross).sum(axis=1)
    return Prediction(centre + scale * (cross @ inverse @ targets), scale * np.sqrt(np.maximum(variance, 1e-6)))


def _kernel(distance: Array, weights: Array) -> Array:
    # Options mostly add up, which the linear part says; the other lets them depend on each other.
    kernel: Array = np.exp(-distance) + (weights.sum() - distance)
    return kernel


def _refit(differs: Array, targets: Array, guess: Array) -> Array:
    def score(weights: Array) -> float:
        lower = np.linalg.cholesky(_kernel(differs @ weights, weights) + _NOISE * np.eye(len(targets)))
        misfit = np.square(np.linalg.solve(lower, targets)).sum()
        surprise = np.square(np.log(weights / guess) / _PRIOR_WIDTH).sum()
        return float(misfit + 2 * np.log(lower.diagonal()).sum() + surprise)

    weights, best = guess, score(guess)
    for axis in np.tile(np.flatnonzero(differs.any(axis=(0, 1))), 2):
        for factor in (1 / _STEP, _STEP):
            changed = weights.copy()
            changed[axis] *= factor
            if (value := score(changed)) < best:
                weights, best = changed, value
                break
    return weights
