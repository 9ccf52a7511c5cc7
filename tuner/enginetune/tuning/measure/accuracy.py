"""Measures how far outputs are from the original model's, and holds that against the limits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from enginetune.api.accuracy import AccuracyLimits, OutputLimits
from enginetune.api.base import Record
from enginetune.api.figures import Accuracy, DataKind, OutputAccuracy, TaskAccuracy
from enginetune.api.messages import spec_field
from enginetune.api.pipeline import Activation
from enginetune.model.encoding.answers import activated
from enginetune.model.prepared import Array
from enginetune.model.reference.distance import distance, norms
from enginetune.model.reference.scales import Scales

ROUNDING = 1e-4
"""An error up to this is the rounding of fp32."""
# Multiples of the usual error: one that is more than chance, and one that is a fault which no task excuses.
_CHANCE, _GROSS, _GROSS_ERROR = 2, 10, 0.05


class Check(NamedTuple):
    """One figure, held against its limit."""

    excess: float
    """The figure as a multiple of the limit: up to 1 passes."""
    text: str
    field: str = ""
    """The limit's name. It is empty for a fault that no limit excuses."""
    gap: float = 0
    """The figure's distance from a perfect one."""
    is_floor: bool = False
    """True if the limit is the least that the figure may be, and a perfect one is 1."""


class AccuracyReport(Record):
    """The errors of each output."""

    outputs: list[OutputAccuracy]

    task: TaskAccuracy | None = None
    is_original: bool | None = None
    """True for a quantized model that runs as it came. It is right by definition, however the device rounds."""

    def summary(self, data: DataKind, limits: AccuracyLimits | None = None) -> Accuracy:
        outputs = [output for output in self.outputs if not limits or limits.for_output(output.name).check]
        return Accuracy(
            relative_error=max((o.relative_error for o in outputs if not o.uncompared), default=None),
            cosine=min((o.cosine for o in outputs if o.cosine is not None), default=None),
            top1_agreement=min((o.top1_agreement for o in outputs if o.top1_agreement is not None), default=None),
            data=data,
            task=self.task,
        )

    def worst(self, limits: AccuracyLimits) -> tuple[float, str]:
        """Returns the largest error as a multiple of its limit, so that up to 1 passes, and that error in words."""
        return max([(0.0, ""), *((check.excess, check.text) for check in self.checks(limits))])

    def checks(self, limits: AccuracyLimits) -> list[Check]:
        if self.is_original:
            return []
        found, scored = [], judged_by_task(self.task, limits)
        for output in self.outputs:
            if (own := limits.for_output(output.name, is_scored=output.name in scored)).check:
                found += _against(output, own, limits.outputs.get(output.name))
        if self.task and limits.task and (most := limits.task.max_drop) is not None:
            field, drop = spec_field("accuracy.task.maxDrop"), self.task.drop
            # The small term lets a drop that equals the limit pass rounding, and keeps the ratio finite.
            found.append(Check(drop / (most + 1e-9), f"it has {self.task}; " + field + f" is {most:g}", field, drop))
        return found

    def doubts(self, limits: AccuracyLimits) -> list[str]:
        """Returns a note if the limits were lifted, or if the task cannot fail or has too few samples."""
        if self.is_original:
            return [
                "The model came quantized and runs as it is, so no limit applies, although "
                + self.replace(is_original=None).worst(limits)[1]
                + ". This device rounds some values to another step than the one that prepared the model"
            ]
        task, most = self.task, limits.task.max_drop if limits.task else None
        if task is None or most is None:
            return []
        if not task.can_fail(most):
            return [
                "The limit on the error was kept beside "
                + spec_field("accuracy.task.maxDrop")
                + ", since the original is not far enough above chance on the task"
            ]
        if task.high <= most:
            return []
        return [
            f"{task.samples} unseen samples are too few to vouch for "
            + spec_field("accuracy.task.maxDrop")
            + f" of {most:g}: the drop is {task.drop:.2g} on them, and could be {task.high:.2g}. Give more samples"
        ]


def judged_by_task(task: TaskAccuracy | None, limits: AccuracyLimits) -> tuple[str | None, ...]:
    """Returns the outputs for which the task's limit stands in for the error's. It does so only if it can fail."""
    if task and limits.task and limits.task.max_drop is not None and task.can_fail(limits.task.max_drop):
        return task.output, limits.task.scores
    return ()


def _against(output: OutputAccuracy, limits: OutputLimits, own: OutputLimits | None) -> list[Check]:
    def named(field: str) -> str:
        is_own = own is not None and field in own.to_wire()
        return spec_field("accuracy.outputs", output.name, field) if is_own else spec_field("accuracy", field)

    where = f"output {output.name!r}"
    if output.problem:
        return [Check(math.inf, f"{where} {output.problem}")]
    error, found = output.relative_error, []
    if limit := limits.max_relative_error:
        text = f"{where} has a relative error of {error:.3g}; " + named("maxRelativeError") + f" is {limit:g}"
        found.append(Check(error / limit, text, named("maxRelativeError"), error))
    for label, field, value, floor in (
        ("a cosine", "minCosine", output.cosine, limits.min_cosine),
        ("a top-1 agreement", "minTop1Agreement", output.top1_agreement, limits.min_top1_agreement),
    ):
        if value is not None and floor is not None:
            # The small term lets a floor of exactly 1 pass rounding noise, and keeps the ratio finite.
            ratio = (1 - value) / (1 - floor + 1e-9)
            text = f"{where} has {label} of {value:.6g}; " + named(field) + f" is {floor:g}"
            found.append(Check(ratio, text, named(field), 1 - value, is_floor=True))
    return found


