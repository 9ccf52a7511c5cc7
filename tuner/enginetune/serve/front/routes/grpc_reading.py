"""Reads gRPC messages, a few at a time. Their sizes show only once they have been read whole."""

import asyncio
from collections import deque
from contextlib import suppress

import grpc

from enginetune.serve.errors import Failure, RequestError

# While others wait for their turn, a message may take this long to arrive.
_HURRIED_SECONDS = 1
_LONGEST_WAIT_SECONDS = 3


class Reader:
    """Until its turn comes, flow control keeps nearly all of a message with its sender."""

    def __init__(self, turns: int, patience_seconds: float) -> None:
        self._free_turns, self._patience_seconds = turns, patience_seconds
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._unhurried: dict[asyncio.Timeout, float] = {}
        """The reads that have had no one waiting for them, with the times at which they began."""

    async def read(self, context: "grpc.aio.ServicerContext[bytes, bytes]") -> bytes:
        if self._free_turns:
            self._free_turns -= 1
        else:
            await self._wait_for_turn()
        timeout = asyncio.timeout(_HURRIED_SECONDS if self._waiting else self._patience_seconds)
        try:
            async with timeout:
                if not self._waiting:
                    self._unhurried[timeout] = asyncio.get_running_loop().time()
                content = await context.read()
        except TimeoutError:
            raise RequestError("The message arrived too slowly. Send it again.", Failure.OVERLOADED) from None
        finally:
            self._unhurried.pop(timeout, None)
            # Those who came with a stalled call may well be stalled too, and must not keep a later one out.
            self._pass_turn(to_newest=timeout.expired())
        if not isinstance(content, bytes):
            raise RequestError("The call has no message. Send one.")
        return content

    async def _wait_for_turn(self) -> None:
        while self._unhurried:
            timeout, started = self._unhurried.popitem()
            if not timeout.expired():
                timeout.reschedule(started + _HURRIED_SECONDS)
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        try:
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                await turn
        except BaseException as error:
            with suppress(ValueError):
                self._waiting.remove(turn)
            if not turn.cancelled():  # It came at the last moment.
                self._pass_turn()
            if isinstance(error, TimeoutError):
                raise RequestError("Too many messages are arriving. Try again later.", Failure.OVERLOADED) from None
            raise

    def _pass_turn(self, *, to_newest: bool = False) -> None:
        while self._waiting:
            if not (turn := self._waiting.pop() if to_newest else self._waiting.popleft()).done():
                turn.set_result(None)
                return
        self._free_turns += 1
