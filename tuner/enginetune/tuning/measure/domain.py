"""Finds the calls for which a build is right: how far beyond the samples' values and lengths it may be trusted."""

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.domain import Domain, ServedSizes, ValueRange
from enginetune.api.spec import DeviceKind, Precision
from enginetune.model.prepared import Arrays, Example, ExampleKind, PreparedModel, Purpose, Rung, ShapePoint
from enginetune.model.reference.distance import distance, norm
from enginetune.runtime.engine import Engine
from enginetune.tuning.measure.accuracy import ROUNDING, OutputTally
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.failures import kind_of
from enginetune.tuning.measure.sweep import SweepCheck

# The worst of some further examples may be this much worse than the worst of the usual ones by chance.
_CHANCE = 1.5


class DomainFinder:
    """Tries an engine that has no guard yet on ever more extreme examples.

    A miss only narrows the domain, since the original model answers the calls outside it.
    """

    def __init__(
        self, model: PreparedModel, engine: Engine, precision: Precision, check: AccuracyCheck, limits: AccuracyLimits
    ) -> None:
        self._model, self._engine, self._check = model, engine, check
        self._clips = precision in (Precision.INT8, Precision.FP8)
        self._has_16_bits = precision in (Precision.FP16, Precision.BF16)
        self._is_exact = precision is Precision.FP32
        usual = check.usual_errors(engine.run, engine.batch_size)
        own = {name: limits.for_output(name) for name in usual if name not in model.info.facts.unrepeatable_outputs}
        self._limits = {
            name: max(each.max_relative_error or 0, _CHANCE * usual[name], ROUNDING)
            for name, each in own.items()
            if each.check
        }
        examples = check.batches(ShapePoint.OPT, 1)
        outputs = {name: [batch.examples[0].outputs[name] for batch in examples] for name in self._limits}
        self._usual_sizes = {name: float(np.median([_root_mean_square(a) for a in outputs[name]])) for name in outputs}

    def narrowed(self, domain: Domain, *, with_floats: bool = True) -> Domain:
        floats = {spec.name for spec in self._model.info.signature.inputs if np.dtype(spec.dtype).kind == "f"}
        values = {name: each for name, each in self._values(floats).items() if with_floats or name not in floats}
        return domain.replace(values=values, sizes=self._sizes(domain.sizes))

    def _values(self, floats: set[str]) -> dict[str, ValueRange]:
        seen, rungs = self._model.calls.values, self._model.calls.rungs
        # Scales that were calibrated clip for certain, so they are trusted no further than an example has shown.
        clipped = {name for rung in rungs for name in rung.low | rung.high if self._clips and name in floats}
        found = {
            name: own if name in clipped else ValueRange(only_finite=own.only_finite) for name, own in seen.items()
        }
        far, missed = set[str](), set[str]()
        pairs = zip(rungs, self._model.examples_of(Purpose.HOLDOUT, ExampleKind.EXTREMES), strict=True)
        for _, group in itertools.groupby(pairs, lambda pair: pair[0].ladder):
            ladder = list(group)
            first, reached = ladder[0][0], self._highest(ladder)
            is_whole = reached == ladder[-1][0]
            for side, field in (("low", "min"), ("high", "max")):
                for name in getattr(first, side):
                    end = getattr(reached, side)[name] if reached else getattr(seen[name], field)
                    if name not in floats and side == "low":
                        end = min(end, 0)  # No rung has zeros, which a model may divide by.
                    is_open = is_whole and (ladder[-1][0].is_top or name not in clipped)
                    # What is right on the top rung in 16 bits may still overflow or cancel above it.
                    if is_open and self._has_16_bits and name in floats and ladder[-1][0].is_top:
                        far.add(name)
                    elif is_open:
                        end = None
                    else:
                        missed.add(name)
                    found[name] = found[name].replace(**{field: None if end is None else float(end)})
        return {
            name: self._with_spread(each, seen[name]).replace(is_far=name in far - missed or None)
            for name, each in found.items()
            if (each.min, each.max) != (None, None)
        }

    def _with_spread(self, found: ValueRange, seen: ValueRange) -> ValueRange:
        """Widens the spread of a row as far as the range has been widened. A GPU's guard has no test of it."""
        if not (found.spread and self._engine.device is DeviceKind.CPU):
            return found.replace(spread=None, centre=None)
        if found.min is None or found.max is None or seen.min is None or seen.max is None or seen.min == seen.max:
            return found
        gained = min(found.max - seen.max, seen.min - found.min) / ((seen.max - seen.min) / 2)
        return found.replace(spread=found.spread * (1 + gained))

    def _highest(self, ladder: list[tuple[Rung, Example]]) -> Rung | None:
        """Returns the last rung before the first on which the engine is wrong."""
        reached = None
        for rung, pairs in itertools.groupby(ladder, lambda pair: pair[0]):
            if not all(self._holds(self._is_right, example) for _, example in pairs):
                break
            reached = rung
        return reached

    def _is_right(self, example: Example) -> bool:
        with np.errstate(all="ignore"):
            answer = self._engine.run(example.inputs)
        for name, limit in self._limits.items():
            expected, tally = example.outputs[name], OutputTally(name, scales=self._check.scales[name])
            tally.add(answer[name], expected)
            result = tally.result()
            # An output that happens to lie near zero has the same absolute error as the others.
            share = min(1, _root_mean_square(expected) / (self._usual_sizes[name] or 1)) or 1
            if result.problem or result.relative_error * (share if expected.dtype.kind == "f" else 1) > limit:
                return False
        return True

    def _sizes(self, sizes: Mapping[str, ServedSizes]) -> dict[str, ServedSizes]:
        """Keeps the lengths beyond the samples' up to the first at which the engine is wrong."""
        dims, sweep = self._model.info.signature.dims, SweepCheck(self._model, is_exact=self._is_exact)
        wider = {name: dim.max for name, dim in dims.items() if (sizes[name].tuned_max or 0) > dim.max}
        if not wider:
            return dict(sizes)

        def is_right(number: int) -> bool:
            calls = self._engine.original_calls
            errors = sweep.errors(self._engine.run, number)
            is_own = self._engine.original_calls == calls
            return is_own and all(errors.get(name, 0) <= limit for name, limit in self._limits.items())

        usual = self._check.batches(ShapePoint.OPT, self._engine.batch_size)[0].inputs
        before, longest = self._engine.run(usual), dict(wider)
        for name, known in wider.items():
            for number, size in enumerate(sweep.sizes):
                if size.is_beyond and known < size.dims[name] <= (sizes[name].tuned_max or 0):
                    if not self._holds(is_right, number):
                        break
                    longest[name] = size.dims[name]
        # A runtime that had to grow its buffers may have freed those which a CUDA graph points at.
        if not self._holds(lambda call: self._is_like(self._engine.run(call), before), usual):
            longest = wider
        return {name: own.replace(tuned_max=longest.get(name, own.tuned_max)) for name, own in sizes.items()}

    def _is_like(self, answer: Arrays, before: Arrays) -> bool:
        return all(distance(answer[name], before[name]) <= limit for name, limit in self._limits.items())

    def _holds(self, test: Callable[..., bool], case: object) -> bool:
        try:
            return test(case)
        except Exception as error:
            if kind_of(error, self._engine.device).spoils_the_rest:
                raise
            return False


def _root_mean_square(output: np.ndarray) -> float:
    finite = output[np.isfinite(output)]
    return norm(finite) / math.sqrt(finite.size or 1)
