"""Opens a server's ports."""

import errno
import os
import socket

from enginetune.api.errors import BadInputError
from enginetune.serve.source import ServerSettings

_BACKLOG = 4096


def check_ports(settings: ServerSettings) -> None:
    """Fail now, and not after an engine has been downloaded and loaded."""
    if settings.http_port and settings.http_port == settings.grpc_port:
        raise BadInputError(f"--http-port and --grpc-port are both {settings.http_port}. Give each a port of its own.")
    _bind(settings.host, settings.http_port, "--http-port").close()
    _bind(settings.host, settings.grpc_port, "--grpc-port").close()


def listen_http(settings: ServerSettings) -> tuple[socket.socket, str]:
    listener = _bind(settings.host, settings.http_port, "--http-port")
    listener.setblocking(False)
    return listener, _address(*listener.getsockname()[:2])


def grpc_address(settings: ServerSettings) -> str:
    """Returns the one address, still free, on which all fronts are to listen.

    gRPC does not say why it cannot bind, would listen on every address of a name, and would share the port with
    another server.
    """
    with _bind(settings.host, settings.grpc_port, "--grpc-port") as trial:
        return _address(*trial.getsockname()[:2])


def _bind(host: str, port: int, flag: str) -> socket.socket:
    try:
        # IPv4 first, where a name has both.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=address[0] == "::")
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        if number in (errno.EADDRINUSE, errno.EACCES):
            problem = f"Cannot listen on {_address(host, port)}: {os.strerror(number)}. Choose another {flag}."
        else:
            problem = f"--host {host!r} is not an address of this machine. Give one, or 0.0.0.0 for all of them."
        raise BadInputError(problem) from None


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
