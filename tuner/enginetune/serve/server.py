"""A server's life: load, listen, follow, and drain."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import closing

import uvloop

from enginetune.serve.follow import Follower
from enginetune.serve.listeners import check_ports, listen_grpc, listen_http
from enginetune.serve.served import ServedEngine
from enginetune.serve.service import Service
from enginetune.serve.settings import ServerSettings
from enginetune.serve.source import Source

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 3
# A thread that comes back from a runtime or from a file waits this long for the busy event loop. Python's own 5 ms
# would idle the engine, and would slow a download by as much for each chunk.
_SWITCH_SECONDS = 0.001


def serve(source: Source, settings: ServerSettings, announce: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT, then answer the requests that were accepted. Call it on the main thread.

    It ends the process itself if a thread is stuck in a runtime or a download, since nothing can interrupt those.
    """
    check_ports(settings)
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # A collection stops every request, and need not visit the modules.
    with closing(ServedEngine(source, source.current(), settings)) as engine:
        uvloop.run(_run(source, engine, settings, announce))


async def _run(source: Source, engine: ServedEngine, settings: ServerSettings, announce: Callable[[str], None]) -> None:
    service, stopping = Service(engine), asyncio.Event()

    def stop() -> None:
        if stopping.is_set():
            _abandon(service, "a second signal came")
        stopping.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    http, http_address = await listen_http(service, settings)
    grpc, grpc_address = await listen_grpc(service, settings)
    follower = Follower(source, service, settings)
    following = asyncio.create_task(follower.run(settings.poll_seconds)) if settings.poll_seconds else None
    announce(f"Serving {engine.record.name} as {engine.model}: HTTP on {http_address}, gRPC on {grpc_address}")

    await stopping.wait()
    logger.info("Draining %d requests.", service.pending)
    if following:
        following.cancel()
    try:
        async with asyncio.timeout(settings.drain_seconds):
            await service.drain()
            # Each still sends the responses that it has begun.
            await asyncio.gather(http.cleanup(), grpc.stop(settings.drain_seconds))
    except TimeoutError:
        _abandon(service, "--drain-timeout has passed")
    try:
        await asyncio.wait_for(follower.close(), _CLOSE_SECONDS)
    except TimeoutError:
        _abandon(service, "a poll, a load or a call has not ended")


def _abandon(service: Service, reason: str) -> None:
    logger.warning("Stopping with %d requests unanswered, since %s.", service.pending, reason)
    os._exit(1 if service.pending else 0)
