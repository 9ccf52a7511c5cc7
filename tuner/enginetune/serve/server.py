"""A server's life: load, listen on its two ports, follow, and drain."""

import asyncio
import errno
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import closing

import grpc
import uvloop
from aiohttp import web

from enginetune.api.errors import BadInputError
from enginetune.serve.follow import Follower
from enginetune.serve.grpc_api import GrpcApi
from enginetune.serve.http_api import HttpApi
from enginetune.serve.served import ServedEngine
from enginetune.serve.service import Service
from enginetune.serve.source import ServedSource, ServerSettings

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 3
# A thread that comes back from a runtime or from a file waits this long for the busy event loop. Python's own 5 ms
# would idle the engine, and would slow a download by as much for each chunk.
_SWITCH_SECONDS = 0.001
_BACKLOG = 1024
_MAX_GRPC_BYTES = 2**31 - 1


def serve(source: ServedSource, settings: ServerSettings, announce: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT, then answer the requests that were accepted. Call it on the main thread.

    It ends the process itself if a thread is stuck in a runtime or a download, since nothing can interrupt those.
    """
    check_ports(settings)
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # A collection stops every request, and need not visit the modules.
    with closing(ServedEngine(source, source.current(), settings)) as engine:
        uvloop.run(_run(source, engine, settings, announce))


async def _run(
    source: ServedSource, engine: ServedEngine, settings: ServerSettings, announce: Callable[[str], None]
) -> None:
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


def check_ports(settings: ServerSettings) -> None:
    """Fail now, and not after an engine has been downloaded and loaded."""
    if settings.http_port and settings.http_port == settings.grpc_port:
        raise BadInputError(f"--http-port and --grpc-port are both {settings.http_port}. Give each a port of its own.")
    _bind(settings.host, settings.http_port, "--http-port").close()
    _bind(settings.host, settings.grpc_port, "--grpc-port").close()


async def listen_http(service: Service, settings: ServerSettings) -> tuple[web.AppRunner, str]:
    listener = _bind(settings.host, settings.http_port, "--http-port")
    application = HttpApi(service, settings.max_request_bytes).application()
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    return runner, _address(*listener.getsockname()[:2])


async def listen_grpc(service: Service, settings: ServerSettings) -> tuple[grpc.aio.Server, str]:
    # gRPC does not say why it cannot bind, and would listen on every address of a name.
    with _bind(settings.host, settings.grpc_port, "--grpc-port") as trial:
        host = trial.getsockname()[0]
    options = {
        "grpc.max_receive_message_length": min(settings.max_request_bytes, _MAX_GRPC_BYTES),
        "grpc.so_reuseport": 0,  # Or a second server would silently take half of the connections.
    }
    server = grpc.aio.server(handlers=[GrpcApi(service).handler()], options=list(options.items()))
    try:
        port = server.add_insecure_port(_address(host, settings.grpc_port))
    except RuntimeError:
        raise BadInputError(f"Cannot listen on port {settings.grpc_port}. Choose another --grpc-port.") from None
    await server.start()
    return server, _address(host, port)


def _bind(host: str, port: int, flag: str) -> socket.socket:
    try:
        # IPv4 first, where a name has both.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        if number in (errno.EADDRINUSE, errno.EACCES):
            problem = f"Cannot listen on {_address(host, port)}: {os.strerror(number)}. Choose another {flag}."
        else:
            problem = f"--host {host!r} is not an address of this machine. Give one, or 0.0.0.0 for all of them."
        raise BadInputError(problem) from None


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
