"""One engine, as a front sees it."""

import functools
import math
from collections.abc import Collection, Sequence

import numpy as np

from enginetune.api.errors import InvalidInputsError
from enginetune.model.inputs.axes import terms_of
from enginetune.model.prepared import Arrays
from enginetune.pipelines.decoding import DecodingPipeline
from enginetune.pipelines.pipeline import Pipeline
from enginetune.runtime.inputs import InputChecker
from enginetune.serve import control, limits
from enginetune.serve.board import Board
from enginetune.serve.call_sizes import CallSizes
from enginetune.serve.errors import Failure, RequestError, quoted
from enginetune.serve.front.link import Link
from enginetune.serve.front.memory import Hold

_MAX_REMEMBERED_SHAPES = 4096


class ServedEngine:
    """Checks calls, and has the runner answer them. Once it is replaced, it stays until its last request has ended."""

    def __init__(
        self, order: control.Serve, pipeline: Pipeline | DecodingPipeline | None, setup: control.Setup, board: Board
    ) -> None:
        self.number, self.record, self.signature = order.engine, order.record, order.record.signature
        self.digest = order.digest
        self.pipeline = pipeline if isinstance(pipeline, Pipeline) else None
        self.decoding = pipeline if isinstance(pipeline, DecodingPipeline) else None
        self.link = Link(self.signature, board, setup.row)
        self.sizes = CallSizes(self.signature, board, setup.row)
        self.max_queue = limits.max_queue(setup.settings, self.record)
        self.requests = 0
        self.inputs = {spec.name: spec for spec in self.signature.inputs}
        self.outputs = {spec.name: spec for spec in self.signature.outputs}
        self._all_outputs = tuple(self.outputs)
        self._max_rows = limits.max_rows(setup.settings, self.record)
        self._checker = InputChecker(self.signature, order.loaded.rules.index_limits, order.loaded.domain)
        self._expected_bytes = functools.lru_cache(_MAX_REMEMBERED_SHAPES)(self._output_bytes)

    async def run(self, given: Arrays, wanted: Sequence[str], hold: Hold) -> Arrays:
        """Returns the wanted outputs, or all of them if none is named."""
        check_outputs(wanted, self.outputs)
        try:
            inputs, rows = self._checker.check(given)
        except InvalidInputsError as error:
            raise RequestError(str(error)) from None
        self.check_rows(rows or 0)
        outputs = tuple(dict.fromkeys(wanted)) if wanted else self._all_outputs
        shapes = tuple([array.shape for array in inputs.values()])
        answer = await self.link.run(inputs, rows or 0, outputs, self._expected_bytes(shapes, outputs), hold)
        self.sizes.count(shapes)
        return answer

    def check_rows(self, rows: int) -> None:
        if rows > self._max_rows:
            raise RequestError(
                f"The request has {rows} rows, and the limit is {self._max_rows}. Split it, or raise --max-rows.",
                Failure.TOO_LARGE,
            )

    def _output_bytes(self, shapes: tuple[tuple[int, ...], ...], outputs: tuple[str, ...]) -> int:
        """Returns the least that the outputs will take. An axis that no input has counts as 1."""
        pairs = zip(self.signature.inputs, shapes, strict=True)
        sizes = {str(axis): size for spec, shape in pairs for axis, size in zip(spec.shape, shape, strict=True)}

        def size_of(axis: int | str) -> int:
            if isinstance(axis, int) or axis.isdecimal():
                return int(axis)
            return sizes[axis] if axis in sizes else sum(map(size_of, terms_of(axis, list(sizes)))) or 1

        specs = [self.outputs[name] for name in outputs]
        return sum(math.prod(map(size_of, spec.shape)) * np.dtype(spec.dtype).itemsize for spec in specs)


def check_outputs(wanted: Sequence[str], known: Collection[str]) -> None:
    for name in wanted:
        if name not in known:
            raise RequestError(f"The output {quoted(name)} is unknown. The model gives {', '.join(known)}.")
