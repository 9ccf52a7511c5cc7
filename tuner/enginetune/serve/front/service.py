"""Admits requests, whichever protocol and route they come by."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Self, TypeVar

from enginetune.device.host import usable_cores
from enginetune.serve import control
from enginetune.serve.board import CANCELLED, OK, Board
from enginetune.serve.errors import Failure, RequestError, quoted
from enginetune.serve.front.access import Access
from enginetune.serve.front.memory import Hold, Memory
from enginetune.serve.front.served import ServedEngine

logger = logging.getLogger(__name__)

T = TypeVar("T")
# The model has one version whichever engine serves it, so that a swap breaks no client that names it.
VERSION = "1"
# Each front may use this many cores, since one client with one connection can bring all the work.
_MOST_THREADS = 8


class Service:
    """The state of one front. Only the event loop's thread uses it."""

    def __init__(self, setup: control.Setup, board: Board, engine: ServedEngine) -> None:
        self.setup, self.board, self.row, self.model = setup, board, setup.row, setup.model
        self.engine = engine
        self.engines = {engine.number: engine}
        """The engine that serves, and any earlier one that still has requests."""
        self.following = control.Following(engine.digest)
        self.access = Access(setup.settings)
        self.memory = Memory(setup.limits.memory_bytes, board, setup.row)
        self.threads = min(usable_cores(), _MOST_THREADS)
        self._pool, self._idle_threads = ThreadPoolExecutor(self.threads, "encode"), asyncio.Semaphore(self.threads)
        self._first_in_line = asyncio.Lock()

    @property
    def is_live(self) -> bool:
        return not self.engine.link.failure

    @property
    def is_ready(self) -> bool:
        return self.is_live and not self.engine.link.is_restarting and not self.is_draining

    @property
    def is_draining(self) -> bool:
        return bool(self.board.draining[0])

    def check_model(self, name: str, version: str = "") -> None:
        if name != self.model:
            raise RequestError(f"There is no model {quoted(name)}. This server has {self.model!r}.", Failure.NOT_FOUND)
        if version not in ("", VERSION):
            raise RequestError(f"There is no version {quoted(version)}. Give {VERSION}, or none.", Failure.NOT_FOUND)

    def swap(self, engine: ServedEngine) -> None:
        """Sends all further requests to another engine."""
        replaced, self.engine = self.engine, engine
        self.engines[engine.number] = engine
        self.close_if_done(replaced)

    def close_if_done(self, engine: ServedEngine) -> None:
        if engine is not self.engine and not engine.requests:
            self.engines.pop(engine.number).link.close()

    async def in_thread(self, work: Callable[[], T], scratch_bytes: int, purpose: str) -> T:
        """Does work that releases the GIL. Its memory stays counted until it ends, even if its request ends first."""
        await self._idle_threads.acquire()
        hold = Hold(self.memory)

        def release(_: object = None) -> None:
            hold.release()
            self._idle_threads.release()

        try:
            async with self._first_in_line:
                await hold.grow_patiently(scratch_bytes, purpose)
        except BaseException:
            release()
            raise
        future = asyncio.get_running_loop().run_in_executor(self._pool, work)
        future.add_done_callback(release)
        return await asyncio.shield(future)


class Ticket:
    """One inference request, from its headers to its answer. It counts how the request ends.

    As a block, it lets no error out but RequestError. The caller releases `hold` once the answer has left.
    """

    __slots__ = ("_is_queued", "_protocol", "_started", "engine", "hold", "service")

    def __init__(self, service: Service, protocol: str) -> None:
        self.service, self.engine, self.hold = service, service.engine, Hold(service.memory)
        self._protocol, self._is_queued, self._started = protocol, False, time.perf_counter()

    def admit(self, authorization: str | None) -> None:
        """Comes before the body is read, so that a refusal is quick and takes no memory."""
        self.service.access.check(authorization)
        if self.service.is_draining:
            raise RequestError("The server is shutting down. Send the request again.", Failure.UNAVAILABLE)
        self._check_queue()

    def enqueue(self) -> None:
        """Takes a place in the queue, for the engine that serves now. Only a request that has arrived whole may."""
        self._check_queue()
        self.engine, self._is_queued = self.service.engine, True
        self.engine.requests += 1
        self.service.board.queued[self.service.row] += 1

    def dequeue(self) -> None:
        if self._is_queued:
            self._is_queued = False
            self.engine.requests -= 1
            self.service.board.queued[self.service.row] -= 1
            self.service.close_if_done(self.engine)

    def __enter__(self) -> Self:
        self.service.board.pending[self.service.row] += 1
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        board, row = self.service.board, self.service.row
        self.dequeue()
        board.pending[row] -= 1
        if error is None:
            board.requests[self._protocol, OK][row] += 1
            board.request_seconds.observe(row, time.perf_counter() - self._started)
        elif isinstance(error, RequestError):
            board.requests[self._protocol, error.failure][row] += 1
        elif isinstance(error, asyncio.CancelledError | ConnectionError):
            board.requests[self._protocol, CANCELLED][row] += 1
        else:
            board.requests[self._protocol, Failure.INTERNAL][row] += 1
            logger.error("A request failed.", exc_info=error)
            raise RequestError("The server failed on this request. Its log has the cause.", Failure.INTERNAL) from None

    def _check_queue(self) -> None:
        if sum(self.service.board.queued) >= (most := self.service.engine.max_queue):
            raise RequestError(
                f"The queue is full, with {most} requests. Try again later, add a replica, or raise --max-queue.",
                Failure.OVERLOADED,
            )
