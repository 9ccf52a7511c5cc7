"""Runs requests on one engine, in batches."""

import asyncio
import logging
import threading
import time

from enginetune.model.prepared import Arrays
from enginetune.runtime.engine import Engine
from enginetune.runtime.rows import run_joined
from enginetune.serve.batch_queue import BatchQueue, QueuedCall, batch_key, can_batch
from enginetune.serve.errors import Failure, RequestError
from enginetune.serve.metrics import Metrics
from enginetune.serve.source import ServerSettings

logger = logging.getLogger(__name__)

_MAX_CAUSE_LENGTH = 500


class Batcher:
    """Feeds an engine from a queue, with one thread for each of its concurrent calls.

    `probe` is an input on which the engine is known to run. After a failure it tells a bad request from a bad engine.
    """

    def __init__(self, engine: Engine, probe: Arrays | None, settings: ServerSettings, metrics: Metrics) -> None:
        self.is_broken = False
        """Whether the engine last failed even on the probe, as it does after an error that is fatal to a GPU."""
        self._engine = engine
        engine.on_original_call = metrics.original_calls.inc
        self._probe = probe
        self._metrics = metrics
        self._batches = settings.batching and engine.batch_size > 1 and can_batch(engine.signature)
        self._queue = BatchQueue(engine.batch_size, settings.batch_delay_seconds)
        self._threads = [
            threading.Thread(target=self._work, name=f"lane-{index}", daemon=True)
            for index in range(engine.concurrency)
        ]
        for thread in self._threads:
            thread.start()

    async def run(self, inputs: Arrays, rows: int | None) -> Arrays:
        """The outputs for inputs that have been checked."""
        signature = self._engine.signature
        key = batch_key(inputs, signature) if self._batches and rows else None
        loop = asyncio.get_running_loop()
        call = QueuedCall(inputs, rows or signature.fixed_batch, key, loop.create_future())
        self._queue.put(call)
        # Only after the other requests that have been read, or an idle lane would take each of them alone.
        loop.call_soon(self._queue.wake)
        try:
            return await call.answer
        except asyncio.CancelledError:
            self._queue.withdraw(call)
            raise

    def end_delay(self) -> None:
        self._queue.end_delay()

    def close(self) -> None:
        """Wait until every call in the queue has run."""
        self._queue.close()
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while batch := self._queue.take():
            started = time.perf_counter()
            for call in batch:
                self._metrics.queue_seconds.observe(started - call.arrived)
            batch[0].answer.get_loop().call_soon_threadsafe(_deliver, batch, self._results(batch))

    def _results(self, batch: list[QueuedCall]) -> list[Arrays | RequestError]:
        """Runs a batch. One that fails is halved, until the calls at fault are alone."""
        try:
            return [*self._run_together(batch)]
        except Exception as error:
            if len(batch) == 1:
                return [self._explain(error)]
        half = len(batch) // 2
        return self._results(batch[:half]) + self._results(batch[half:])

    def _run_together(self, batch: list[QueuedCall]) -> list[Arrays]:
        started = time.perf_counter()
        answers = run_joined(self._engine.run, self._engine.signature, [call.inputs for call in batch])
        self.is_broken = False
        self._metrics.batch_seconds.observe(time.perf_counter() - started)
        self._metrics.batch_rows.observe(sum(call.rows for call in batch))
        return answers

    def _explain(self, error: Exception) -> RequestError:
        cause = (str(error).strip() or type(error).__name__)[:_MAX_CAUSE_LENGTH]
        if self._probe is not None:
            try:
                self._engine.run(self._probe)
            except Exception:
                self.is_broken = True
            else:
                self.is_broken = False
                return RequestError(f"The model cannot run on this request. Check its values and sizes. Cause: {cause}")
        logger.error("The engine %s failed: %s", self._engine.record.name, cause)
        return RequestError(f"The engine failed: {cause}", Failure.INTERNAL)


def _deliver(batch: list[QueuedCall], results: list[Arrays | RequestError]) -> None:
    for call, result in zip(batch, results, strict=True):
        if call.answer.cancelled():
            continue
        if isinstance(result, RequestError):
            call.answer.set_exception(result)
        else:
            call.answer.set_result(result)
