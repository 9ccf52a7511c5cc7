"""Bounds the memory that requests and answers take, over all fronts together."""

import asyncio
import time

from enginetune.api.units import format_bytes
from enginetune.serve.board import Board
from enginetune.serve.errors import Failure, RequestError

# Large requests leave the last part of the memory to small ones.
_SMALL_BYTES, _SHARE_OF_LARGE = 2**18, 7 / 8
_PATIENCE_SECONDS, _PAUSE_SECONDS = 5, 0.01
_SCARCE_SECONDS = 5


class Memory:
    """The memory of --request-memory. A front adds what it holds to its own cell of the board."""

    def __init__(self, limit: int, board: Board, row: int) -> None:
        self.limit, self.held, self.short_at, self.row = limit, board.held_bytes, board.short_at, row

    @property
    def is_scarce(self) -> bool:
        """Whether it is nearly used up, or a request has just been refused for the lack of it."""
        return sum(self.held) > self.limit * 3 / 4 or time.monotonic() < max(self.short_at) + _SCARCE_SECONDS


class Hold:
    """The memory of one request. Whatever is about to take some asks here first."""

    __slots__ = ("_memory", "size")

    def __init__(self, memory: Memory) -> None:
        self._memory, self.size = memory, 0

    def check(self, size: int, purpose: str = "This request") -> None:
        """Refuses the request, unless it could have `size` more bytes now."""
        memory, total = self._memory, self.size + size
        limit = memory.limit if total <= _SMALL_BYTES else int(memory.limit * _SHARE_OF_LARGE)
        if total > limit:
            raise RequestError(
                f"{purpose} would take {format_bytes(total)} of memory, and a request may have {format_bytes(limit)}. "
                "Split it, ask for fewer outputs, or raise --request-memory.",
                Failure.TOO_LARGE,
            )
        if sum(memory.held) + size > limit:
            memory.short_at[memory.row] = time.monotonic()
            raise RequestError(
                f"The {format_bytes(memory.limit)} of memory for requests are in use. "
                "Try again later, add a replica, or raise --request-memory.",
                Failure.OVERLOADED,
            )

    def grow(self, size: int, purpose: str = "This request") -> None:
        self.check(size, purpose)
        self.size += size
        self._memory.held[self._memory.row] += size

    async def grow_patiently(self, size: int, purpose: str) -> None:
        """Waits a while for memory, for a short step of a request that has been accepted."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return self.grow(size, purpose)
            except RequestError as error:
                if error.failure is Failure.TOO_LARGE or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_PAUSE_SECONDS)

    def shrink(self, size: int) -> None:
        size = min(size, self.size)
        self.size -= size
        self._memory.held[self._memory.row] -= size

    def release(self) -> None:
        self.shrink(self.size)
