"""What the runner does with an engine that has stopped working."""

import queue
import socket
import threading

import enginetune
from enginetune.serve import batcher, wire
from enginetune.serve.board import Board
from enginetune.serve.limits import Limits
from enginetune.serve.source import ServerSettings
from tests.engines import write_engine
from tests.serving import tokens


def test_it_ends_its_process_and_leaves_the_number_of_the_call_that_ran(tmp_path, monkeypatch):
    statuses, board, call = queue.Queue(), Board(1), tokens()
    monkeypatch.setattr(batcher.os, "_exit", lambda status: (statuses.put(status), threading.Event().wait()))
    engine = enginetune.load(write_engine(tmp_path / "engine"))
    ours, theirs = socket.socketpair()
    batcher.Batcher(engine, call, ServerSettings(), board, 1).connect(theirs, Limits(2**30, 2**20))
    engine.close()
    with ours:
        ours.sendall(wire.frame([(7, wire.Packer(engine.signature.inputs).pack(call, call), 1, ("y",), 72, 16, False)]))
        assert (statuses.get(timeout=60), board.lone_call[1]) == (1, 7)
