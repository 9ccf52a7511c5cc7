"""Splits a padded call into runs of rows of like length, each without the padding that none of its rows needs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from enginetune.api.domain import ServedSizes
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import DeviceKind
from enginetune.model.inputs.ragged import RaggedRows
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.rows import take_rows

RUN_COST = {DeviceKind.CPU: 24, DeviceKind.CUDA: 1024}
"""The number of tokens that take about as long as one further run does."""


@dataclass(frozen=True)
class PaddedRun:
    """The limits of a run whose rows are padded to the longest."""

    rows: int
    tokens: float = math.inf
    most_padding: float = math.inf
    """The tokens of padding beyond which a further run is quicker."""

    def count(self, lengths: Array) -> int:
        """Returns how many rows to run together, from the start of some that are sorted with the longest first."""
        fitting = lengths[: max(1, int(min(self.rows, self.tokens / lengths[0])))]
        return int(np.searchsorted(np.cumsum(lengths[0] - fitting), self.most_padding, "right"))


@dataclass(frozen=True)
class Regrouper:
    """Trims and regroups the rows of a model that has been seen to ignore its padding."""

    rows: RaggedRows
    sizes: ServedSizes
    batch_size: int
    count: Callable[[Array], int]
    """Says how many rows go into the next run, as `PaddedRun.count` does."""

    def split(self, call: Arrays) -> tuple[Sequence[Arrays], Array | None]:
        """Returns the runs, and the place in the call of each of their rows, unless those are in order."""
        ragged = self.rows
        if ragged.ragged.may_shift:
            call = ragged.moved_left(call)
        lengths = ragged.lengths(call)
        lengths[lengths > (self.sizes.tuned_max or math.inf)] = 0
        order = np.argsort(-lengths, kind="stable")
        plain = np.maximum(lengths[order[: np.count_nonzero(lengths)]], self.sizes.tuned_min)
        if len(plain) == len(order) and self.count(plain) == len(plain):
            return [ragged.trimmed(call, plain[0])], None
        runs, start = [], 0
        while start < len(plain):
            stop = start + self.count(plain[start:])
            runs.append((ragged.trimmed(call, plain[start]), order[start:stop]))
            start = stop
        # A row that is empty, has gaps or is longer than any tuned one stays as it came.
        runs += [(call, order[first : first + self.batch_size]) for first in range(start, len(order), self.batch_size)]
        return _Runs(ragged.specs, runs), order


@dataclass(frozen=True)
class _Runs(Sequence[Arrays]):
    """Copies the rows of a run when it is asked for, which a GPU's engine does while the run before it computes."""

    specs: Sequence[TensorSpec]
    sources: Sequence[tuple[Arrays, Array]]

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, number: int) -> Arrays:  # type: ignore[override]
        call, rows = self.sources[number]
        return take_rows(call, self.specs, rows)
