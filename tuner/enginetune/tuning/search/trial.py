"""A finished trial, its verdict under a job's limits, the trade-offs among trials, and the hooks that follow them."""

import math
from dataclasses import dataclass
from enum import StrEnum

from enginetune.api.base import Record
from enginetune.api.engine import TradeOff
from enginetune.api.messages import Text, spec_field
from enginetune.api.spec import Goal, Precision, TuningJobSpec
from enginetune.api.status import TargetStatus
from enginetune.api.units import format_bytes
from enginetune.backends.options.candidate import Candidate
from enginetune.tuning.measure.messages import Confirmation, Evaluation
from enginetune.tuning.measure.timing import Timing

ACCURACY = "accuracy"
SAFE = 0.75
"""A trial that used no more than this share of a limit is all but sure to meet it on unseen samples too."""
# Stands for the error of an output that is NaN, since JSON has no infinity.
_FAR_OFF = 1e9


class Outcome(StrEnum):
    """The verdict on a trial: within the limits, outside them, or not run."""

    COMPLETED = "completed"
    REJECTED = "rejected"
    FAILED = "failed"


class Attempt(Record):
    """The stored part of a trial: figures or an error, but no verdict."""

    evaluation: Evaluation | None = None
    error: str | None = None
    log: str | None = None
    """The end of what a failed trial printed."""
    out_of_memory: bool = False
    step: str | None = None
    """The step in which it failed, where that is known."""
    on_traffic: bool = False
    """True if the trial was timed on the job's traffic. The first release timed the usual size alone."""
    reference: Candidate | None = None
    """The candidate that was timed beside it, to tell the machine's speed."""
    seconds: float = 0
    clock: float = 0
    """The seconds of the budget that were used when it ended."""


class Trial(Attempt):
    """A finished trial with its verdict, which is one line of trials.jsonl."""

    number: int
    worker: int
    candidate: Candidate
    outcome: Outcome
    reason: Text | None = None
    """The reason why the trial was rejected or failed."""
    cost: float | None = None
    """The figure that the search minimizes: milliseconds a call for latency, or milliseconds a sample for throughput.

    If the machine was slow at the time, this is what the trial would have cost on a steady one.
    """
    limits: dict[str, float] = {}
    """The figure for each kind of limit, as a multiple of that limit: up to 1 passes."""


@dataclass(frozen=True, order=True)
class Violation:
    """The limit that a candidate is furthest from, or closest to."""

    excess: float
    """The figure as a multiple of the limit: up to 1 passes."""
    text: str


def worst_violation(figures: Evaluation | Confirmation, spec: TuningJobSpec) -> Violation:
    return max(Violation(*figures.accuracy.worst(spec.accuracy)), resource_violation(figures, spec))


def resource_violation(figures: Evaluation | Confirmation, spec: TuningJobSpec) -> Violation:
    """Returns the worst violation among the limits on time and memory."""
    return max([Violation(0, ""), *_resources(figures, spec).values()])


def _resources(figures: Evaluation | Confirmation, spec: TuningJobSpec) -> dict[str, Violation]:
    found, objective = {}, spec.objective
    if latency := objective.max_latency_ms:
        p99 = figures.timing.p99
        text = f"p99 latency is {p99:g} ms; " + spec_field("objective.maxLatency") + f" is {objective.max_latency}"
        found["objective.maxLatency"] = Violation(p99 / latency, text)
    if memory := objective.max_memory_bytes:
        text = (
            f"takes {format_bytes(figures.memory_bytes)}; "
            + spec_field("objective.maxMemory")
            + f" is {objective.max_memory}"
        )
        found["objective.maxMemory"] = Violation(figures.memory_bytes / memory, text)
    if figures.refit and spec.refit and (limit := spec.refit.max_time_ms):
        text = (
            f"a refit takes {figures.refit.time_ms:g} ms; " + spec_field("refit.maxTime") + f" is {spec.refit.max_time}"
        )
        found["refit.maxTime"] = Violation(figures.refit.time_ms / limit, text)
    return found


