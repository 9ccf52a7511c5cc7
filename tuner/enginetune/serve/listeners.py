"""Opens a server's two ports."""

import errno
import os
import socket

import grpc
from aiohttp import web

from enginetune.api.errors import BadInputError
from enginetune.serve.grpc_api import GrpcApi
from enginetune.serve.http_api import HttpApi
from enginetune.serve.service import Service
from enginetune.serve.settings import ServerSettings

_BACKLOG = 1024
_MAX_GRPC_BYTES = 2**31 - 1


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
