"""An engine's lanes, each of which serves one call at a time, and the pool that hands them out."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType
from typing import Protocol

import numpy as np

from enginetune.api.errors import EngineClosedError
from enginetune.api.signature import Signature
from enginetune.backends.base import HostSession, KeepsState
from enginetune.model.prepared import Arrays

Cuts = Mapping[str, tuple[int | None, ...]]
"""The length to which each axis of a padded call's output is cut back. None leaves an axis whole."""
WHOLE: Cuts = MappingProxyType({})
# An estimate of the batches from which overlapping them pays for starting a thread.
_FEWEST_OVERLAPPED = 4


class Lane(Protocol):
    """A path through an engine that serves one call at a time."""

    notes: list[str]
    sessions: Sequence[object]

    def run(self, inputs: Arrays, outputs: Collection[str], on_gpu: Collection[str] = (), cuts: Cuts = WHOLE) -> Arrays:
        """Run one batch of a shape that was tuned. The arrays in and out have the original model's types.

        A lane on a GPU also takes arrays that are there, and leaves the outputs in `on_gpu` there in its own types.
        One on a CPU may leave those as views of its own memory.
        """

    def saw_outside(self) -> bool:
        """On a GPU, whether a guarded input may have left its range in the runs since this was last asked."""

    def prepare(self, inputs: Arrays) -> None:
        """Make whatever later calls of these shapes can reuse."""

    def keep(self, inputs: Arrays) -> Arrays:
        """Returns copies of some inputs, as a sequence holds its state. On a GPU they have the lane's own types."""


class HostLane:
    """A lane on the CPU. It needs no buffers or streams, and only casts for a graph with narrower inputs or outputs."""

    def __init__(self, session: HostSession, signature: Signature) -> None:
        self._session, self._gives_views = session, isinstance(session, KeepsState)
        self._output_types = {spec.name: np.dtype(spec.dtype) for spec in signature.outputs}
        self.notes: list[str] = []
        self.sessions: Sequence[object] = [session]

    def saw_outside(self) -> bool:
        """False, since a call for a CPU is tested before it runs."""
        return False

    def prepare(self, inputs: Arrays) -> None:
        """Does nothing, as a session on a CPU keeps nothing for a shape that its first run would not make."""

    def keep(self, inputs: Arrays) -> Arrays:
        if isinstance(self._session, KeepsState):
            return self._session.keep(inputs)
        return {name: array.copy() for name, array in inputs.items()}

    def run(self, inputs: Arrays, outputs: Collection[str], on_gpu: Collection[str] = (), cuts: Cuts = WHOLE) -> Arrays:
        types = self._session.input_types
        results = self._session.run({name: np.asarray(inputs[name], dtype) for name, dtype in types.items()})
        results |= {name: results[name][tuple(map(slice, cuts[name]))] for name in outputs if name in cuts}
        if self._gives_views:  # Only a sequence's state may stay a view.
            results |= {name: np.require(results[name], requirements="W") for name in outputs if name not in on_gpu}
        return {name: results[name].astype(self._output_types[name], copy=False) for name in outputs}


class _SharedLane:
    """One thread's view of a lane on which several take turns. It tells only of what its own runs saw."""

    def __init__(self, lane: Lane, turns: threading.Lock) -> None:
        self._lane, self._turns, self._saw_outside = lane, turns, False
        self.notes, self.sessions = lane.notes, lane.sessions

    def run(self, inputs: Arrays, outputs: Collection[str], on_gpu: Collection[str] = (), cuts: Cuts = WHOLE) -> Arrays:
        with self._turns:
            try:
                return self._lane.run(inputs, outputs, on_gpu, cuts)
            finally:
                self._saw_outside |= self._lane.saw_outside()

    def saw_outside(self) -> bool:
        saw, self._saw_outside = self._saw_outside, False
        return saw

    def prepare(self, inputs: Arrays) -> None:
        with self._turns:
            self._lane.prepare(inputs)

    def keep(self, inputs: Arrays) -> Arrays:
        with self._turns:
            return self._lane.keep(inputs)


class LanePool:
    """Hands an engine's lanes out in the order in which they are asked for.

    A plain queue would let a thread that calls in a loop take its lane back before any waiter wakes.
    """

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._lock = threading.Lock()
        self._free = deque(lanes)
        self._waiters: deque[queue.SimpleQueue[Lane | None]] = deque()
        self._count = len(lanes)
        self._why_closed: str | None = None

    @property
    def is_idle(self) -> bool:
        return len(self._free) == self._count

    def take(self) -> Lane:
        with self._lock:
            if self._free:
                return self._free.popleft()
            turn: queue.SimpleQueue[Lane | None] = queue.SimpleQueue()
            if self._why_closed:
                turn.put(None)
            else:
                self._waiters.append(turn)
        try:
            lane = turn.get()
        except BaseException:
            self._leave(turn)
            raise
        if lane is None:
            raise EngineClosedError(self._why_closed)
        return lane

    def share(
        self, own: Lane, run: Callable[[Lane, Arrays], Arrays], batches: Sequence[Arrays], *, overlaps: bool = False
    ) -> list[Arrays]:
        """Runs batches on the caller's own lane, and on each free one until somebody else asks for a lane.

        With `overlaps`, a lane that is alone gets two threads, so that one makes a batch ready while the other waits.
        """
        with self._lock:
            spare = [self._free.popleft() for _ in range(min(len(self._free), len(batches) - 1))]
        helpers = spare
        if overlaps and not spare and len(batches) >= _FEWEST_OVERLAPPED:
            turns = threading.Lock()
            own, *helpers = _SharedLane(own, turns), _SharedLane(own, turns)
        if not helpers:
            return [run(own, batch) for batch in batches]
        numbers, answers, stop = iter(range(len(batches))), dict[int, Arrays](), threading.Event()

        def work(lane: Lane, *, is_lent: bool) -> None:
            try:
                while not (stop.is_set() or (is_lent and self._waiters)) and (n := next(numbers, None)) is not None:
                    answers[n] = run(lane, batches[n])
            except BaseException:
                stop.set()
                raise
            finally:
                if is_lent:
                    self.give_back(lane)

        with ThreadPoolExecutor(len(helpers)) as threads:
            helping = [threads.submit(work, lane, is_lent=bool(spare)) for lane in helpers]
            work(own, is_lent=False)
        for each in helping:
            each.result()
        return [answers[number] for number in range(len(batches))]

    def give_back(self, lane: Lane) -> None:
        with self._lock:
            if self._waiters:
                self._waiters.popleft().put(lane)
            else:
                self._free.append(lane)

    def close(self, why: str = "This engine is closed. Load it again to use it.") -> None:
        """Turn every waiter away. The caller has taken all lanes."""
        with self._lock:
            self._why_closed = why
            while self._waiters:
                self._waiters.popleft().put(None)

    def _leave(self, turn: queue.SimpleQueue[Lane | None]) -> None:
        """Removes an interrupted waiter from the queue, and passes on a lane that has just reached it."""
        with self._lock:
            if turn in self._waiters:
                self._waiters.remove(turn)
        if not turn.empty() and (lane := turn.get()):
            self.give_back(lane)
