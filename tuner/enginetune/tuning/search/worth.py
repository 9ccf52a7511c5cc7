"""Answers "is it worth it?": the speed and accuracy of each precision and batch size, and the limits that admit it."""

import math
from dataclasses import dataclass

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.figures import Accuracy
from enginetune.api.messages import joined
from enginetune.api.spec import Precision, TuningJobSpec
from enginetune.tuning.measure.accuracy import AccuracyReport, Check
from enginetune.tuning.search.trial import SAFE, Trial, are_on_traffic, at_usual_size, cost_of, is_accurate

# An output that is off by this much is another answer, which no limit should let through.
_WRONG = 0.5


@dataclass(frozen=True)
class Offer:
    """A trial that no other of its precision and batch size beats in both speed and accuracy."""

    trial: Trial
    precision: Precision
    accuracy: Accuracy
    needs: str | None
    """The looser limits that would admit it. This is empty if the job's do, and None if none would."""
    wider: Precision | None
    """The precision of the fastest accurate trial with more bits, at the same batch size."""
    gain: float | None
    """Its speed over that trial's."""


def offers(trials: list[Trial], spec: TuningJobSpec) -> list[Offer]:
    """Lists the fastest trial of each batch size and precision, and after it the fastest accurate one."""
    if are_on_traffic(trials):  # At other sizes an option, such as `dynamic_batch`, can gain more than any bits.
        trials = at_usual_size(trials, spec.objective.goal)
    timed = [(trial, trial.evaluation) for trial in sorted(trials, key=cost_of) if trial.evaluation]
    accurate = [(trial, figures.precision) for trial, figures in timed if is_accurate(trial, spec)]
    cells: dict[tuple[int, int], list[Offer]] = {}
    for trial, figures in timed:
        size, precision = trial.candidate.batch_size, figures.precision
        cell = cells.setdefault((size, list(Precision).index(precision)), [])
        needs = admitting(figures.accuracy, spec.accuracy)
        if cell and _rank(needs) >= _rank(cell[-1].needs):
            continue
        wider = (
            (kind, cost_of(other) / cost_of(trial))
            for other, kind in accurate
            if other.candidate.batch_size == size and kind.weight_bytes > precision.weight_bytes
        )
        accuracy = figures.accuracy.summary("samples", spec.accuracy)
        cell.append(Offer(trial, precision, accuracy, needs, *next(wider, (None, None))))
    return [offer for key in sorted(cells) for offer in cells[key]]


def _rank(needs: str | None) -> int:
    return 2 if needs is None else int(bool(needs))


def admitting(report: AccuracyReport, limits: AccuracyLimits) -> str | None:
    """Names the missed limits, each with a value that leaves room for unseen samples. None if no value would do."""
    missed = sorted((check for check in report.checks(limits) if check.excess > 1), key=lambda check: -check.gap)
    if missed and any(output.problem or output.relative_error >= _WRONG for output in report.outputs):
        return None
    worst: dict[str, Check] = {}
    for check in missed:
        worst.setdefault(check.field, check)
    values = {field: _with_room(check.gap) for field, check in worst.items()}
    # A task that could no longer fail would give way to the limit on the error.
    if report.task and any(f.endswith("maxDrop") and not report.task.can_fail(v) for f, v in values.items()):
        return None
    return joined(" and ", (f + f" at {1 - v if worst[f].is_floor else v:.12g}" for f, v in values.items()))


def _with_room(gap: float) -> float:
    """Returns the lowest limit of two digits of which a gap takes no more than the safe share."""
    unit = 10.0 ** (math.floor(math.log10(gap / SAFE)) - 1)
    return math.ceil(round(gap / SAFE / unit, 6)) * unit
