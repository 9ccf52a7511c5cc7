"""Compares two engines: side by side where both load on this machine, else by their recorded figures."""

import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from enginetune.api.accuracy import Metric, Task
from enginetune.api.base import Record
from enginetune.api.engine import CheckResult, Comparison, EngineDescription, StoredEngine
from enginetune.catalog.rules.compatibility import breaking_changes
from enginetune.catalog.rules.regression import SHAPES, by_records, concluded, labelled_task
from enginetune.model.outputs import class_scores
from enginetune.model.prepared import PreparedModel
from enginetune.runtime.loading import HERE, mismatch
from enginetune.runtime.stored import LocalEngine
from enginetune.tuning.measure import task_metrics
from enginetune.tuning.measure.timing import MIN_ROUNDS
from enginetune.tuning.regression.inputs import Calls, Probes
from enginetune.tuning.regression.side_by_side import (
    LABELS_FILE,
    REQUEST_FILE,
    RESULT_FILE,
    SPARE_TIME,
    ComparisonRequest,
    Contender,
    Outcome,
)

_LOADING_SECONDS = 300
_MAX_CAUSE_LENGTH = 120


class LayerChange(Record):
    """One layer, or one kind of operator. A time is absent on the side that lacks it."""

    name: str
    operator: str
    before_ms: float | None = None
    after_ms: float | None = None

    @property
    def change_ms(self) -> float:
        return (self.after_ms or 0) - (self.before_ms or 0)


def why_not_here(engine: EngineDescription) -> str | None:
    """Another version of its runtime does not count: that would hide just the slowdown that an upgrade brings."""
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
    """They are timed on `calls`, and their answers are compared on `probes`."""
    old, new, probes = before.record, after.record, probes or Probes(list(calls.values()))
    why = why_not_here(old) or why_not_here(new)
    if not why:
        breaking = breaking_changes(old, new) or []
        unscored = replace(probes, model=None, labels=())
        outcome = _run_side_by_side(before, after, calls, seconds, unscored if breaking else probes)
        if outcome.shapes:
            found = Comparison(
                against=old.name,
                method="side-by-side",
                goal=new.goal,
                shapes=outcome.shapes,
                problems=[*breaking, *outcome.problems],
                outputs=outcome.outputs,
                task=outcome.task,
            )
            found = concluded(found, tolerance, probes.max_drop)
            is_unproven = old.model.digest != new.model.digest and labelled_task(new) and not found.task
            if found.result is CheckResult.PASSED and is_unproven:
                return found.replace(result=CheckResult.INCONCLUSIVE, why="no labelled samples vouch for new weights")
            return found
        why = f"running both failed: {outcome.error[:_MAX_CAUSE_LENGTH]}" if outcome.error else "no input fits both"
    return by_records(old.name, old, new, why, tolerance)


def layer_changes(before: StoredEngine, after: StoredEngine) -> list[LayerChange]:
    """The largest change first. Where a rewrite or a builder has renamed most layers, it goes by operator."""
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


def _run_side_by_side(before: LocalEngine, after: LocalEngine, calls: Calls, seconds: float, probes: Probes) -> Outcome:
    first, second = (Contender(folder=engine.folder, record=engine.record) for engine in (before, after))
    shapes = sorted(calls, key=lambda shape: SHAPES.index(shape) if shape in SHAPES else len(SHAPES))
    named = {f"probe-{number}": call for number, call in enumerate(probes.calls)}
    slowest_ms = max(
        ms.p99 for c in (first, second) for ms in (c.record.latency_ms, *c.record.shape_latency_ms.values())
    )
    scored = task.samples if probes.model and (task := after.record.accuracy.task) else 0
    most_calls = 20 * MIN_ROUNDS * len(shapes) + 4 * (len(named) + scored)
    timeout = _LOADING_SECONDS + (1 + SPARE_TIME) * seconds + most_calls * slowest_ms / 1000
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, call in {**calls, **named}.items():
            arrays = (call[spec.name] for spec in after.record.signature.inputs)
            np.savez(folder / f"{name}.npz", *arrays, allow_pickle=False)
        np.savez(folder / LABELS_FILE, *probes.labels, allow_pickle=False)
        request = ComparisonRequest(
            before=first,
            after=second,
            shapes=shapes,
            seconds=seconds,
            probes=list(named),
            real=probes.real,
            task=_task_of(before.record, after.record) if probes.labels else None,
            traffic=probes.model.folder if probes.model and probes.model.calls.is_given else None,
            prepared=probes.model.folder if probes.model and _can_be_scored(probes.model) else None,
            functions=task_metrics.functions,
        )
        (folder / REQUEST_FILE).write_text(request.to_json(), encoding="utf-8")
        command = [sys.executable, "-P", "-m", "enginetune.tuning.regression.side_by_side", temporary]
        try:
            environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            status = subprocess.run(command, capture_output=True, env=environment, timeout=timeout).returncode
        except subprocess.TimeoutExpired:
            return Outcome(error=f"no answer after {timeout:.0f} s")
        if status:
            return Outcome(error=f"a crash with {signal.Signals(-status).name if status < 0 else f'status {status}'}")
        return Outcome.model_validate_json((folder / RESULT_FILE).read_bytes())


def _task_of(before: StoredEngine, after: StoredEngine) -> Task | None:
    """What labels are for: the task that either was tuned for, or else the one output with the scores of classes."""
    if scored := labelled_task(after) or labelled_task(before):
        return Task(metric=Metric(scored.metric), output=scored.output)
    scores = class_scores(after.signature.outputs)
    return Task(output=scores[0]) if len(scores) == 1 else None


def _can_be_scored(model: PreparedModel) -> bool:
    """A metric that is a function exists only in the process that tuned with it."""
    task = model.info.task
    return task is not None and (task.function is None or task.function in task_metrics.functions)
