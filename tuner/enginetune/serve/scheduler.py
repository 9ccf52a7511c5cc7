"""Decides what an engine runs next."""

import math
from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace

from enginetune.api.signature import Signature
from enginetune.runtime.rows import take_rows
from enginetune.serve.batch_queue import BatchQueue, QueuedCall, can_batch

# The longest that a piece of a large call should keep others waiting. Below a few times the quickest run, the weights
# would be read for too few rows.
_PIECE_SECONDS, _QUICKEST_RUNS = 0.2, 4
# Up to this length of a run, the Python around it is worth overlapping with the run before.
_SHORT_RUN_SECONDS = 0.02


class Scheduler:
    """Small calls share batches. Large ones are cut into pieces, which take turns with each other and with batches.

    A call that is suspected of a crash runs with nothing beside it, so that another crash shows whose it is.
    """

    def __init__(self, signature: Signature, capacity: float, lanes: int, *, fewer_rows_are_quicker: bool) -> None:
        self.small = BatchQueue(capacity)
        self._large: deque[QueuedCall] = deque()
        self._suspects: deque[QueuedCall] = deque()
        self._inputs, self._can_cut = signature.inputs, can_batch(signature)
        self._capacity, self._lanes, self._cuts_by_time = capacity, lanes, fewer_rows_are_quicker
        self._piece_bytes = self._quickest = math.inf
        self._runs_are_short = self._runs_suspect = self._ran_piece = False

    @property
    def has_calls(self) -> bool:
        return bool(self.small or self._large or self._suspects)

    def put(self, call: QueuedCall, key: Hashable | None, *, is_suspect: bool = False) -> None:
        if is_suspect:
            self._suspects.append(call)
        elif call.rows > 1 and self._rows_of_a_piece(call) < call.rows:
            self._large.append(call)
        else:
            self.small.put(call, key)

    def withdraw(self, is_unwanted: Callable[[QueuedCall], bool]) -> None:
        self.small.withdraw(is_unwanted)
        self._large, self._suspects = (
            deque(call for call in calls if not is_unwanted(call)) for calls in (self._large, self._suspects)
        )

    def take(self, now: float, running: Collection[float]) -> list[QueuedCall]:
        """Returns the calls to run now, if any. `running` has the cost of each batch that is being run."""
        if running and (self._runs_suspect or self._suspects):
            return []
        self._runs_suspect = bool(self._suspects)
        if self._suspects:
            return [self._next_piece(self._suspects)]
        is_early = len(running) >= self._lanes
        if is_early and not self._runs_are_short:
            return []
        if self._ran_piece or not self._large:
            # An early batch misses the calls that are still to come, so it must be as large as those that run.
            if batch := self.small.take(now, max(running) if is_early else 0):
                self._ran_piece = False
                return batch
            if not self._large or (is_early and self.small):
                return []
        self._ran_piece = True
        return [self._next_piece(self._large)]

    def learn(self, input_bytes: float, seconds: float) -> None:
        """Takes note of how long a run took."""
        self._runs_are_short = seconds < _SHORT_RUN_SECONDS
        if self._cuts_by_time and input_bytes and seconds:
            self._quickest = min(self._quickest, seconds)
            self._piece_bytes = input_bytes / seconds * max(_PIECE_SECONDS, _QUICKEST_RUNS * self._quickest)

    def _rows_of_a_piece(self, call: QueuedCall) -> int:
        if not self._can_cut:
            return call.rows
        share = min(self._capacity / (call.cost or 1), self._piece_bytes / (call.input_bytes or 1), 1)
        return max(int(call.rows * share + 1e-6), 1)

    def _next_piece(self, calls: deque[QueuedCall]) -> QueuedCall:
        """Cuts a piece off the first call, and puts the rest of that call last."""
        call = calls.popleft()
        if (rows := self._rows_of_a_piece(call)) >= call.rows:
            return call
        calls.append(self._rows(call, rows, call.rows))
        return self._rows(call, 0, rows)

    def _rows(self, call: QueuedCall, start: int, stop: int) -> QueuedCall:
        share = (stop - start) / call.rows
        return replace(
            call,
            inputs=take_rows(call.inputs, self._inputs, slice(start, stop)),
            rows=stop - start,
            input_bytes=call.input_bytes * share,
            cost=call.cost * share,
            first_row=call.first_row + start,
        )
