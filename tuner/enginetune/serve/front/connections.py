"""A front's HTTP connections. It closes those whose clients have gone silent."""

import asyncio
import math
import resource
import socket
import time
from typing import cast

from aiohttp import web

from enginetune.serve.front.memory import Hold
from enginetune.serve.front.service import Service

STALL_SECONDS = 20
"""How long a client may take to begin its first request, or to move PROGRESS_BYTES of a request or an answer."""
PROGRESS_BYTES = 2**16
# While memory is scarce, a client that holds some gets less time.
_HURRIED_SECONDS = 2
_SWEEP_SECONDS = 0.5
_FEWEST_CONNECTIONS, _BYTES_OF_A_CONNECTION, _SPARE_DESCRIPTORS = 1024, 2**17, 128
_MAX_HEADERS = 64


class Connection(web.RequestHandler):
    """One client's connection, which knows since when it has waited for that client."""

    def __init__(self, owner: "Connections") -> None:
        super().__init__(
            owner.server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=owner.idle_seconds,
            access_log=None,  # type: ignore[arg-type]
            max_headers=_MAX_HEADERS,
            read_bufsize=PROGRESS_BYTES,
        )
        self._owner = owner
        self.waiting_since, self.patience = time.monotonic(), owner.stall_seconds
        self.hold: Hold | None = None
        self.upload: asyncio.Timeout | None = None
        """Interrupts the reading of a body, so that its sender can be told why."""

    def work(self) -> None:
        """Says that the client now waits for the server."""
        self.waiting_since, self.upload = math.inf, None

    def transfer(self, hold: Hold) -> None:
        """Says that a request or an answer is on its way, and has just made progress."""
        self.waiting_since, self.patience, self.hold = time.monotonic(), self._owner.stall_seconds, hold

    def rest(self) -> None:
        self.waiting_since, self.patience = time.monotonic(), self._owner.idle_seconds
        self.hold = self.upload = None

    def expire(self) -> None:
        if upload := self.upload:
            self.work()
            upload.reschedule(0)
        else:
            self.abort()

    def abort(self) -> None:
        """Closing would wait for the client to read what is still buffered."""
        self.work()
        self._socket.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = cast(asyncio.Transport, transport)
        self._owner.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._owner.open.discard(self)
        self._owner.count_closed()


class Connections:
    """Takes the connections that the supervisor deals to this front."""

    def __init__(self, service: Service, server: web.Server) -> None:
        self.server, self._service = server, service
        self.idle_seconds = service.setup.settings.idle_seconds
        self.stall_seconds = min(STALL_SECONDS, self.idle_seconds)
        self.open: set[Connection] = set()
        fitting = service.memory.limit // _BYTES_OF_A_CONNECTION // service.setup.fronts
        self._most = min(max(fitting, _FEWEST_CONNECTIONS), max(_most_descriptors() - _SPARE_DESCRIPTORS, 1))
        self._opening: set[asyncio.Task[None]] = set()
        self._sweeping = asyncio.create_task(self._sweep())

    def adopt(self, connection: socket.socket) -> None:
        self._opening.add(task := asyncio.create_task(self._open(connection)))
        task.add_done_callback(self._opening.discard)

    def add(self, connection: Connection) -> None:
        """If there are too many, the one that has been silent longest makes room. So a probe always gets in."""
        if len(self.open) >= self._most:
            oldest = min(self.open, key=lambda each: each.waiting_since)
            if oldest.waiting_since < math.inf:
                oldest.abort()
        self.open.add(connection)

    def count_closed(self) -> None:
        self._service.board.closed_connections[self._service.row] += 1

    async def _open(self, connection: socket.socket) -> None:
        certificate = self._service.access.certificate
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Connection(self),
                connection,
                ssl=certificate.current().context if certificate else None,
                ssl_handshake_timeout=self.stall_seconds if certificate else None,
            )
        except OSError:  # The client has left, or does not speak TLS.
            connection.close()
            self.count_closed()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now, is_scarce = time.monotonic(), self._service.memory.is_scarce
            for connection in list(self.open):
                waited, hold = now - connection.waiting_since, connection.hold
                if waited > connection.patience or (is_scarce and waited > _HURRIED_SECONDS and hold and hold.size):
                    connection.expire()


def _most_descriptors() -> int:
    """Raises the limit on open files, which is often only 1024, as far as is allowed. Returns the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return max(soft, hard)
