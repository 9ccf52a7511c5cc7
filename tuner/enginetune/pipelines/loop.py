"""The thread that runs an engine's generations, whoever has asked for them."""

import functools
import threading
from collections import deque
from collections.abc import Callable

from enginetune.api.pipeline import DecoderSettings
from enginetune.api.spec import DeviceKind
from enginetune.device.host import memory_limit
from enginetune.model.decoding.batch import Decoder, RunningBatch
from enginetune.model.decoding.generation import Event, Generation, Request
from enginetune.model.decoding.tensors import TOKENS_AXIS
from enginetune.model.prepared import Arrays
from enginetune.runtime.engine import Engine
from enginetune.runtime.forks import after_fork
from enginetune.runtime.inspector import Inspector

# A row that joins or leaves has the caches copied twice, and the weights need their room too.
_SHARE_OF_CACHES = 1 / 8


def decoder_of(engine: Engine, settings: DecoderSettings, encode: Callable[[Arrays], Arrays] | None) -> Decoder:
    signature = engine.signature
    tokens, pieces = signature.dims[TOKENS_AXIS].max, Inspector(engine).prompt_pieces
    return Decoder(signature.inputs, engine.sequence, encode, engine.batch_size, tokens, settings.joins, pieces)


def _room_for_caches(device: DeviceKind) -> float:
    if device is DeviceKind.CPU:
        return _SHARE_OF_CACHES * memory_limit()
    from enginetune.device.cuda import memory_size

    return _SHARE_OF_CACHES * memory_size()


class DecodingLoop:
    """Any number of threads may submit requests. The loop's own thread lives only while some are unanswered."""

    _is_running: bool

    def __init__(self, decoder: Decoder, settings: DecoderSettings, device: DeviceKind) -> None:
        self._decoder, self._settings, self._device = decoder, settings, device
        self.rows = decoder.most_rows
        self._reset()
        after_fork(self, DecodingLoop._reset)

    def submit(self, request: Request, emit: Callable[[Event], object]) -> Callable[[], None]:
        """Has `emit` called with each event, on the loop's thread. Returns a function that withdraws the request."""
        row = Generation(request, self._settings, lambda event: self._untold.append((emit, event)))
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
        self._untold: deque[tuple[Callable[[Event], object], Event]] = deque()

    def _tell(self) -> None:
        """Hands out the last step's events. Their readers wake up, so this waits until the next step is on its way."""
        while self._untold:
            emit, event = self._untold.popleft()
            emit(event)

    def _withdraw(self, row: Generation) -> None:
        with self._lock:
            self._withdrawn |= {row} if self._is_running else set()

    def _work(self) -> None:
        batch = RunningBatch(self._decoder, _room_for_caches(self._device), self._tell)
        while True:
            if not batch:
                self._tell()
            with self._lock:
                while self._arrived:
                    batch.add(self._arrived.popleft())
                if self._withdrawn:
                    batch.drop(self._withdrawn.__contains__)
                    self._withdrawn.clear()
                if not (batch or self._untold):
                    self._is_running = False
                    return
            batch.step()
