"""Compares two engines: side by side where both load on this machine, else by their recorded figures."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from enginetune.api.accuracy import Metric, Task
from enginetune.api.base import Record
from enginetune.api.catalog import Entry
from enginetune.api.engine import CheckResult, Comparison, EngineDescription, StoredEngine
from enginetune.api.errors import EnginetuneError
from enginetune.backends.context import TuningContext
from enginetune.catalog.files import is_whole, prefix_of
from enginetune.catalog.rules.regression import (
    SHAPES,
    breaking_changes,
    by_records,
    concluded,
    labelled_task,
    not_compared,
    why_unrelated,
    with_wider_sizes,
)
from enginetune.child import ChildFailure, run_in_child
from enginetune.model.outputs import class_scores
from enginetune.model.prepared import Arrays, PreparedModel
from enginetune.runtime.loading import HERE, mismatch
from enginetune.runtime.stored import RETRY_TIMEOUT_SECONDS, LocalEngine, Origin, fetch
from enginetune.store.objects import Store
from enginetune.tuning.measure import task_metrics
from enginetune.tuning.measure.timing import MIN_ROUNDS
from enginetune.tuning.regression.inputs import Calls, Probes, from_prepared, probes_of, synthetic
from enginetune.tuning.regression.side_by_side import SPARE_TIME, ComparisonRequest, ComparisonResult, run_both

_LOADING_SECONDS = 300
_MAX_CAUSE_LENGTH = 120


class LayerChange(Record):
    """The change in the time of one layer, or of one kind of operator. A time is None on the side that lacks it."""

    name: str
    operator: str
    before_ms: float | None = None
    after_ms: float | None = None

    @property
    def change_ms(self) -> float:
        return (self.after_ms or 0) - (self.before_ms or 0)


def why_not_here(engine: EngineDescription) -> str | None:
    """Says why an engine cannot be timed here. Another version of its runtime would hide an upgrade's slowdown."""
    if not mismatch(engine, HERE):
        return None
    if mismatch(engine, HERE, any_version=True):
        return f"{engine.backend} on {engine.device.name} is not available here"
    return f"{engine.backend} {engine.runtime_version} is not installed here"


def compare(
    before: LocalEngine,
    after: LocalEngine,
    calls: Calls,
    seconds: float,
    tolerance: float | None = None,
    probes: Probes | None = None,
) -> Comparison:
    """Compares two engines. They are timed on `calls`, and their answers are compared on `probes`."""
    old, new, probes = before.record, after.record, probes or Probes(list(calls.values()))
    if why := why_not_here(old) or why_not_here(new):
        return by_records(old.name, old, new, why, tolerance)
    breaking = breaking_changes(old, new) or []
    unscored = replace(probes, model=None, labels=())
    try:
        outcome = _run_side_by_side(before, after, calls, seconds, unscored if breaking else probes)
    except ChildFailure as failure:
        return by_records(old.name, old, new, f"running both failed: {str(failure)[:_MAX_CAUSE_LENGTH]}", tolerance)
    if not outcome.shapes:
        return by_records(old.name, old, new, "no input fits both", tolerance)
    found = Comparison(
        against=old.name,
        method="side-by-side",
        goal=new.goal,
        shapes=outcome.shapes,
        problems=[*breaking, *outcome.problems],
        outputs=outcome.outputs,
        task=outcome.task,
    )
    found = concluded(_with_encoders(found, before, after, seconds, probes), tolerance, probes.max_drop)
    is_unproven = (
        old.model.digest != new.model.digest and labelled_task(new) and not (found.task and found.task.vouches)
    )
    if found.result is CheckResult.PASSED and is_unproven:
        return found.replace(result=CheckResult.INCONCLUSIVE, why="no labelled samples vouch for new weights")
    return with_wider_sizes(found, old, new)


def _with_encoders(
    found: Comparison, before: LocalEngine, after: LocalEngine, seconds: float, probes: Probes
) -> Comparison:
    """Adds the times and the problems of the two engines' encoders, if they have any."""
    if not ((old := before.encoder) and (new := after.encoder)):
        return found
    model = probes.model.encoder if probes.model else None
    calls = from_prepared(model) if model else synthetic(new.record)
    own = compare(old, new, calls, seconds / 2, probes=probes_of(model) if model else None)
    return found.replace(
        shapes=[*found.shapes, *(change.replace(shape=f"encoder {change.shape}") for change in own.shapes)],
        problems=[*found.problems, *(f"in the encoder, {problem}" for problem in own.problems)],
    )


