"""Memory that a caller keeps for as long as it likes, and that is used again once it is dropped."""

import contextlib
import sys
import weakref
from collections import deque
from collections.abc import Callable

from enginetune.device.cuda import CudaError, DeviceMemory, Event, PinnedMemory

Block = DeviceMemory | PinnedMemory


class PooledBlock:
    """A block of memory that returns to its pool when this object is dropped."""

    __slots__ = ("_block", "_pool", "pointer", "streams")

    def __init__(self, block: Block, pool: "weakref.ref[BlockPool]") -> None:
        self._block, self._pool, self.pointer = block, pool, block.pointer
        self.streams: set[int] = set()
        """The caller's streams that use the block. They may still have kernels queued for it when it is dropped."""

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Returns the block to its pool. Without a pool the block is freed, before which CUDA waits for all streams."""
        if not is_exiting() and (pool := self._pool()):
            pool.give_back(self._block, self.streams)


class BlockPool:
    """A pool of blocks of one size, since allocating a block takes longer than running many a model does."""

    def __init__(self, allocate: Callable[[], Block], most_spare: int, ready: int = 0) -> None:
        self._allocate, self._self = allocate, weakref.ref(self)
        self._spares: deque[tuple[Block, list[Event]]] = deque(((allocate(), []) for _ in range(ready)), most_spare)
        # Held here too, or the garbage collector would free a block along with the PooledBlock that gives it back.
        self._in_use: set[Block] = set()

    @property
    def in_use(self) -> int:
        return len(self._in_use)

    def take(self) -> PooledBlock:
        try:
            block, ends = self._spares.popleft()
        except IndexError:
            block, ends = self._allocate(), []
        for end in ends:
            end.wait()
        self._in_use.add(block)
        return PooledBlock(block, self._self)

    def give_back(self, block: Block, streams: set[int]) -> None:
        self._in_use.discard(block)
        with contextlib.suppress(CudaError):
            self._spares.append((block, [Event(stream) for stream in streams]))
