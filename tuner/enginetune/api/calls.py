"""The sizes of calls, and the rules by which an engine takes them."""

from pydantic import Field

from enginetune.api.base import Record
from enginetune.api.figures import Latency, Speedup


class Size(Record):
    """The size of a call."""

    rows: int
    dims: dict[str, int] = {}
    """Every dynamic axis other than the batch."""

    def __str__(self) -> str:
        dims = ", ".join(f"{axis}={size}" for axis, size in self.dims.items())
        return f"{self.rows} row{'' if self.rows == 1 else 's'}" + (f" of {dims}" if dims else "")

    def __hash__(self) -> int:
        return hash((self.rows, frozenset(self.dims.items())))


class CallRules(Record):
    """The rules for an engine's calls: what probes of the original model have shown, and the sizes kept ready."""

    variants: list[Size] | None = None
    """The sizes for which a GPU engine makes buffers and CUDA graphs at load. If this is absent, every call is padded
    to a full batch, and a new shape gets them in its first call."""
    padding: dict[str, dict[str, int]] = {}
    """The axes that may be padded at their end without changing an answer, with the value to pad each input with."""
    empty_values: dict[str, int] = Field(default={}, alias="blanks")
    """The value that means no content, for each mask and length. A call that starts with it is never padded."""
    index_limits: dict[str, int] = {}
    """The inputs that pick rows of a table, such as token ids, with the number of those rows."""
    state: dict[str, str] = {}
    """The inputs that `Engine.sequence` fills, each with the output that it takes from the call before."""


class SizeResult(Record):
    """The speed of an engine at one size of the traffic that it was tuned for."""

    size: Size
    share: float
    """The share of the calls that have this size."""
    latency_ms: Latency
    baseline_ms: Latency | None = None
    speedup: Speedup | None = None
