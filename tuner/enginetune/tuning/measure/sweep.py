"""Compares an engine with the original at sizes all over the ranges: every shape, and a sample of the values."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np

from enginetune.model.inputs.calls import resized
from enginetune.model.prepared import Array, Arrays, ExampleKind, Outline, PreparedModel, Purpose, ShapePoint, SweptSize
from enginetune.model.reference.distance import norms
from enginetune.model.reference.sweep import sampled

# The sizes that are always tried, and the seconds after which no more are. The winner alone gets the long sweep.
_EFFORT = {Purpose.SEARCH: (3, 0.1), Purpose.HOLDOUT: (16, 4.0)}


class SweepCheck:
    """The sizes of a model's sweep, with the original's answers."""

    def __init__(self, model: PreparedModel, *, is_exact: bool) -> None:
        """Unless `is_exact`, rounding may change integers and the shapes that values decide, so those are left out."""
        self._model, self._is_exact = model, is_exact
        self._answers = model.examples_of(Purpose.SEARCH, ExampleKind.SWEEP)
        self.sizes = model.calls.sweep.sizes if self._answers else []

    def within(self, run: Callable[[Arrays], Arrays], purpose: Purpose) -> Iterator[tuple[SweptSize, dict[str, float]]]:
        """Yields sizes within the tuned ranges, each with its errors, for as long as the purpose is worth."""
        (fewest, seconds), started = _EFFORT[purpose], time.monotonic()
        for number, size in enumerate(self.sizes):
            if size.is_beyond or (number >= fewest and time.monotonic() - started > seconds):
                return
            yield size, self.errors(run, number)

    def errors(self, run: Callable[[Arrays], Arrays], number: int) -> dict[str, float]:
        """Returns the relative error of each output at one size. It is infinite for another shape, or a new NaN."""
        size, signature = self.sizes[number], self._model.info.signature
        answer = run(resized(self._source, signature.inputs, size.dims, self._model.calls.sweep.pointers))
        return {
            name: self._error(name, answer[name], size.outputs[name], expected)
            for name, expected in self._answers[number].outputs.items()
            if name not in self._model.info.facts.unrepeatable_outputs
        }

    @functools.cached_property
    def _source(self) -> Arrays:
        point = ShapePoint.MAX if ShapePoint.MAX in self._model.info.points else ShapePoint.OPT
        return self._model.examples(Purpose.SEARCH, point)[0].inputs

    @functools.cached_property
    def _usual(self) -> dict[str, float]:
        """The size of each output's values. One that is near zero by chance is measured against this."""
        return {
            name: statistics.median(each.outputs[name].size for each in self.sizes) for name in self.sizes[0].outputs
        }

    def _error(self, name: str, output: Array, outline: Outline, expected: Array) -> float:
        may_differ = self._model.info.signature.data_dependent_shapes and not self._is_exact
        if list(output.shape) != outline.shape:
            return 0 if may_differ else math.inf
        got = sampled(output)
        if not got.size or got.dtype.kind != "f":
            return float(np.mean(got != expected)) if got.size and self._is_exact else 0
        finite = np.isfinite(expected)
        if not np.array_equal(got[~finite], expected[~finite]) or (outline.is_finite and not np.isfinite(output).all()):
            return math.inf
        difference = norms(got[finite], expected[finite])[2] / math.sqrt(finite.sum() or 1)
        return difference / (max(outline.size, self._usual[name]) or 1) if math.isfinite(difference) else math.inf