def layer_changes(before: StoredEngine, after: StoredEngine) -> list[LayerChange]:
    """Lists the changes, the largest first. Where most layers have been renamed, they are summed by operator."""
    if not (before.layers and after.layers):
        return []
    shared = {layer.name for layer in before.layers} & {layer.name for layer in after.layers}
    by_name = 2 * len(shared) >= min(len(before.layers), len(after.layers))

    def times(record: StoredEngine) -> dict[tuple[str, str], float]:
        sums: dict[tuple[str, str], float] = {}
        for layer in record.layers:
            key = (layer.name if by_name else "(all)", layer.operator)
            sums[key] = sums.get(key, 0) + layer.ms
        return sums

    old, new = times(before), times(after)
    changes = [
        LayerChange(name=key[0], operator=key[1], before_ms=old.get(key), after_ms=new.get(key)) for key in old | new
    ]
    return sorted(changes, key=lambda change: -abs(change.change_ms))


def _run_side_by_side(
    before: LocalEngine, after: LocalEngine, calls: Calls, seconds: float, probes: Probes
) -> ComparisonResult:
    def inputs(call: Arrays) -> Arrays:
        return {spec.name: np.asarray(call[spec.name]) for spec in after.record.signature.inputs}

    shapes = sorted(calls, key=lambda shape: SHAPES.index(shape) if shape in SHAPES else len(SHAPES))
    records = (before.record, after.record)
    slowest_ms = max(ms.p99 for each in records for ms in (each.latency_ms, *each.shape_latency_ms.values()))
    scored = task.samples if probes.model and after.record.accuracy and (task := after.record.accuracy.task) else 0
    most_calls = 20 * MIN_ROUNDS * len(shapes) + 4 * (len(probes.calls) + scored)
    timeout = _LOADING_SECONDS + (1 + SPARE_TIME) * seconds + most_calls * slowest_ms / 1000
    request = ComparisonRequest(
        before=before,
        after=after,
        calls={shape: inputs(calls[shape]) for shape in shapes},
        seconds=seconds,
        probes=list(map(inputs, probes.calls)),
        real=probes.real,
        labels=list(probes.labels),
        task=_task_of(*records) if probes.labels else None,
        traffic=probes.model.folder if probes.model and probes.model.calls.is_given else None,
        prepared=probes.model.folder if probes.model and _can_be_scored(probes.model) else None,
        functions=task_metrics.functions,
    )
    return run_in_child(partial(run_both, request), timeout, {"OPENBLAS_NUM_THREADS": "1"})


def _task_of(before: StoredEngine, after: StoredEngine) -> Task | None:
    """Returns the task that either engine was tuned for, or else one on the only output with scores of classes."""
    if scored := labelled_task(after) or labelled_task(before):
        return Task(metric=Metric(scored.metric), output=scored.output)
    scores = class_scores(after.signature.outputs)
    return Task(output=scores[0]) if len(scores) == 1 else None


def _can_be_scored(model: PreparedModel) -> bool:
    """True if the model's task can be scored here. A metric's function exists only in the process that tuned."""
    task = model.info.task
    return task is not None and (task.function is None or task.function in task_metrics.functions)


@dataclass(frozen=True)
class RegressionCheck:
    """Compares a winner with the current engine, side by side where that loads here."""

    store: Store
    context: TuningContext
    current: Entry | None
    seconds: float

    def compare(self, winner: StoredEngine, folder: Path) -> Comparison | None:
        """No trouble with the old engine can keep the new one from being published."""
        if not (current := self.current) or current.name == winner.name:
            return None
        if why := why_unrelated(current.spec, winner):
            return not_compared(current.name, winner, why)
        self.context.report(f"Comparing with the current engine, {current.name}")
        if not current.spec.uri.startswith(f"{self.store.uri}/"):
            return by_records(current.name, current.spec, winner, "it is in another store")
        remote = None if self.store.folder else Store(current.spec.uri, retry_timeout=RETRY_TIMEOUT_SECONDS)
        origin = Origin(current.spec.uri, remote)
        try:
            if why := why_not_here(current.spec):
                return by_records(current.name, origin.read(current.spec.digest)[0], winner, why)
            before = fetch(origin, current.spec.digest, self.context.folder / "current")
        except EnginetuneError as error:
            found = by_records(current.name, current.spec, winner, f"its files cannot be used ({error.reason})")
            if (
                found.problems
                or is_whole(self.store, prefix_of(current), current.spec.digest)
                or current.spec.model.digest != winner.model.digest
            ):
                return found
            # The same model at any speed is better than an engine that nobody can load.
            return not_compared(current.name, winner, "it has lost its files").replace(result=CheckResult.PASSED)
        model, task = self.context.model, self.context.spec.accuracy.task
        probes = probes_of(model, task.max_drop if task else None)
        found = compare(before, LocalEngine(folder, winner, ""), from_prepared(model), self.seconds, probes=probes)
        return found.replace(against=current.name)
