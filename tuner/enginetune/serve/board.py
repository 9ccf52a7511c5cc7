"""The numbers that a server's processes share."""

import mmap
import os
import tempfile
from bisect import bisect_left
from dataclasses import dataclass
from typing import TypeAlias

from enginetune.serve.errors import Failure

OK = "ok"
CANCELLED = "cancelled"
RUNNERS = 2
"""The most runners at one time: that of the engine that serves, and that of the next or the last."""
_PROTOCOLS = ("http", "grpc")
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_ROWS = tuple(2**power for power in range(11))
_MOST_COLUMNS = 128
SIZE_CELLS = 2**13

Column: TypeAlias = "memoryview[float]"
"""One number for each process."""


@dataclass(frozen=True, slots=True)
class Histogram:
    """A column for each bucket, the last of which has no bound, and one for the sum."""

    bounds: tuple[float, ...]
    buckets: list[Column]
    total: Column

    def observe(self, row: int, value: float) -> None:
        self.buckets[bisect_left(self.bounds, value)][row] += 1
        self.total[row] += value


class Board:
    """A table in shared memory. Each process writes only its own row, so none needs a lock or a message.

    The fronts have the first rows, and the runners the last. Another process opens the table by its `descriptor`.
    """

    def __init__(self, fronts: int, descriptor: int | None = None) -> None:
        rows = fronts + RUNNERS
        table = rows * _MOST_COLUMNS
        size = 8 * (table + fronts * SIZE_CELLS)
        self.fronts, self.descriptor = fronts, _shared_file(size) if descriptor is None else descriptor
        cells = memoryview(mmap.mmap(self.descriptor, size)).cast("d")
        column = (cells[start : start + rows] for start in range(0, table, rows)).__next__

        def histogram(bounds: tuple[float, ...]) -> Histogram:
            return Histogram(bounds, [column() for _ in range(len(bounds) + 1)], column())

        self.requests = {(protocol, end): column() for protocol in _PROTOCOLS for end in (OK, CANCELLED, *Failure)}
        self.request_seconds, self.queue_seconds = histogram(_SECONDS), histogram(_SECONDS)
        self.batch_seconds, self.batch_rows = histogram(_SECONDS), histogram(_ROWS)
        self.original_calls, self.swaps, self.restarts = column(), column(), column()
        self.poll_errors, self.load_errors, self.refusals = column(), column(), column()
        self.pending = column()
        """The requests that have begun to arrive, and whose answers have not been sent."""
        self.queued = column()
        """Those of them that have arrived whole, and whose answers have not been computed."""
        self.held_bytes = column()
        self.short_at = column()
        """The monotonic time at which a request was last refused for a lack of memory."""
        self.closed_connections = column()
        self.lone_call = column()
        """The number of the call that a runner is running with no other beside it, or 0."""
        self.leaving, self.draining = column(), column()
        self.call_sizes = [cells[start : start + SIZE_CELLS] for start in range(table, len(cells), SIZE_CELLS)]
        """For each front, the cells in which `CallSizes` counts."""

    def forget(self, front: int) -> None:
        """Gives back what a front held when it crashed."""
        for column in (self.pending, self.queued, self.held_bytes, self.closed_connections):
            column[front] = 0


def _shared_file(size: int) -> int:
    """Returns a file without a name. On Linux it needs no folder, not even /dev/shm."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("enginetune-board")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
