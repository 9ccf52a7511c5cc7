"""A candidate: one configuration that the search can try, and that an engine runs with."""

from collections.abc import Collection
from typing import Self

from enginetune.api.base import Record, fingerprint
from enginetune.api.spec import BackendName, Precision
from enginetune.backends.options.shared import STREAMS


class Candidate(Record):
    """One way to run a model: a back end, a precision, a batch size and values for options."""

    backend: BackendName
    precision: Precision
    batch_size: int
    concurrency: int = 1
    options: dict[str, str] = {}
    """The options of the rewrites and of the back end that differ from their defaults."""
    keep: tuple[str, ...] = ()
    """Nodes kept in higher precision."""

    @property
    def key(self) -> str:
        return fingerprint(self)

    @property
    def streams(self) -> int:
        return int(STREAMS.value_in(self.options))

    @property
    def rows_per_run(self) -> int:
        """The rows that the graph sees at a time, since a batch is shared out among the streams."""
        return self.batch_size // self.streams

    def without(self, names: Collection[str]) -> Self:
        """Returns a copy of the candidate with these options at their defaults."""
        return self.replace(options={name: value for name, value in self.options.items() if name not in names})

    def __hash__(self) -> int:
        return hash((self.backend, self.precision, self.batch_size, self.concurrency, frozenset(self.options.items())))

    def __str__(self) -> str:
        words = [self.backend, self.precision, f"batch={self.batch_size}"]
        words += [f"concurrency={self.concurrency}"] if self.concurrency > 1 else []
        words += [f"{name}={value}" for name, value in self.options.items()]
        return " ".join([*words, f"({len(self.keep)} nodes kept)"] if self.keep else words)
