"""The thread that runs an engine's generations, whoever has asked for them."""

import functools
import threading
from collections import deque
from collections.abc import Callable

from enginetune.api.pipeline import DecoderSettings
from enginetune.device.host import memory_limit
from enginetune.model.decoding.batch import Decoder, RunningBatch
from enginetune.model.decoding.generation import Event, Generation, Request
from enginetune.model.decoding.tensors import TOKENS_AXIS
from enginetune.model.prepared import Arrays
from enginetune.runtime.engine import Engine
from enginetune.runtime.forks import after_fork

# A row that joins or leaves has the caches copied twice, and the weights need their room too.
_SHARE_OF_CACHES = 1 / 8


def decoder_of(engine: Engine, settings: DecoderSettings, encode: Callable[[Arrays], Arrays] | None) -> Decoder:
    signature = engine.signature
    tokens = signature.dims[TOKENS_AXIS].max
    return Decoder(signature.inputs, engine.sequence, encode, engine.batch_size, tokens, settings.joins)


class DecodingLoop:
    """Any number of threads may submit requests. The loop's own thread lives only while some are unanswered."""

    _is_running: bool

    def __init__(self, decoder: Decoder, settings: DecoderSettings) -> None:
        self._decoder, self._settings = decoder, settings
        self.rows = decoder.most_rows
        self._reset()
        after_fork(self, DecodingLoop._reset)

    def submit(self, request: Request, emit: Callable[[Event], object]) -> Callable[[], None]:
        """Has `emit` called with each event, on the loop's thread. Returns a function that withdraws the request."""
        row = Generation(request, self._settings, emit)
        with self._lock:
            self._arrived.append(row)
            if not self._is_running:
                threading.Thread(target=self._work, name="enginetune-decoding").start()
                self._is_running = True
        return functools.partial(self._withdraw, row)

    def _reset(self) -> None:
        self._lock, self._is_running = threading.Lock(), False
        self._arrived: deque[Generation] = deque()
        self._withdrawn: set[Generation] = set()

    def _withdraw(self, row: Generation) -> None:
        with self._lock:
            self._withdrawn |= {row} if self._is_running else set()

    def _work(self) -> None:
        batch = RunningBatch(self._decoder, _SHARE_OF_CACHES * memory_limit())
        while True:
            with self._lock:
                while self._arrived:
                    batch.add(self._arrived.popleft())
                if self._withdrawn:
                    batch.drop(self._withdrawn.__contains__)
                    self._withdrawn.clear()
                if not batch:
                    self._is_running = False
                    return
            batch.step()
