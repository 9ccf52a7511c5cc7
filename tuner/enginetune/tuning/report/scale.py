"""An axis: where a value lies on it, and where its ticks are."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

# Beyond this ratio of the largest value to the smallest, the small ones would be a smear on a linear axis.
_LOGARITHMIC_FROM = 12
_MAX_TICKS = 6


@dataclass(frozen=True)
class Scale:
    """A linear or logarithmic axis."""

    ticks: tuple[float, ...]
    """The values of the ticks. The first and the last are the ends of the axis."""
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """Returns a value's position, from 0 at the first tick to 1 at the last."""
        low, high = self.ticks[0], self.ticks[-1]
        if self.logarithmic:
            return math.log(max(value, low) / low) / math.log(high / low)
        return (value - low) / (high - low)


def linear(values: Iterable[float]) -> Scale:
    """Returns a scale that starts at zero, so that lengths compare as the values do."""
    top = 1.02 * max(values, default=0) or 1
    power = 10 ** math.floor(math.log10(top / (_MAX_TICKS - 1)))
    step = next(factor * power for factor in (1, 2, 2.5, 5, 10, 20) if factor * power * (_MAX_TICKS - 1) >= top)
    return Scale(tuple(index * step for index in range(math.ceil(top / step) + 1)))


def fitting(values: Iterable[float]) -> Scale:
    positive = [value for value in values if value > 0]
    if not positive or max(positive) < _LOGARITHMIC_FROM * min(positive):
        return linear(positive)
    low, high = min(positive) / 1.02, max(positive) * 1.02
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    for factors in ((1, 2, 5), (1, 3)):
        rounds = [factor * 10.0**power for power in range(first - 1, last + 2) for factor in factors]
        start, end = max(r for r in rounds if r <= low), min(r for r in rounds if r >= high)
        if len(ticks := tuple(r for r in rounds if start <= r <= end)) <= _MAX_TICKS + 1:
            return Scale(ticks, logarithmic=True)
    step = math.ceil((last - first) / _MAX_TICKS)
    return Scale(tuple(10.0**power for power in range(first, last + step, step)), logarithmic=True)
