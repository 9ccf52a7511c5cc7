"""Memory that a caller keeps for as long as it likes, and that is used again once it is dropped."""

import contextlib
import sys
import weakref
from collections import deque
from collections.abc import Callable

from enginetune.device.cuda import CudaError, DeviceMemory, Event, PinnedMemory

Block = DeviceMemory | PinnedMemory


class Loan:
    """A block that goes back to its lender with this object."""

    __slots__ = ("_block", "_lender", "pointer", "streams")

    def __init__(self, block: Block, lender: "weakref.ref[Lender]") -> None:
        self._block, self._lender, self.pointer = block, lender, block.pointer
        self.streams: set[int] = set()
        """The caller's streams that use it. They may still have work for it when it is dropped."""

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """A block that is not taken back is freed, and CUDA waits for all streams before it does that."""
        if not is_exiting() and (lender := self._lender()):
            lender.take_back(self._block, self.streams)


class Lender:
    """Lends blocks of one size, since allocating one takes longer than many a model does."""

    def __init__(self, allocate: Callable[[], Block], most_spare: int, ready: int = 0) -> None:
        self._allocate, self._self = allocate, weakref.ref(self)
        self._spares: deque[tuple[Block, list[Event]]] = deque(((allocate(), []) for _ in range(ready)), most_spare)
        # Held here too, or the garbage collector would free a block along with a loan that then gives it back.
        self._lent: set[Block] = set()

    @property
    def lent(self) -> int:
        return len(self._lent)

    def lend(self) -> Loan:
        try:
            block, ends = self._spares.popleft()
        except IndexError:
            block, ends = self._allocate(), []
        for end in ends:
            end.wait()
        self._lent.add(block)
        return Loan(block, self._self)

    def take_back(self, block: Block, streams: set[int]) -> None:
        self._lent.discard(block)
        with contextlib.suppress(CudaError):
            self._spares.append((block, [Event(stream) for stream in streams]))
