"""One engine, from its loading to its closing."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from enginetune.api.errors import InvalidEngineError, InvalidInputsError
from enginetune.model.prepared import Arrays
from enginetune.runtime.inputs import InputChecker
from enginetune.serve.batcher import Batcher
from enginetune.serve.errors import Failure, RequestError, quoted
from enginetune.serve.metrics import Metrics
from enginetune.serve.source import DEFAULT_MAX_QUEUE, DEFAULT_MAX_ROWS, ServedSource, ServerSettings
from enginetune.serve.tensors import DATATYPES, Tensor, to_array
from enginetune.serve.warm_up import warm_up

logger = logging.getLogger(__name__)


class Answer(NamedTuple):
    """The outputs that a request asked for, their datatypes, and the name of the engine that computed them."""

    outputs: Arrays
    datatypes: dict[str, str]
    engine: str


class ServedEngine:
    """An engine that is loaded, warmed up, and takes requests.

    The first one of a server settles the model's name and the metrics, which each later one takes from `replaces`.
    """

    def __init__(
        self, source: ServedSource, digest: str, settings: ServerSettings, replaces: "ServedEngine | None" = None
    ) -> None:
        with ExitStack() as stack:
            engine = stack.enter_context(source.load(digest))
            self.digest, self.record, self.signature = digest, engine.record, engine.signature
            self.model: str = replaces.model if replaces else settings.name or self.record.model.name
            self.metrics: Metrics = replaces.metrics if replaces else Metrics(self.model)
            try:
                probe = warm_up(engine)
            except Exception as error:
                # Some models refuse made-up values. That is a fault only if the engine before this one took them.
                if replaces and replaces.is_warm:
                    raise InvalidEngineError(f"{self.record.name} failed while warming up: {error}") from error
                logger.warning("%s is not warmed up, since it fails on made-up inputs: %s", self.record.name, error)
                probe = None
            self.is_warm: bool = probe is not None
            self._batcher = Batcher(engine, probe, settings, self.metrics)
            stack.callback(self._batcher.close)
            # One batch running and one filling, on each lane.
            self.max_queue = settings.max_queue or max(DEFAULT_MAX_QUEUE, 2 * engine.batch_size * engine.concurrency)
            self._max_rows = settings.max_rows or max(DEFAULT_MAX_ROWS, engine.batch_size)
            self._checker = InputChecker(self.signature, engine.rules.index_limits, engine.domain)
            self._inputs = {spec.name: spec for spec in self.signature.inputs}
            self._datatypes = {spec.name: DATATYPES[spec.dtype] for spec in self.signature.outputs}
            self._stack = stack.pop_all()

    @property
    def is_broken(self) -> bool:
        return self._batcher.is_broken

    async def infer(self, tensors: Sequence[Tensor], wanted: Sequence[str]) -> Answer:
        """Check a request and run it. It is in the queue before this first yields, so `close` cannot miss it."""
        for name in wanted:
            if name not in self._datatypes:
                raise RequestError(
                    f"The output {quoted(name)} is unknown. The model gives {', '.join(self._datatypes)}."
                )
        outputs = await self._batcher.run(*self._checked(tensors))
        return Answer({name: outputs[name] for name in wanted or self._datatypes}, self._datatypes, self.record.name)

    def end_delay(self) -> None:
        """Stop waiting for batches to fill, since no more requests will come."""
        self._batcher.end_delay()

    def close(self) -> None:
        """Run the requests that wait, then free the engine."""
        self._stack.close()

    def _checked(self, tensors: Sequence[Tensor]) -> tuple[Arrays, int | None]:
        given: Arrays = {}
        for tensor in tensors:
            if tensor.name not in self._inputs:
                raise RequestError(
                    f"The input {quoted(tensor.name)} is unknown. The model takes {', '.join(self._inputs)}."
                )
            if tensor.name in given:
                raise RequestError(f"The input {tensor.name!r} is given twice. Send each input once.")
            given[tensor.name] = to_array(tensor, self._inputs[tensor.name])
        try:
            inputs, rows = self._checker.check(given)
        except InvalidInputsError as error:
            raise RequestError(str(error)) from None
        if rows and rows > self._max_rows:
            raise RequestError(
                f"The request has {rows} rows, and the limit is {self._max_rows}. Split it, or raise --max-rows.",
                Failure.TOO_LARGE,
            )
        return inputs, rows
