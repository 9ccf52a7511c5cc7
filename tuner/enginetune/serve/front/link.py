"""A front's calls to the runner of one engine. They outlast a crash of that runner."""

import asyncio
import itertools
import math
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from enginetune.api.signature import Signature
from enginetune.model.decoding.generation import Event, Request
from enginetune.model.prepared import Arrays
from enginetune.serve import control, wire
from enginetune.serve.board import Board
from enginetune.serve.errors import Failure, RequestError
from enginetune.serve.front.memory import Hold

COPIES_OF_INPUTS = 3
"""The front keeps them in case of a crash, the runner has its own, and one copy is on its way."""
COPIES_OF_OUTPUTS = 2
# A call is given up after this many crashes that nobody can be blamed for.
_MOST_CRASHES = 3


@dataclass(eq=False, slots=True)
class _Call:
    message: wire.Call
    hold: Hold
    answer: asyncio.Future[Arrays]
    sent: float
    outputs: Arrays | None = None
    """The arrays that the pieces of a large call are gathered in."""
    rows_done: int = 0
    crashes: int = 0


class _Stream(asyncio.Protocol):
    def __init__(self, deliver: Callable[[wire.Reply | wire.Generated], None]) -> None:
        self._deliver, self._frames = deliver, wire.FrameReader()

    def data_received(self, data: bytes) -> None:
        for reply in self._frames.feed(data):
            self._deliver(reply)


