"""Keeps a server's processes running, and connected to each other."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from enginetune.api.errors import EnginetuneError, InvalidEngineError
from enginetune.child import Raised
from enginetune.runtime.stored import LocalEngine
from enginetune.serve import control, proof, runner
from enginetune.serve.board import RUNNERS, Board
from enginetune.serve.front import process as front
from enginetune.serve.limits import count_fronts, limits_for
from enginetune.serve.ports import grpc_address
from enginetune.serve.source import ServerSettings

logger = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1, 60
_SOCKET_BYTES = 4 * 2**20


class RefusedEngineError(Exception):
    """An engine has not proved itself on live calls."""


@dataclass(eq=False)
class Runner:
    """An engine, and the process that holds it now."""

    stored: LocalEngine
    order: control.Serve
    process: control.Process | None
    """Absent from a crash until the engine is loaded again."""
    is_replaced: bool = False


class Supervisor:
    """Runs the first front in its own process. Only the event loop's thread uses it."""

    def __init__(self, settings: ServerSettings, first: LocalEngine) -> None:
        self._settings, self._first = settings, first
        self.model = settings.name or first.record.model.name
        self.board = Board(count_fronts(settings, first.record))
        self._following = control.Following(first.digest)
        self._children: set[control.Process] = set()
        self._fronts: dict[int, control.Process] = {}
        """The other fronts by their rows, once they have their orders."""
        self._dealt: dict[int, int] = {0: 0}
        """How many connections each front that is ready has got."""
        self._watchers: dict[Runner | int, asyncio.Task[None]] = {}

    async def start(self) -> None:
        """Returns when the first engine is loaded, and every front takes requests."""
        others = {row: self._spawn(front.main) for row in range(1, self.board.fronts)}
        self.serving = await self._load(self._first, 0)
        self._warn_if_cold(self.serving)
        limits, address = limits_for(self._settings), grpc_address(self._settings)
        self.setup = control.Setup(self._settings, limits, self.model, address, os.getpid(), self.board.fronts, 0)
        self._own = await front.Front.start(self.setup, self.board, self.serving.order)
        self._watchers[self.serving] = asyncio.create_task(self._watch_runner(self.serving))
        self._connect(self.serving, 0)
        await asyncio.gather(*(self._start_front(row, process) for row, process in others.items()))
        self._watchers |= {row: asyncio.create_task(self._watch_front(row)) for row in others}

    def deal(self, connection: socket.socket) -> None:
        """Gives a connection to the front that has the fewest. The kernel would spread them unevenly."""
        closed = self.board.closed_connections
        row = min(self._dealt, key=lambda each: (self._dealt[each] - closed[each], self._dealt[each]))
        self._dealt[row] += 1
        self._tell(row, control.Accept(), connection)

    def report(self, following: control.Following) -> None:
        if following != self._following:
            self._following = following
            self._tell_all(following)

    async def swap(self, stored: LocalEngine, *, prove: bool) -> Runner:
        """Loads an engine, and sends all further requests to it. Returns the runner that it replaces."""
        old, new = self.serving, await self._load(stored, self.serving.order.engine + 1)
        assert new.process
        try:
            # Some models refuse made-up values. That is a fault only if the engine before this one took them.
            if (error := new.order.loaded.warm_up_error) and not old.order.loaded.warm_up_error:
                raise InvalidEngineError(f"{stored.record.name} failed while warming up: {error}")
            if prove and old.process and (objection := await _prove(new.process, old.process, old.stored)):
                raise RefusedEngineError(objection)
            await self._own.serve(new.order)
        except BaseException:
            self._kill(new.process)
            raise
        self._warn_if_cold(new)
        self.serving, old.is_replaced = new, True
        for process in self._fronts.values():
            process.send(new.order)
        for row in (0, *self._fronts):
            self._connect(new, row)
        self._watchers[new] = asyncio.create_task(self._watch_runner(new))
        self.board.swaps[0] += 1
        if old.process:
            old.process.send(control.Stop())
        return old

    async def finished(self, replaced: Runner) -> None:
        """Waits until a runner has answered the requests that it had, and has ended."""
        await asyncio.shield(self._watchers[replaced])
        del self._watchers[replaced]

    def drain(self) -> None:
        """Has the fronts refuse new requests."""
        self.board.draining[0] = 1
        if self.serving.process:
            self.serving.process.send(control.EndDelay())

    async def stop(self) -> None:
        """Ends the fronts, each of which still sends the responses that it has begun."""
        for watcher in self._watchers.values():
            watcher.cancel()
        await asyncio.gather(*self._watchers.values(), return_exceptions=True)
        for process in self._fronts.values():
            process.send(control.Stop())
        await asyncio.gather(self._own.stop(), *(process.ended() for process in self._fronts.values()))

    def close(self) -> None:
        for process in list(self._children):
            self._kill(process)

    def _spawn(self, main: Callable[[], None]) -> control.Process:
        self._children.add(process := control.Process(main))
        return process

    def _kill(self, process: control.Process) -> None:
        process.kill()
        self._children.discard(process)

    def _tell(self, row: int, order: object, connection: socket.socket | None = None) -> None:
        """Gives a front an order, and with it the socket for good."""
        if not row:
            return self._own.obey(order, connection)
        self._fronts[row].send(order, connection.fileno() if connection else None)
        return connection.close() if connection else None

    def _connect(self, engine: Runner, row: int) -> None:
        if not engine.process:
            return
        order, (ours, theirs) = control.Connect(engine.order.engine, self.setup.limits), socket.socketpair()
        for end in (ours, theirs):
            with suppress(OSError):  # So that the answers of a batch fit, and the runner need not wait for the front.
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        with theirs:
            engine.process.send(order, theirs.fileno())
        self._tell(row, order, ours)

    async def _load(self, stored: LocalEngine, engine: int) -> Runner:
        process, loaded = await self._start_runner(stored, engine)
        return Runner(stored, control.Serve(engine, stored.folder, stored.digest, stored.record, loaded), process)

    def _row_of(self, engine: int) -> int:
        return self.board.fronts + engine % RUNNERS

    async def _start_runner(self, stored: LocalEngine, engine: int) -> tuple[control.Process, control.Loaded]:
        process, row = self._spawn(runner.main), self._row_of(engine)
        self.board.lone_call[row] = 0
        try:
            order = control.Load(stored.folder, stored.digest, self._settings, self.board.fronts, row)
            process.send(order, self.board.descriptor)
            return process, await _answer(process, f"The process that loads {stored.record.name}")
        except BaseException:
            self._kill(process)
            raise

    async def _watch_runner(self, engine: Runner) -> None:
        """Restarts an engine's process after each crash. Returns once the engine has been replaced, and is done."""
        number, name = engine.order.engine, engine.stored.record.name
        while process := engine.process:
            failure = await process.ended()
            self._children.discard(process)
            engine.process = None
            if engine.is_replaced and not failure:
                return
            cause, lone_call = str(failure or "ended"), int(self.board.lone_call[self._row_of(number)])
            logger.error("The runtime of %s %s. It is being restarted.", name, cause)
            self.board.restarts[0] += 1
            was_killed = failure is not None and failure.signal is signal.SIGKILL
            self._tell_all(control.Crashed(number, cause, lone_call, was_killed))
            await self._restart(engine)

    async def _restart(self, engine: Runner) -> None:
        number, pause = engine.order.engine, 0
        while not engine.process:
            try:
                engine.process, _ = await self._start_runner(engine.stored, number)
            except (EnginetuneError, OSError) as error:
                logger.error("Cannot load %s again: %s", engine.stored.record.name, error)
                if pause:  # Requests wait for a second attempt, since what killed the runner may have hit the first.
                    self._tell_all(control.Broken(number, "".join(str(error))))
                    if engine.is_replaced:
                        return
                await asyncio.sleep(pause)
                pause = min(2 * pause or _FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        for row in (0, *self._fronts):
            self._connect(engine, row)
        if engine.is_replaced or self.board.draining[0]:
            engine.process.send(control.Stop() if engine.is_replaced else control.EndDelay())

    def _tell_all(self, order: object) -> None:
        for row in (0, *self._fronts):
            self._tell(row, order)

    async def _start_front(self, row: int, process: control.Process) -> None:
        self._fronts[row] = process
        process.send(replace(self.setup, row=row), self.board.descriptor)
        process.send(self.serving.order)
        process.send(self._following)
        self._connect(self.serving, row)
        await _answer(process, "A process of the server")
        self._dealt[row] = 0

    async def _watch_front(self, row: int) -> None:
        while True:
            failure = await self._fronts[row].ended()
            self._children.discard(self._fronts.pop(row))
            self._dealt.pop(row, None)
            self.board.forget(row)
            self.board.restarts[0] += 1
            logger.error("A process of the server %s. It is being restarted.", failure or "ended")
            await asyncio.sleep(_FIRST_RETRY_SECONDS)
            try:
                await self._start_front(row, self._spawn(front.main))
            except EnginetuneError as error:
                logger.error("%s", error)

    def _warn_if_cold(self, engine: Runner) -> None:
        if error := engine.order.loaded.warm_up_error:
            logger.warning(
                "%s is not warmed up, since it fails on made-up inputs: %s", engine.stored.record.name, error
            )


async def _prove(new: control.Process, old: control.Process, serving: LocalEngine) -> str | None:
    """Has a new runner try some of the old one's calls. Returns why it must not serve, or None."""
    lender, borrower = socket.socketpair()
    with lender, borrower:
        old.send(control.Lend(), lender.fileno())
        new.send(control.Prove(serving.record, old.pid), borrower.fileno())
    slowest = max(each.p99 for each in (serving.record.latency_ms, *serving.record.shape_latency_ms.values())) / 1000
    try:
        async with asyncio.timeout(2 * proof.MOST_SECONDS + 10 * slowest):
            objection: str | None = (await new.next())[0]
            return objection
    except TimeoutError:
        return "it did not finish a live call"
    except EOFError:
        old.resume()
        return f"its runtime {await new.ended() or 'ended'} on a live call"
    finally:
        old.resume()


async def _answer(process: control.Process, who: str) -> Any:
    """Returns a new process's answer to its first order, or raises what it raised."""
    try:
        answer, _ = await process.next()
    except EOFError:
        raise EnginetuneError(f"{who} {await process.ended() or 'ended'}.") from None
    if isinstance(answer, Raised):
        raise answer.rebuilt()
    return answer