def judge(number: int, worker: int, candidate: Candidate, attempt: Attempt, spec: TuningJobSpec) -> Trial:
    trial = Trial(number=number, worker=worker, candidate=candidate, outcome=Outcome.FAILED, **dict(attempt))
    if not (figures := attempt.evaluation):
        return trial.replace(reason=attempt.error)
    violations = {ACCURACY: Violation(*figures.accuracy.worst(spec.accuracy)), **_resources(figures, spec)}
    worst = max(violations.values())
    return trial.replace(
        outcome=Outcome.COMPLETED if worst.excess <= 1 else Outcome.REJECTED,
        reason=None if worst.excess <= 1 else worst.text,
        cost=figures.timing.cost(spec.objective.goal),
        limits={name: min(violation.excess, _FAR_OFF) for name, violation in violations.items()},
    )


def comparable(trials: list[Trial], goal: Goal) -> list[Trial]:
    """Ranks all trials by the usual size if some were timed at that alone. The finals still race on the traffic."""
    return trials if are_on_traffic(trials) else at_usual_size(trials, goal)


def are_on_traffic(trials: list[Trial]) -> bool:
    return all(trial.on_traffic for trial in trials if trial.evaluation)


def at_usual_size(trials: list[Trial], goal: Goal) -> list[Trial]:
    """Scales each trial's cost from its mix to its usual size, which keeps a correction for a slow machine."""

    def scaled(trial: Trial, timing: Timing) -> Trial:
        return trial.replace(cost=timing.usual_cost(goal) * (cost_of(trial) / timing.cost(goal)))

    return [scaled(trial, trial.evaluation.timing) if trial.evaluation else trial for trial in trials]


def is_accurate(trial: Trial, spec: TuningJobSpec) -> bool:
    return trial.evaluation is not None and trial.evaluation.accuracy.worst(spec.accuracy)[0] <= 1


def misses_accuracy(trial: Trial) -> bool:
    return trial.limits.get(ACCURACY, 0) > 1


def cost_of(trial: Trial) -> float:
    return trial.cost or math.inf


def ranked(trials: list[Trial]) -> list[Trial]:
    """Lists the trials within every limit, the best first."""
    return sorted((trial for trial in trials if trial.outcome is Outcome.COMPLETED), key=cost_of)


def is_safe(trial: Trial) -> bool:
    return trial.outcome is Outcome.COMPLETED and max(trial.limits.values(), default=0) <= SAFE


def pareto_front(trials: list[Trial], spec: TuningJobSpec) -> list[TradeOff]:
    """Lists the accurate trials that no other beats in both p99 latency and throughput, from the lowest latency up."""
    front: list[TradeOff] = []
    for point in sorted(_accurate(trials, spec), key=lambda point: (point.latency_ms.p99, -point.throughput)):
        if not front or point.throughput > front[-1].throughput:
            front.append(point)
    return front


def precision_by_batch(trials: list[Trial], spec: TuningJobSpec) -> list[TradeOff]:
    cells: dict[tuple[int, int], TradeOff] = {}
    for point in _accurate(sorted(trials, key=cost_of), spec):
        cells.setdefault((list(Precision).index(point.precision), point.batch_size), point)
    return [cells[cell] for cell in sorted(cells)]


def trade_off(trial: Trial, timing: Timing) -> TradeOff:
    assert trial.evaluation
    return TradeOff(
        trial=trial.number,
        backend=trial.candidate.backend,
        precision=trial.evaluation.precision,
        batch_size=trial.candidate.batch_size,
        concurrency=trial.candidate.concurrency,
        latency_ms=timing.latency_ms,
        throughput=timing.throughput,
    )


def _accurate(trials: list[Trial], spec: TuningJobSpec) -> list[TradeOff]:
    return [
        trade_off(trial, trial.evaluation.timing) for trial in trials if trial.evaluation and is_accurate(trial, spec)
    ]


class Observer:
    """A follower of a job, for `enginetune.tune`. Override the methods that you need."""

    def stage(self, text: str) -> None:
        """What this worker is doing now."""

    def trial(self, trial: Trial) -> None:
        """This worker has finished a trial."""

    def progress(self, status: TargetStatus) -> None:
        """The counts and the best so far, over all workers."""
