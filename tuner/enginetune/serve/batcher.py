"""Reads the calls of the fronts, runs them on one engine, and replies."""

import logging
import os
import selectors
import socket
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter

from enginetune.api.spec import DeviceKind
from enginetune.model.prepared import Arrays
from enginetune.runtime.engine import Engine
from enginetune.runtime.joining import Joiner
from enginetune.runtime.loading import candidate_of
from enginetune.runtime.shaper import has_fixed_rows
from enginetune.serve import wire
from enginetune.serve.batch_queue import QueuedCall
from enginetune.serve.board import Board
from enginetune.serve.errors import Failure, RequestError
from enginetune.serve.generations import Generations
from enginetune.serve.lending import Lender
from enginetune.serve.limits import Limits
from enginetune.serve.scheduler import Scheduler
from enginetune.serve.source import ServerSettings

logger = logging.getLogger(__name__)

_MAX_CAUSE_LENGTH = 500
_READ_BYTES = 2**20
_SMALL_BYTES = 2**16
_LONGEST_WAIT = 3600
# The outputs of a batch are copied several times on their way, so they may take only this share of the memory.
_SHARE_OF_A_BATCH = 1 / 8


@dataclass(eq=False)
class _Front:
    socket: socket.socket
    batch_bytes: float
    frames: wire.FrameReader = field(default_factory=wire.FrameReader)
    sending: threading.Lock = field(default_factory=threading.Lock)

    def send(self, messages: Sequence[object]) -> None:
        frame = wire.frame(messages)
        with self.sending, suppress(OSError):  # A front that is gone has no clients left.
            self.socket.sendall(frame)


