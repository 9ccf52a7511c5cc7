"""Reads gRPC messages, a few at a time. Their sizes show only once they have been read whole."""

import asyncio

import grpc

from enginetune.serve.errors import Failure, RequestError

# While others wait for their turn, a message may take this long to arrive.
_HURRIED_SECONDS = 1
_LONGEST_WAIT_SECONDS = 3


class Reader:
    """Until its turn comes, flow control keeps nearly all of a message with its sender."""

    def __init__(self, turns: int, patience_seconds: float) -> None:
        self._turns, self._patience_seconds = asyncio.Semaphore(turns), patience_seconds
        self._reading: dict[asyncio.Timeout, float] = {}
        """The reads under way that have not been hurried, with the times at which they began."""
        self._waiting = 0

    async def read(self, context: "grpc.aio.ServicerContext[bytes, bytes]") -> bytes:
        await (self._wait_for_turn() if self._turns.locked() else self._turns.acquire())
        timeout = asyncio.timeout(_HURRIED_SECONDS if self._waiting else self._patience_seconds)
        try:
            async with timeout:
                if not self._waiting:
                    self._reading[timeout] = asyncio.get_running_loop().time()
                content = await context.read()
        except TimeoutError:
            raise RequestError("The message arrived too slowly. Send it again.", Failure.OVERLOADED) from None
        finally:
            self._reading.pop(timeout, None)
            self._turns.release()
        if not isinstance(content, bytes):
            raise RequestError("The call has no message. Send one.")
        return content

    async def _wait_for_turn(self) -> None:
        while self._reading:
            timeout, started = self._reading.popitem()
            if not timeout.expired():
                timeout.reschedule(started + _HURRIED_SECONDS)
        self._waiting += 1
        try:
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                await self._turns.acquire()
        except TimeoutError:
            raise RequestError("Too many messages are arriving. Try again later.", Failure.OVERLOADED) from None
        finally:
            self._waiting -= 1
