"""Puts a front together, and carries out the supervisor's orders."""

import asyncio
import gc
import os
import socket
import sys
from contextlib import suppress
from typing import Self

import grpc
import uvloop
from aiohttp import web

from enginetune.api.errors import EnginetuneError
from enginetune.child import Raised
from enginetune.pipelines.pipeline import open_pipeline
from enginetune.serve import control
from enginetune.serve.board import Board
from enginetune.serve.front.connections import Connections
from enginetune.serve.front.routes.app import application
from enginetune.serve.front.routes.grpc_server import listen_grpc
from enginetune.serve.front.served import ServedEngine
from enginetune.serve.front.service import Service

# A thread that comes back from a tokenizer or from a file waits this long for the busy event loop. Python's own 5 ms
# would slow a download by as much for each chunk.
_SWITCH_SECONDS = 0.001


class Front:
    """Serves HTTP on the connections that it is given, and gRPC on the port that all fronts share."""

    def __init__(self, service: Service, http: web.AppRunner, grpc: grpc.aio.Server) -> None:
        assert http.server
        self._service, self._http, self._grpc = service, http, grpc
        self._connections = Connections(service, http.server)

    @classmethod
    async def start(cls, setup: control.Setup, board: Board, first: control.Serve) -> Self:
        sys.setswitchinterval(_SWITCH_SECONDS)
        # A front has threads of its own. The tokenizer's would spin on the cores that an engine needs.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        service = Service(setup, board, await _open(first, setup, board))
        http = web.AppRunner(application(service), handler_cancellation=True)
        await http.setup()
        gc.freeze()  # A collection stops every request, and need not visit the modules.
        return cls(service, http, await listen_grpc(service))

    async def serve(self, order: control.Serve) -> None:
        self._service.swap(await _open(order, self._service.setup, self._service.board))

    def obey(self, order: object, connection: socket.socket | None) -> None:
        engines = self._service.engines
        match order:
            case control.Accept() if connection:
                self._connections.adopt(connection)
            case control.Connect() if connection and order.engine in engines:
                engines[order.engine].link.connect(connection)
            case control.Following():
                self._service.following = order
            case control.Crashed() if order.engine in engines:
                engines[order.engine].link.crashed(order)
            case control.Broken() if order.engine in engines:
                engines[order.engine].link.broken(order.cause)
            case _ if connection:  # It is for an engine that this front is done with.
                connection.close()

    async def stop(self) -> None:
        await asyncio.gather(self._http.cleanup(), self._grpc.stop(self._service.setup.settings.drain_seconds))


async def _open(order: control.Serve, setup: control.Setup, board: Board) -> ServedEngine:
    return ServedEngine(order, await asyncio.to_thread(open_pipeline, order.folder), setup, board)


def main() -> None:
    """Runs a front other than the first, until it is told to stop or the supervisor is gone."""
    uvloop.run(_run(control.to_supervisor()))


async def _run(channel: control.Channel) -> None:
    with suppress(EOFError):
        (setup, board), (first, _) = channel.receive(), channel.receive()
        try:
            front = await Front.start(setup, Board(setup.fronts, board), first)
        except EnginetuneError as error:
            channel.send(Raised.of(error))
            os._exit(1)
        channel.send(None)
        while True:
            order, descriptor = await channel.next()
            if isinstance(order, control.Stop):
                await front.stop()
                break
            if isinstance(order, control.Serve):
                await front.serve(order)
            else:
                front.obey(order, socket.socket(fileno=descriptor) if descriptor >= 0 else None)
    os._exit(0)
