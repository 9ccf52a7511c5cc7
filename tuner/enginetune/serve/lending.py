"""Lends some of the batches that an engine answers to the runner of the next. They exist only in memory."""

import queue
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from enginetune.model.prepared import Arrays

_LEAST_PATIENCE_SECONDS = 2
# Calls within this time count as one, so that the pauses between bursts are seen.
_BURST_SECONDS = 1
_GAPS_OF_PATIENCE = 5


@dataclass(frozen=True)
class LiveBatch:
    """Calls that ran together, with what they got and how long that took."""

    calls: list[Arrays]
    answers: list[Arrays]
    seconds: float


class Lender:
    """Sees every batch that succeeds, and keeps one only while the next engine is waiting for it."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=16)
        self._wanted: queue.SimpleQueue[LiveBatch] | None = None

    def see(self, calls: list[Arrays], answers: list[Arrays], seconds: float) -> None:
        now = time.monotonic()
        if not self._times or now - self._times[-1] > _BURST_SECONDS:
            self._times.append(now)
        if wanted := self._wanted:
            self._wanted = None
            wanted.put(LiveBatch(calls, answers, seconds))

    def lend(self, borrower: Connection) -> None:
        """Answers each request, which says how long it can wait, with the next batch. None means that none came."""
        with borrower, suppress(EOFError, OSError):
            while True:
                borrower.send(self._next(borrower.recv()))

    def _next(self, most_seconds: float) -> LiveBatch | None:
        self._wanted = wanted = queue.SimpleQueue[LiveBatch]()
        try:
            return wanted.get(timeout=max(min(self._patience(), most_seconds), 0))
        except queue.Empty:
            return None
        finally:
            self._wanted = None

    def _patience(self) -> float:
        """Returns for how long another call is still to be expected, going by the gaps between the last ones."""
        if not (times := list(self._times)):
            return 0
        gap = (times[-1] - times[0]) / max(len(times) - 1, 1)
        return times[-1] + max(_GAPS_OF_PATIENCE * gap, _LEAST_PATIENCE_SECONDS) - time.monotonic()
