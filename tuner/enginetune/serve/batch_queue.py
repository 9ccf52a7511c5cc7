"""The queue that groups waiting requests into batches."""

import asyncio
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from enginetune.api.signature import Signature
from enginetune.model.prepared import Arrays


@dataclass(eq=False, slots=True)
class QueuedCall:
    """A request whose inputs have been checked."""

    inputs: Arrays
    rows: int
    key: Hashable | None
    """Calls with equal keys may share a batch. A call without a key runs alone."""
    answer: asyncio.Future[Arrays]
    arrived: float = field(default_factory=time.perf_counter)


def can_batch(signature: Signature) -> bool:
    """Whether requests may share a batch. Where values decide an output's shape, a neighbour could change it."""
    return signature.batch_dim is not None and not signature.data_dependent_shapes


def batch_key(inputs: Arrays, signature: Signature) -> Hashable:
    """Returns what the requests in a batch must agree on: the other axes, and the values of inputs without rows."""
    key: list[Hashable] = []
    for spec in signature.inputs:
        array, axis = inputs[spec.name], spec.batch_axis
        key.append((array.shape, array.tobytes()) if axis is None else array.shape[:axis] + array.shape[axis + 1 :])
    return tuple(key)


class BatchQueue:
    """Hands out batches to any number of threads. Each starts with the oldest call, so that none starves."""

    def __init__(self, batch_size: int, delay_seconds: float = 0) -> None:
        self._batch_size = batch_size
        self._delay_seconds = delay_seconds
        self._changed = threading.Condition(threading.Lock())
        self._calls: dict[QueuedCall, None] = {}
        self._closed = False

    def put(self, call: QueuedCall) -> None:
        """Add a call. An idle thread takes it only after `wake`."""
        with self._changed:
            self._calls[call] = None

    def wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def withdraw(self, call: QueuedCall) -> None:
        """Drop a call, if it still waits."""
        with self._changed:
            self._calls.pop(call, None)

    def take(self) -> list[QueuedCall]:
        """Wait for the next batch. It is empty once the queue is closed and has no calls left."""
        with self._changed:
            while self._calls or not self._closed:
                if not self._calls:
                    self._changed.wait()
                    continue
                batch, is_full = self._oldest_batch()
                remaining = batch[0].arrived + self._delay_seconds - time.perf_counter()
                if is_full or remaining <= 0 or self._closed:
                    for call in batch:
                        del self._calls[call]
                    if self._calls:
                        self._changed.notify()
                    return batch
                self._changed.wait(min(remaining, threading.TIMEOUT_MAX))
            return []

    def end_delay(self) -> None:
        """From now on, let no batch wait to fill."""
        with self._changed:
            self._delay_seconds = 0
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _oldest_batch(self) -> tuple[list[QueuedCall], bool]:
        calls = iter(self._calls)
        first = next(calls)
        batch, room, overflows = [first], self._batch_size - first.rows, False
        if first.key is None:
            return batch, True
        for call in calls:
            if room <= 0:
                break
            if call.key == first.key:
                if call.rows <= room:
                    batch.append(call)
                    room -= call.rows
                else:
                    overflows = True
        return batch, room <= 0 or overflows
