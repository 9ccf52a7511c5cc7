"""Confidence intervals for timings. Times are compared as ratios, so all of this works on logarithms."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_Z = 1.959964


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def spread(self) -> float:
        """Half the interval's width, as a share of the value."""
        return math.sqrt(self.high / self.low) - 1 if self.low else math.inf


def typical(values: Sequence[float]) -> Interval:
    """Returns the 20% trimmed geometric mean and its 95% interval, after Yuen.

    Trimming keeps a block that another process disturbed from moving the estimate or widening the interval.
    """
    logs = sorted(map(math.log, values))
    cut = len(logs) // 5
    kept = logs[cut : len(logs) - cut]
    mean = statistics.fmean(kept)
    if len(kept) < 3:
        return Interval(math.exp(mean), 0.0, math.inf)
    winsorized = [min(max(value, kept[0]), kept[-1]) for value in logs]
    error = math.sqrt((len(logs) - 1) * statistics.variance(winsorized) / (len(kept) * (len(kept) - 1)))
    margin = _student(len(kept) - 1) * error
    return Interval(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Interval:
    """Returns the ratio of two series from the same rounds.

    Pairing them cancels drift, such as of a clock or a load.
    """
    return typical([a / b for a, b in zip(numerators, denominators, strict=True)])


def _student(freedom: int) -> float:
    """Returns the 97.5% quantile of Student's t: exact for 2 degrees of freedom, else its Cornish-Fisher series."""
    if freedom == 2:
        return 4.302653
    first, second = (_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    third = (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384
    return _Z + first / freedom + second / freedom**2 + third / freedom**3
