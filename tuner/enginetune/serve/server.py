"""A server's life: load, listen on its two ports, follow, and drain."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing

import uvloop

from enginetune.api.units import format_bytes
from enginetune.serve.follow import Follower
from enginetune.serve.front.access import Access
from enginetune.serve.ports import check_ports, listen_http
from enginetune.serve.source import ServedSource, ServerSettings
from enginetune.serve.supervisor import Supervisor

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 3
_PAUSE_SECONDS = 0.02


def serve(source: ServedSource, settings: ServerSettings, announce: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT, then answer the requests that were accepted. Call it on the main thread.

    It ends the process itself if a thread is stuck in a download, since nothing can interrupt that.
    """
    check_ports(settings)
    Access(settings)
    with ExitStack() as files:
        first = files.enter_context(source.fetch(source.current()))
        with closing(Supervisor(settings, first)) as supervisor:
            uvloop.run(_run(source, supervisor, files, settings, announce))


async def _run(
    source: ServedSource,
    supervisor: Supervisor,
    files: ExitStack,
    settings: ServerSettings,
    announce: Callable[[str], None],
) -> None:
    await supervisor.start()
    stopping, pending = asyncio.Event(), supervisor.board.pending

    def abandon(reason: str) -> None:
        logger.warning("Stopping with %d requests unanswered, since %s.", sum(pending), reason)
        supervisor.close()
        os._exit(1 if sum(pending) else 0)

    def stop() -> None:
        if stopping.is_set():
            abandon("a second signal came")
        stopping.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    listener, http_address = listen_http(settings)
    accepting = asyncio.create_task(_accept(listener, supervisor))
    follower = Follower(source, supervisor, settings, files)
    following = asyncio.create_task(follower.run(settings.poll_seconds)) if settings.poll_seconds else None
    setup, http = supervisor.setup, "HTTPS" if settings.tls_files else "HTTP"
    memory, largest = map(format_bytes, (setup.limits.memory_bytes, setup.limits.request_bytes))
    logger.info("Workers: %d. Memory for requests: %s. Largest request: %s.", setup.fronts, memory, largest)
    name = supervisor.serving.stored.record.name
    announce(f"Serving {name} as {setup.model}: {http} on {http_address}, gRPC on {setup.grpc_address}")

    await stopping.wait()
    if following:
        following.cancel()
    if settings.leaving_seconds:
        supervisor.board.leaving[0] = 1
        await asyncio.sleep(settings.leaving_seconds)
    supervisor.drain()
    logger.info("Draining %d requests.", sum(pending))
    try:
        async with asyncio.timeout(settings.drain_seconds):
            while sum(pending):
                await asyncio.sleep(_PAUSE_SECONDS)
            accepting.cancel()
            await supervisor.stop()
    except TimeoutError:
        abandon("--drain-timeout has passed")
    supervisor.close()
    try:
        await asyncio.wait_for(follower.close(), _CLOSE_SECONDS)
    except TimeoutError:
        abandon("a poll or a download has not ended")


async def _accept(listener: socket.socket, supervisor: Supervisor) -> None:
    loop = asyncio.get_running_loop()
    with listener:
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
                supervisor.deal(connection)
                while True:  # Under load, one turn of the event loop for each connection would leave many waiting.
                    supervisor.deal(listener.accept()[0])
            except BlockingIOError:
                pass
            except OSError:  # The descriptors have run out, or the client has left already.
                await asyncio.sleep(_PAUSE_SECONDS)
