"""The process that holds an engine. It is the only one of a server that loads a runtime."""

import gc
import os
import queue
import socket
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from enginetune.child import Raised, die_first
from enginetune.runtime.engine import Engine
from enginetune.runtime.loading import open_stored
from enginetune.runtime.stored import LocalEngine, fetch
from enginetune.serve import control
from enginetune.serve.batcher import Batcher
from enginetune.serve.board import Board
from enginetune.serve.proof import Proof
from enginetune.serve.warm_up import warm_up

# A thread that comes back from the runtime waits this long for one that reads calls. Python's 5 ms would idle a GPU.
_SWITCH_SECONDS = 0.0005


def main() -> None:
    channel = control.to_supervisor()
    die_first()
    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.excepthook = _crash
    orders: queue.SimpleQueue[tuple[Any, int]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[channel, orders], daemon=True).start()
    try:
        engine, batcher, loaded = _load(*orders.get())
    except Exception as error:
        channel.send(Raised.of(error))
        os._exit(1)
    gc.freeze()  # A collection stops every call, and need not visit the modules.
    channel.send(loaded)
    while True:
        match orders.get():
            case control.Connect(limits=limits), descriptor:
                batcher.connect(socket.socket(fileno=descriptor), limits)
            case control.Lend(), descriptor:
                threading.Thread(target=batcher.lender.lend, args=[Connection(descriptor)], daemon=True).start()
            case control.Prove(serving=serving, pid=pid), descriptor:
                count, engine.on_original_call = engine.on_original_call, lambda: None
                objection = Proof(engine, serving, pid).objection(Connection(descriptor))
                engine.on_original_call = count
                channel.send(objection)
            case control.EndDelay(), _:
                batcher.end_delay()
            case control.Stop(), _:
                batcher.stop()


def _load(order: control.Load, board: int) -> tuple[Engine, Batcher, control.Loaded]:
    engine, probe, problem = _open(fetch(str(order.folder), order.digest)), None, None
    try:
        probe = warm_up(engine)
    except Exception as error:
        problem = "".join(str(error))
    batcher = Batcher(engine, probe, order.settings, Board(order.fronts, board), order.row)
    return engine, batcher, control.Loaded(engine.domain, engine.rules, problem)


def _open(stored: LocalEngine) -> Engine:
    """Leaves a pipeline to the fronts, unless it has a loop around the engine's calls."""
    if not (stored.record.pipeline and stored.record.pipeline.decodes):
        return open_stored(stored, Engine)
    from enginetune.pipelines.engine import open_whole

    return open_whole(stored)


def _listen(channel: control.Channel, orders: queue.SimpleQueue[tuple[Any, int]]) -> None:
    """Ends the process with the supervisor, even in the middle of a load."""
    with suppress(EOFError):
        while True:
            orders.put(channel.receive())
    os._exit(0)


def _crash(failure: threading.ExceptHookArgs) -> None:
    """Without one of its threads the process would leave calls unanswered."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)
