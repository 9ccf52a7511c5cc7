"""Starts a server's child processes, and carries the supervisor's orders to them."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginetune import logs
from enginetune.api.domain import Domain
from enginetune.api.engine import StoredEngine
from enginetune.api.serving import Setback
from enginetune.api.signature import CallRules
from enginetune.child import ChildFailure, command_for, failure_of
from enginetune.serve.limits import Limits
from enginetune.serve.source import ServerSettings
from enginetune.serve.wire import LENGTH


@dataclass(frozen=True)
class Load:
    """The first order to a runner. It comes with the board."""

    folder: Path
    digest: str
    settings: ServerSettings
    fronts: int
    row: int


@dataclass(frozen=True)
class Loaded:
    """A runner's answer to `Load`."""

    domain: Domain
    rules: CallRules
    warm_up_error: str | None


@dataclass(frozen=True)
class Connect:
    """Comes with one end of a socket between a front and a runner."""

    engine: int
    """Counts the engines that the server has loaded."""
    limits: Limits


@dataclass(frozen=True)
class Lend:
    """Comes with one end of a socket, on which the runner that serves lends some calls to the next."""


@dataclass(frozen=True)
class Prove:
    """Comes with the other end. The runner answers with the reason why its engine must not serve, or with None."""

    serving: StoredEngine
    pid: int
    """The process of the runner that serves."""


@dataclass(frozen=True)
class Following:
    """Tells a front which engine the source names, and why the server has not switched to it."""

    digest: str
    setback: Setback | None = None


@dataclass(frozen=True)
class EndDelay:
    """Tells a runner to let no batch wait to fill, since no more requests will come."""


@dataclass(frozen=True)
class Stop:
    """Tells a runner to end when its fronts have left, or a front when it has sent its answers."""


@dataclass(frozen=True)
class Setup:
    """The first order to a front. It comes with the board."""

    settings: ServerSettings
    limits: Limits
    model: str
    grpc_address: str
    supervisor: int
    fronts: int
    row: int


@dataclass(frozen=True)
class Serve:
    """Tells a front to send all further requests to an engine."""

    engine: int
    folder: Path
    digest: str
    record: StoredEngine
    loaded: Loaded


@dataclass(frozen=True)
class Crashed:
    """Tells a front that an engine's runner is gone."""

    engine: int
    cause: str
    lone_call: int = 0
    """The call that was running alone, if one was."""
    was_killed: bool = False
    """Whether it was ended from outside, for which that call may not be to blame."""


@dataclass(frozen=True)
class Broken:
    """Tells a front that an engine cannot be loaded again."""

    engine: int
    cause: str


@dataclass(frozen=True)
class Accept:
    """Comes with a client's connection, for a front."""


class Channel:
    """A socket for pickled messages, each of which may bring a file descriptor. It blocks, but only briefly."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def send(self, message: object, descriptor: int | None = None) -> None:
        """The other process gets a copy of the descriptor. If that process is gone, the next `receive` says so."""
        content = pickle.dumps(message)
        with suppress(ConnectionError):
            socket.send_fds(self._socket, [LENGTH.pack(len(content))], [] if descriptor is None else [descriptor])
            self._socket.sendall(content)

    def receive(self) -> tuple[Any, int]:
        """Returns a message and its descriptor, or -1. Raises EOFError once the other process has ended."""
        with suppress(ConnectionError):
            header, descriptors, *_ = socket.recv_fds(self._socket, LENGTH.size, 1)
            if header:
                (size,) = LENGTH.unpack(header)
                content = b""
                while len(content) < size and (more := self._socket.recv(size - len(content))):
                    content += more
                if len(content) == size:
                    return pickle.loads(content), descriptors[0] if descriptors else -1
        raise EOFError

    async def next(self) -> tuple[Any, int]:
        """Does what `receive` does, and lets the event loop run while there is no message."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._socket, readable.set)
        self._socket.setblocking(True)  # uvloop has just changed that.
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._socket)
        return self.receive()


class Process(Channel):
    """A child process that calls `main`, with the channel to it. It writes to the server's own log."""

    def __init__(self, main: Callable[[], object]) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        with theirs:
            self._process = subprocess.Popen(
                [*command_for(main), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the supervisor to act on.
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    async def ended(self) -> ChildFailure | None:
        """Waits until the process has ended. Returns how it failed, unless its exit status was 0."""
        with suppress(EOFError):
            while True:
                await self.next()
        status = await asyncio.to_thread(self._process.wait)
        return failure_of(status) if status else None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


def to_supervisor() -> Channel:
    """Sets a child process up, and returns its channel."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals every process, and the supervisor drains them.
    logs.for_pod()
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    return Channel(socket.socket(fileno=descriptor))
