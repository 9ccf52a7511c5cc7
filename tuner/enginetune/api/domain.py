"""The calls that an engine answers, and which of them its tuned programs take."""

from collections.abc import Mapping
from typing import Self

from enginetune.api.base import Record
from enginetune.api.spec import DimRange


class ServedSizes(Record):
    """The sizes that an engine answers on one axis."""

    min: int
    """The smallest size."""
    max: int | None = None
    """The largest size. Absent if neither the job nor the model is known to have a limit."""
    tuned_min: int
    """The smallest size that a tuned program takes. The original model answers smaller ones."""
    tuned_max: int | None = None
    """The largest such size. Absent if there is none, as the tuned graph is the original itself."""

    def __str__(self) -> str:
        return size_range(self.min, self.max)

    def serves(self, size: int) -> bool:
        return self.min <= size and (self.max is None or size <= self.max)

    def is_tuned(self, size: int) -> bool:
        return self.tuned_min <= size and (self.tuned_max is None or size <= self.tuned_max)

    @property
    def needs_original(self) -> bool:
        return (self.min, self.max) != (self.tuned_min, self.tuned_max)


class ValueRange(Record):
    """The values of one input for which a tuned program was checked. The original model answers other rows."""

    min: float | None = None
    """The lowest value. Absent if no lower one made a difference."""
    max: float | None = None
    """The highest value. Absent if no higher one made a difference."""
    only_finite: bool = True
    """False if NaN and infinity are inside the range too, since the samples have them."""
    spread: float | None = None
    """The largest root mean square of a row's distances from `centre`. Present where static scales clip beyond it."""
    centre: float | None = None
    """The value around which `spread` is measured."""
    is_far: bool | None = None
    """True if no wrong answer was found, and the bounds are only where the check ended, far beyond the samples."""


class Domain(Record):
    """The calls that an engine answers."""

    sizes: dict[str, ServedSizes] = {}
    """Every dynamic axis other than a batch of independent rows, of which a call may have any number."""
    values: dict[str, ValueRange] = {}
    """The inputs on whose range the tuned program depends."""
    own_rows: dict[str, str] = {}
    """The inputs that may have another number of rows than the rest, each with the name of that axis. The original
    model answers such calls."""

    @classmethod
    def of(cls, dims: Mapping[str, DimRange]) -> Self:
        """Returns the domain of an engine that serves just these ranges, as those of earlier releases do."""
        sizes = {n: ServedSizes(min=d.min, max=d.max, tuned_min=d.min, tuned_max=d.max) for n, d in dims.items()}
        return cls(sizes=sizes)

    @property
    def needs_original(self) -> bool:
        return bool(self.values or self.own_rows) or any(each.needs_original for each in self.sizes.values())


def size_range(low: int, high: int | None) -> str:
    if high is None:
        return "any size" if low <= 1 else f"{low} or more"
    return str(low) if low == high else f"{low} to {high}"