class OutputTally:
    """Collects the comparisons of one output, a sample at a time."""

    def __init__(
        self,
        name: str,
        *,
        repeatable: bool = True,
        scales: Scales | None = None,
        has_top1: bool = True,
        may_grow: bool = False,
        is_scored: bool = False,
        activation: Activation | None = None,
    ) -> None:
        """Starts an empty tally. With `may_grow`, another shape is a large error, but not beyond every limit.

        `is_scored` says that a task may stand in for the limit on the error. `activation` is given for the scores of
        a pipeline, whose callers get probabilities: those may not be off by more than the limit either.
        """
        self._is_scored, self._activation = is_scored, activation
        self._name, self._repeatable, self._has_top1, self._may_grow = name, repeatable, has_top1, may_grow
        self._scales = scales or Scales([])
        self._problem: str | None = None
        self._distances: list[tuple[float, float]] = []  # The norms of the difference and of the reference.
        self._cosines: list[float] = []
        self._small = 0.0  # The worst error among values that are far smaller than the output's others.
        self._agreed = self._predictions = 0

    def add(self, got: Array, expected: Array) -> None:
        if got.dtype != expected.dtype:
            self.fail(f"has type {got.dtype}, not {expected.dtype}")
        elif not self._repeatable:
            if got.ndim != expected.ndim or (got.dtype.kind == "f" and not np.isfinite(got).all()):
                self.fail("has another rank than the original's, or values that are not finite")
        elif got.shape != expected.shape and self._may_grow:
            self._distances.append((1.0, 1.0))
        elif got.shape != expected.shape:
            self.fail(f"has shape {list(got.shape)}, not {list(expected.shape)}")
        elif got.size and got.dtype.kind in "iubOUS":
            self._distances.append((float(np.mean(got != expected)), 1.0))
        elif got.size:
            wide = np.promote_types(got.dtype, np.float32)
            self._add_floats(got.astype(wide, copy=False), expected.astype(wide, copy=False))

    def add_finite(self, got: Array, expected: Array) -> None:
        """Adds a sample whose output only has to be finite."""
        if got.shape == expected.shape and not np.isfinite(got[np.isfinite(expected)]).all():
            self.fail("has NaN or infinity for a padded or fully masked row, where the original has numbers")

    def add_further(self, error: float, usual: float, where: str) -> None:
        """Adds the error of a call that was made up to find a fault. It counts only if it stands out from `usual`.

        Otherwise the worst of hundreds of such calls would fail a precision that is right for all real ones.
        """
        if error == math.inf:
            self.fail(f"has another shape than the original's, or values that are not finite, {where}")
        elif error > max(_GROSS * usual, _GROSS_ERROR) and self._is_scored:
            self.fail(f"has a relative error of {error:.3g} {where}, far above its usual {usual:.2g}")
        elif error > max(_CHANCE * usual, ROUNDING):
            self._small = max(self._small, error)

    def fail(self, problem: str) -> None:
        self._problem = self._problem or problem

    def result(self) -> OutputAccuracy:
        # A sample whose reference is all zeros has no scale of its own, so it borrows that of the others.
        usual = max((size for _, size in self._distances), default=0.0) or 1.0
        # A pipeline's score that happens to be near 0 is measured against the usual size of its scores.
        least = float(np.median([size for _, size in self._distances] or 0)) if self._activation else 0
        return OutputAccuracy(
            name=self._name,
            relative_error=max(
                [self._small, *(error / (max(size, least) or usual) for error, size in self._distances)]
            ),
            cosine=min(self._cosines, default=None),
            top1_agreement=self._agreed / self._predictions if self._predictions else None,
            problem=self._problem,
            uncompared=not self._repeatable or None,
        )

    def _add_floats(self, got: Array, expected: Array) -> None:
        own, size, difference = norms(got, expected)
        if not math.isfinite(own + size):
            finite = np.isfinite(expected)
            if (finite & ~np.isfinite(got)).any():
                return self.fail("has NaN or infinity where the original has numbers")
            if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
                return self.fail("has other values where the original has infinity or NaN")
            own, size, difference = norms(got[finite], expected[finite])
        self._small = max(self._small, self._scales.error(got, expected))
        if self._activation and self._activation != "none":
            gaps = activated(got, self._activation) - activated(expected, self._activation)
            self._small = max(self._small, float(np.abs(gaps).max()))
        if self._has_top1 and got.ndim and got.shape[-1] > 1:
            agree = got.argmax(-1) == expected.argmax(-1)
            self._agreed, self._predictions = self._agreed + int(agree.sum()), self._predictions + agree.size
        self._distances.append((difference, size))
        if size:
            self._cosines.append(min(1.0, (own**2 + size**2 - difference**2) / (2 * own * size)) if own else 0.0)
        return None


def is_stuck(got: Sequence[Array], expected: Sequence[Array]) -> bool:
    """True if calls on different inputs gave the very same answer, although the original's answers differ.

    That is how a CUDA graph fails when it replays its first inputs. The error alone can miss it, in a model whose
    outputs vary by less than the limit.
    """
    others = [other for other in expected if other is not expected[0]]
    if not others or expected[0].dtype.kind != "f" or any(not np.array_equal(answer, got[0]) for answer in got[1:]):
        return False
    return any(distance(other, expected[0]) > 1e-4 for other in others)