class Batcher:
    """Has a thread for each lane of the engine, and one more.

    One idle thread at a time reads calls, and runs the next batch itself. So a lone call passes between no threads,
    and under load the next batch is read and joined while the last one runs.

    `probe` is an input on which the engine is known to run. After a failure it tells a bad request from a bad engine.
    """

    def __init__(self, engine: Engine, probe: Arrays | None, settings: ServerSettings, board: Board, row: int) -> None:
        self._engine, self._probe, self._board, self._row = engine, probe, board, row
        self.lender = Lender()
        loop = getattr(engine, "loop", None)
        self._generations = Generations(loop, self._failed_generation) if loop else None
        self._joiner, self._batches = Joiner(engine), settings.batching
        self._inputs, self._outputs = wire.Packer(engine.signature.inputs), wire.Packer(engine.signature.outputs)
        self._scheduler = Scheduler(
            engine.signature,
            self._joiner.capacity,
            engine.concurrency,
            fewer_rows_are_quicker=engine.device is DeviceKind.CPU and not has_fixed_rows(candidate_of(engine.record)),
        )
        self._scheduler.small.delay_seconds = settings.batch_delay_seconds
        self._running: dict[int, float] = {}
        self._reading, self._counting = threading.Lock(), threading.Lock()
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._new_fronts: deque[_Front] = deque()
        self._is_stopping = False
        self._alarm, self._button = socket.socketpair()
        self._button.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._alarm, selectors.EVENT_READ)
        engine.on_original_call = self._count_original_call
        if probe is not None:
            self._time(probe)
        for index in range(engine.concurrency + 1):
            threading.Thread(target=self._work, name=f"lane-{index}", daemon=True).start()

    def connect(self, front: socket.socket, limits: Limits) -> None:
        self._new_fronts.append(_Front(front, limits.memory_bytes * _SHARE_OF_A_BATCH))
        self._wake()

    def end_delay(self) -> None:
        self._scheduler.small.delay_seconds = 0
        self._wake()

    def stop(self) -> None:
        """Ends the process once every front has closed its socket."""
        self._is_stopping = True
        self.end_delay()

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            self._button.send(b"!")

    def _work(self) -> None:
        while True:
            with self._reading:
                # Waking the next thread would cost a lone call more than reading beside it could save.
                while self._is_lone(batch := self._next_batch()):
                    self._answer(batch)
            self._answer(batch)

    def _is_lone(self, batch: list[QueuedCall]) -> bool:
        is_small = len(batch) == 1 and batch[0].input_bytes < _SMALL_BYTES
        return is_small and self._engine.concurrency == 1 and not self._scheduler.has_calls

    def _answer(self, batch: list[QueuedCall]) -> None:
        started = time.monotonic()
        batch.sort(key=attrgetter("row_share"))
        results = self._results(batch)
        self._board.lone_call[self._row] = 0
        del self._running[threading.get_ident()]
        if self._scheduler.has_calls:
            self._wake()
        self._reply(batch, results, started)
        batch.clear()  # Or an idle thread would hold its memory.

    def _next_batch(self) -> list[QueuedCall]:
        """Reads calls until a batch is due, and counts that batch as running."""
        timeout = 0.0
        while True:
            for key, _ in self._selector.select(timeout):
                if key.data:
                    self._read(key.data)
                else:
                    self._alarm.recv(_READ_BYTES)
            is_stopping = self._is_stopping
            while self._new_fronts:
                front = self._new_fronts.popleft()
                self._selector.register(front.socket, selectors.EVENT_READ, front)
            if is_stopping and len(self._selector.get_map()) == 1:
                os._exit(0)
            now = time.monotonic()
            if batch := self._scheduler.take(now, list(self._running.values())):
                self._board.lone_call[self._row] = batch[0].number if len(batch) == 1 and not self._running else 0
                self._running[threading.get_ident()] = sum([call.cost for call in batch])
                return batch
            # A batch that is due already waits for a lane, and the thread that frees one says so.
            left = self._scheduler.small.next_due() - now
            timeout = left if 0 < left < _LONGEST_WAIT else _LONGEST_WAIT

    def _read(self, front: _Front) -> None:
        try:
            size = front.socket.recv_into(self._buffer)
        except ConnectionError:
            size = 0
        if not size:
            self._selector.unregister(front.socket)
            self._scheduler.withdraw(lambda call: call.front is front)
            if self._generations:
                self._generations.withdraw(front)
            with front.sending:
                front.socket.close()
            return
        joiner, names, now, withdrawn = self._joiner, self._inputs.types, time.monotonic(), set()
        for message in front.frames.feed(self._buffer[:size]):
            if isinstance(message, int):
                withdrawn.add(message)
                continue
            if self._generations and isinstance(message, wire.Generate):
                self._generations.start(front, message, front.send)
                continue
            number, packed, rows, outputs, input_bytes, output_bytes, is_suspect = message
            inputs = self._inputs.unpack(packed, names)
            share = output_bytes / front.batch_bytes
            cost = max(joiner.cost(inputs), share * joiner.capacity)
            call = QueuedCall(front, number, inputs, rows, outputs, input_bytes, cost, now, share / (rows or 1))
            self._scheduler.put(call, joiner.key(inputs) if rows and self._batches else None, is_suspect=is_suspect)
        if withdrawn:
            self._scheduler.withdraw(lambda call: call.front is front and call.number in withdrawn)
            if self._generations:
                self._generations.withdraw(front, withdrawn)

    def _results(self, batch: list[QueuedCall]) -> list[Arrays | RequestError]:
        """Runs a batch whose widest rows come last. One that fails is halved, until the calls at fault are alone.

        So is one whose outputs would take too much memory once they are all padded to the widest.
        """
        half = len(batch) // 2
        if not half or batch[-1].row_share * sum([call.rows for call in batch]) <= 1:
            try:
                return [*self._run_together(batch)]
            except Exception as error:
                cause = _cause_of(error)
            self._end_if_broken(cause)
            if not half:
                return [self._refusal(cause)]
        return self._results(batch[:half]) + self._results(batch[half:])

    def _refusal(self, cause: str) -> RequestError:
        if self._probe is not None:
            return RequestError(f"The model cannot run on this request. Check its values and sizes. Cause: {cause}")
        logger.error("The engine %s failed: %s", self._engine.record.name, cause)
        return RequestError(f"The engine failed: {cause}", Failure.INTERNAL)

    def _failed_generation(self, error: Exception) -> RequestError:
        self._end_if_broken(cause := _cause_of(error))
        return self._refusal(cause)

    def _run_together(self, batch: list[QueuedCall]) -> list[Arrays]:
        wanted = {name for outputs in {call.outputs for call in batch} for name in outputs}
        started, outputs = time.monotonic(), [name for name in self._outputs.types if name in wanted]
        answers = self._joiner.run(calls := [call.inputs for call in batch], outputs)
        seconds, rows = time.monotonic() - started, sum([call.rows for call in batch])
        with self._counting:
            self.lender.see(calls, answers, seconds)
            self._scheduler.learn(sum([call.input_bytes for call in batch]), seconds)
            self._board.batch_seconds.observe(self._row, seconds)
            self._board.batch_rows.observe(self._row, rows or self._engine.signature.fixed_batch)
        return answers

    def _time(self, probe: Arrays) -> None:
        started = time.monotonic()
        self._engine.run(probe)
        self._scheduler.learn(sum(array.nbytes for array in probe.values()), time.monotonic() - started)

    def _end_if_broken(self, cause: str) -> None:
        """Only a new process mends an engine that fails even on the probe, as after an error that is fatal to a GPU."""
        try:
            if self._probe is not None:
                self._engine.run(self._probe)
        except Exception:
            logger.error("The engine %s fails on every call now: %s", self._engine.record.name, cause)
            os._exit(1)

    def _reply(self, batch: list[QueuedCall], results: list[Arrays | RequestError], started: float) -> None:
        replies: defaultdict[_Front, list[wire.Reply]] = defaultdict(list)
        for call, result in zip(batch, results, strict=True):
            content = result if isinstance(result, RequestError) else self._outputs.pack(result, call.outputs)
            replies[call.front].append((call.number, started, call.first_row, call.rows, content))
        for front, messages in replies.items():
            front.send(messages)

    def _count_original_call(self) -> None:
        with self._counting:
            self._board.original_calls[self._row] += 1


def _cause_of(error: Exception) -> str:
    return "".join(str(error).strip() or type(error).__name__)[:_MAX_CAUSE_LENGTH]