class Link:
    """Sends the calls of each turn of the event loop as one frame. Without a runner, calls wait for the next."""

    def __init__(self, signature: Signature, board: Board, row: int) -> None:
        self.failure: str | None = None
        """Why the engine cannot be loaded again."""
        self.is_restarting = False
        self._inputs, self._outputs = wire.Packer(signature.inputs), wire.Packer(signature.outputs)
        self._axes = {spec.name: spec.batch_axis for spec in signature.outputs}
        self._board, self._row, self._loop = board, row, asyncio.get_running_loop()
        self._numbers = itertools.count(1 + row, board.fronts)  # No other front has the same.
        self._calls: dict[int, _Call] = {}
        self._generations: dict[int, tuple[wire.Generate, Callable[[Event], object]]] = {}
        self._outbox: list[wire.Call | wire.Generate | int] = []
        self._transport: asyncio.Transport | None = None
        self._connecting: asyncio.Task[None] | None = None

    async def run(self, inputs: Arrays, rows: int, outputs: tuple[str, ...], output_bytes: int, hold: Hold) -> Arrays:
        """Returns the outputs for checked inputs, and leaves their memory in `hold`. Cancelling it stops the work."""
        if self.failure:
            raise self._unavailable()
        input_bytes = sum([array.nbytes for array in inputs.values()])
        # Outputs are charged only when they come, since a call takes no memory for them while it waits.
        hold.check(COPIES_OF_INPUTS * input_bytes + COPIES_OF_OUTPUTS * output_bytes, "This request with its answer")
        hold.grow(COPIES_OF_INPUTS * input_bytes)
        number = next(self._numbers)
        message = (number, self._inputs.pack(inputs, inputs), rows, outputs, input_bytes, output_bytes, False)
        self._calls[number] = call = _Call(message, hold, self._loop.create_future(), time.monotonic())
        self._send(message)
        try:
            return await call.answer
        except BaseException:
            self._send(number)
            raise
        finally:
            del self._calls[number]
            hold.shrink(COPIES_OF_INPUTS * input_bytes)
            del call  # Its future holds any error, whose traceback holds this frame.

    def submit(self, request: Request, emit: Callable[[Event], object]) -> Callable[[], None]:
        """Has `emit` called with each event of a generation. Returns a function to call when it is of no more use."""
        if self.failure:
            raise self._unavailable()
        order = wire.Generate(number := next(self._numbers), request)
        self._generations[number] = order, emit
        self._send(order)

        def withdraw() -> None:
            if self._generations.pop(number, None):
                self._send(number)

        return withdraw

    def connect(self, connection: socket.socket) -> None:
        self._connecting = asyncio.create_task(self._connect(connection))

    def crashed(self, crash: control.Crashed) -> None:
        """Fails the call that is to blame, if that is known. The others are sent again, to run one at a time."""
        self.close()
        self.is_restarting = True
        # Their caches are lost, and their clients may have been sent a part of the text.
        self._fail_generations(f"The model's runtime {crash.cause} during this request. Send it again.")
        for number, call in self._calls.items():
            is_lone = number == crash.lone_call
            if call.answer.done():
                continue
            if is_lone and (call.crashes or not crash.was_killed):
                message = f"The model's runtime {crash.cause} on this request. Check its values and sizes."
                call.answer.set_exception(RequestError(message, Failure.INTERNAL))
                continue
            if not (crash.lone_call and call.crashes):
                call.crashes += 1
            if call.crashes >= _MOST_CRASHES:
                message = f"The model's runtime {crash.cause}, again and again. The server's log may have the cause."
                call.answer.set_exception(RequestError(message, Failure.UNAVAILABLE))
            call.message, call.rows_done = (*call.message[:6], True), 0

    def broken(self, cause: str) -> None:
        self.failure = cause
        self._fail_generations(str(self._unavailable()))
        for call in self._calls.values():
            if not call.answer.done():
                call.answer.set_exception(self._unavailable())

    def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
        if self._transport:
            self._transport.abort()
        self._transport = None

    def _fail_generations(self, message: str) -> None:
        failed, self._generations = self._generations, {}
        for _, emit in failed.values():
            emit(RequestError(message, Failure.UNAVAILABLE))

    def _unavailable(self) -> RequestError:
        return RequestError(f"The engine crashed, and cannot be loaded again: {self.failure}", Failure.UNAVAILABLE)

    async def _connect(self, connection: socket.socket) -> None:
        self._transport, _ = await self._loop.create_unix_connection(lambda: _Stream(self._deliver), sock=connection)
        self.failure, self.is_restarting = None, False
        self._outbox = [call.message for call in self._calls.values() if not call.answer.done()]
        self._outbox += [order for order, _ in self._generations.values()]
        self._flush()

    def _send(self, message: wire.Call | wire.Generate | int) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(message)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and self._transport and not self._transport.is_closing():
            self._transport.write(wire.frame(messages))

    def _deliver(self, reply: wire.Reply | wire.Generated) -> None:
        if isinstance(reply, wire.Generated):
            if reply.number in self._generations:
                self._generations[reply.number][1](reply.event)
            return
        number, started, first_row, rows, content = reply
        if (call := self._calls.get(number)) is None or call.answer.done():
            return
        if not first_row:
            self._board.queue_seconds.observe(self._row, max(started - call.sent, 0))
        if isinstance(content, RequestError):
            call.answer.set_exception(content)
            return
        all_rows, names = call.message[2:4]
        outputs = self._outputs.unpack(content, names)
        try:
            if rows == all_rows:
                call.hold.grow(COPIES_OF_OUTPUTS * sum([array.nbytes for array in outputs.values()]), "The answer")
                call.answer.set_result(outputs)
            else:
                self._gather(call, outputs, slice(first_row, first_row + rows), all_rows)
        except RequestError as error:
            call.answer.set_exception(error.with_traceback(None))

    def _gather(self, call: _Call, piece: Arrays, rows: slice, all_rows: int) -> None:
        if call.outputs is None:
            shapes = {
                name: [all_rows if axis == self._axes[name] else size for axis, size in enumerate(array.shape)]
                for name, array in piece.items()
            }
            size = sum(math.prod(shapes[name]) * array.itemsize for name, array in piece.items())
            call.hold.grow(COPIES_OF_OUTPUTS * size, "The answer")
            call.outputs = {name: np.empty(shapes[name], array.dtype) for name, array in piece.items()}
        for name, array in piece.items():
            axis = self._axes[name]
            place = call.outputs[name][... if axis is None else (*[slice(None)] * axis, rows)]
            if place.shape != array.shape:
                raise RequestError(f"The rows of the output {name!r} differ in shape. Send fewer rows in a request.")
            place[...] = array
        call.rows_done += rows.stop - rows.start
        if call.rows_done == all_rows:
            call.answer.set_result(call.outputs)
