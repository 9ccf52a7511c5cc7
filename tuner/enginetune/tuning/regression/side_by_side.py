"""Runs two engines in turns. This runs in a child process, so that an engine that crashes costs nothing else."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginetune.api.accuracy import Metric, Task
from enginetune.api.base import Record
from enginetune.api.engine import OutputChange, ShapeChange
from enginetune.api.errors import InvalidInputsError
from enginetune.api.figures import TaskAccuracy
from enginetune.api.spec import DeviceKind, Goal, Io
from enginetune.backends.base import LoadRequest
from enginetune.catalog.rules.regression import TRAFFIC
from enginetune.child import ChildFailure
from enginetune.model.prepared import Array, Arrays, PreparedModel, Purpose
from enginetune.runtime.engine import Engine
from enginetune.runtime.loading import candidate_of
from enginetune.runtime.rows import take_rows
from enginetune.runtime.stored import LocalEngine
from enginetune.tuning.measure import task_metrics
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.failures import describe_failure
from enginetune.tuning.measure.timing import Workload, race
from enginetune.tuning.measure.workloads import mixed_workload, workload
from enginetune.tuning.regression.answers import degenerations, output_changes

SPARE_TIME = 4
"""The factor by which a race may overrun while its interval is wide."""


@dataclass(frozen=True)
class ComparisonRequest:
    """The request to the process that times two engines."""

    before: LocalEngine
    after: LocalEngine
    calls: dict[str, Arrays]
    """The calls to time, by the name of their shape."""
    seconds: float
    probes: list[Arrays]
    """The calls whose answers are compared."""
    real: bool
    """True if the probes are a user's samples."""
    labels: list[Array]
    task: Task | None
    """The task to score on the probes and their labels."""
    prepared: Path | None
    """The later engine's prepared model, for its labelled samples."""
    traffic: Path | None
    """The later engine's prepared model, if its job gave a traffic."""
    functions: dict[str, str]
    """The callables that may be its task's metric."""


class ComparisonResult(Record):
    """The answer of that process: the times at each shape, and how the answers differ."""

    shapes: list[ShapeChange] = []
    outputs: list[OutputChange] = []
    problems: list[str] = []
    task: TaskAccuracy | None = None


def run_both(request: ComparisonRequest) -> ComparisonResult:
    """Compares the answers and the times of two engines. Raises ChildFailure if either fails."""
    task_metrics.functions.update(request.functions)
    record = request.after.record
    # For latency, both get the calls that the later one was tuned for. For throughput, each works as it does best.
    concurrency = record.concurrency if record.goal is Goal.LATENCY else None
    try:
        with _open(request.before, concurrency) as before, _open(request.after, None) as after:
            outcome = _answers(before, after, request)
            if request.prepared:
                outcome = outcome.replace(task=_task(before, after, PreparedModel.open(request.prepared)))
            return outcome.replace(shapes=_times(before, after, request))
    except Exception as error:
        raise ChildFailure(describe_failure(error)) from error


def _times(before: Engine, after: Engine, request: ComparisonRequest) -> list[ShapeChange]:
    record, goal, calls = request.after.record, request.after.record.goal, request.calls
    rows = {before: after.batch_size if goal is Goal.LATENCY else before.batch_size, after: after.batch_size}
    resident = record.device.kind is DeviceKind.CUDA and rows[before] == before.batch_size
    io, seconds = record.io if resident else Io.HOST, request.seconds / len(calls)

    def timed(shape: str, make: Callable[[Engine], Workload]) -> ShapeChange | None:
        try:
            workloads = {engine: make(engine) for engine in rows}
        except InvalidInputsError:
            return None  # Outside the ranges that one of them serves.
        timings = race(workloads, goal, seconds, spare=SPARE_TIME * seconds)
        old, new = timings[before], timings[after]
        gain = new.speedup_over(old)
        old_ms, new_ms = (float(f"{timing.cost(goal):.4g}") for timing in (old, new))
        return ShapeChange(
            shape=shape, before_ms=old_ms, after_ms=new_ms, speedup=gain.value, low=gain.low, high=gain.high
        )

    def at(shape: str) -> ShapeChange | None:
        return timed(shape, lambda engine: _workload(engine, calls[shape], rows[engine], io))

    changes = [at(shape) for shape in calls]
    if request.traffic and record.traffic:
        model, mix = (
            PreparedModel.open(request.traffic),
            {each.size: each.share for each in record.traffic if each.share},
        )
        changes.append(timed(TRAFFIC, lambda engine: mixed_workload(engine, model, Purpose.HOLDOUT, mix, io)))
    return list(filter(None, changes))


def _answers(before: Engine, after: Engine, request: ComparisonRequest) -> ComparisonResult:
    answered = []
    for number, call in enumerate(request.probes):
        with suppress(InvalidInputsError):
            answered.append((number, call, before.run(call), after.run(call)))
    if not answered:
        return ComparisonResult()
    (numbers, calls, old, new), specs = zip(*answered, strict=True), after.signature.outputs
    problems = [*degenerations(calls, old, new, specs, real=request.real)]
    outcome = ComparisonResult(outputs=output_changes(old, new, specs), problems=problems)
    if not (task := request.task):
        return outcome
    labels = [request.labels[number] for number in numbers]
    was, now = (task_metrics.Answers([answer[task.output] for answer in side]) for side in (old, new))
    return outcome.replace(task=task_metrics.score(task, was, now, labels, exact=False))


def _task(before: Engine, after: Engine, model: PreparedModel) -> TaskAccuracy | None:
    """Scores both against labels only, since agreement with the later model says nothing about the earlier one."""
    if not (task := model.info.task) or not (task.metric.needs_labels or task.metric is Metric.PYTHON):
        return None
    check = AccuracyCheck(model, Purpose.HOLDOUT)
    (_, old, labels), (_, new, _) = (check.task_answers(task, each.run, after.batch_size) for each in (before, after))
    return task_metrics.score(task, old, new, labels, exact=False) if labels else None


def _open(stored: LocalEngine, concurrency: int | None) -> Engine:
    record = stored.record
    candidate = candidate_of(record).replace(concurrency=concurrency or record.concurrency)
    return Engine(LoadRequest(stored.folder, candidate), record.signature, record.device.kind, rules=record.calls)


def _workload(engine: Engine, call: Arrays, rows: int, io: Io) -> Workload:
    specs = [spec for spec in engine.signature.inputs if spec.name in call]
    return workload(engine, take_rows(call, specs, np.zeros(rows, int)), io)
