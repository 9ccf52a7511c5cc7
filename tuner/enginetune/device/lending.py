"""Memory that a caller keeps for as long as it likes, and that is used again once it is dropped."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable

from enginetune.device.cuda import CudaError, DeviceMemory, Event, PinnedMemory

Block = DeviceMemory | PinnedMemory
Spares = deque[tuple[Block, list[Event]]]


class Loan:
    """A block that goes back to its lender with this object."""

    def __init__(self, block: Block, spares: Spares) -> None:
        self.pointer = block.pointer
        self.streams: set[int] = set()
        """The caller's streams that use it. They may still have work for it when it is dropped."""
        weakref.finalize(self, _give_back, block, self.streams, weakref.ref(spares)).atexit = False


class Lender:
    """Lends blocks of one size, since allocating one takes longer than many a model does."""

    def __init__(self, allocate: Callable[[], Block], most_spare: int, ready: int = 0) -> None:
        self._allocate = allocate
        self._spares: Spares = deque(((allocate(), []) for _ in range(ready)), most_spare)
        self._loans: weakref.WeakSet[Loan] = weakref.WeakSet()

    @property
    def lent(self) -> int:
        return len(self._loans)

    def lend(self) -> Loan:
        try:
            block, ends = self._spares.popleft()
        except IndexError:
            block, ends = self._allocate(), []
        for end in ends:
            end.wait()
        self._loans.add(loan := Loan(block, self._spares))
        return loan


def _give_back(block: Block, streams: set[int], lender: "weakref.ref[Spares]") -> None:
    """A block that is not taken back is freed, and CUDA waits for all streams before it does that."""
    if (spares := lender()) is not None:
        with contextlib.suppress(CudaError):
            spares.append((block, [Event(stream) for stream in streams]))
