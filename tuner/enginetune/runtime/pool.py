"""Hands an engine's lanes out in the order in which they are asked for."""

import queue
import threading
from collections import deque
from collections.abc import Sequence

from enginetune.runtime.lane import Lane


class LanePool:
    """A plain queue would let a thread that calls in a loop take its lane back before any waiter wakes."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._lock = threading.Lock()
        self._free = deque(lanes)
        self._waiters: deque[queue.SimpleQueue[Lane | None]] = deque()
        self._closed = False

    def take(self) -> Lane:
        with self._lock:
            if self._free:
                return self._free.popleft()
            turn: queue.SimpleQueue[Lane | None] = queue.SimpleQueue()
            if self._closed:
                turn.put(None)
            else:
                self._waiters.append(turn)
        try:
            lane = turn.get()
        except BaseException:
            self._leave(turn)
            raise
        if lane is None:
            raise RuntimeError("This engine is closed. Load it again to use it.")
        return lane

    def give_back(self, lane: Lane) -> None:
        with self._lock:
            if self._waiters:
                self._waiters.popleft().put(lane)
            else:
                self._free.append(lane)

    def close(self) -> None:
        """Turn every waiter away. The caller has taken all lanes."""
        with self._lock:
            self._closed = True
            while self._waiters:
                self._waiters.popleft().put(None)

    def _leave(self, turn: queue.SimpleQueue[Lane | None]) -> None:
        """An interrupted waiter must not keep its place, nor a lane that has just reached it."""
        with self._lock:
            if turn in self._waiters:
                self._waiters.remove(turn)
        if not turn.empty() and (lane := turn.get()):
            self.give_back(lane)
