"""The regression check's verdict: whether a new engine is slower than the current one, or would break its callers."""

import math
from collections.abc import Iterator, Sequence

from enginetune.api.domain import ServedSizes, size_range
from enginetune.api.engine import CheckResult, Comparison, EngineDescription, EngineSpec, ShapeChange, StoredEngine
from enginetune.api.figures import TaskAccuracy
from enginetune.api.protocol import MAX_MESSAGE_LENGTH
from enginetune.api.signature import TensorSpec, interface_of
from enginetune.api.spec import DeviceKind, Goal
from enginetune.api.status import Condition, TargetStatus

SHAPES = ("min", "opt", "max")
TRAFFIC = "traffic"
# Two loads of one engine differ by up to 2%. Figures from two days differ by more, and have no interval.
SIDE_BY_SIDE_TOLERANCE = 0.03
RECORDED_TOLERANCE = 0.05
# How far beyond the tolerance an interval may reach in a check that passes. Without it, a busy host would pass nothing.
_DOUBT = 0.07
# A comparison travels in a pod's termination message.
_MOST_PROBLEMS = 3
_LONGEST_PROBLEM = 160
_WORST_FIRST = list(reversed(CheckResult))
_SCORED_ON_LABELS = ("accuracy", "f1", "regression")


def is_slower(change: ShapeChange, tolerance: float | None = None) -> bool:
    """True if the later engine is slower. Side by side, the whole interval has to lie beyond the tolerance."""
    if change.high is None:
        return change.speedup < 1 / (1 + (RECORDED_TOLERANCE if tolerance is None else tolerance))
    return change.high < 1 / (1 + (SIDE_BY_SIDE_TOLERANCE if tolerance is None else tolerance))


def concluded(found: Comparison, tolerance: float | None = None, max_drop: float | None = None) -> Comparison:
    """Returns the comparison with its result. `max_drop` is how much worse the task may score."""
    problems, task = list(found.problems), found.task
    if task and task.low > (max_drop or 0):
        problems.append(f"its {task.metric} is {task.value:.4g}, not {task.original:.4g}, on {task.samples} samples")
    slowest = 1 / (1 + _DOUBT + (SIDE_BY_SIDE_TOLERANCE if tolerance is None else tolerance))
    if problems or any(is_slower(change, tolerance) for change in found.shapes):
        result = CheckResult.REGRESSED
    elif not found.shapes:
        result = CheckResult.NOT_COMPARED
    elif any(change.low is not None and change.low < slowest for change in found.shapes) or (
        task and max_drop is not None and task.drop > max_drop
    ):
        result = CheckResult.INCONCLUSIVE
    else:
        result = CheckResult.PASSED
    short = [problem[:_LONGEST_PROBLEM] for problem in problems[:_MOST_PROBLEMS]]
    return found.replace(result=result, regressed=result is CheckResult.REGRESSED, problems=short)


def with_wider_sizes(found: Comparison, before: EngineDescription, after: EngineDescription) -> Comparison:
    """Passes an engine of the same weights that serves or is tuned for more sizes, unless it was shown to be worse.

    Calls that the earlier one refuses, or leaves to the original, weigh more than a doubt about the speed.
    """
    is_undecided = found.result in (CheckResult.INCONCLUSIVE, CheckResult.NOT_COMPARED) and not found.task
    if not is_undecided or before.model.digest != after.model.digest or why_unrelated(before, after):
        return found
    old, new = before.domain.sizes, after.domain.sizes
    shared = old.keys() & new.keys()
    served = [(_ends(new[axis]), _ends(old[axis])) for axis in shared]
    timed = [tuple((each.shapes[axis].min, each.shapes[axis].max) for each in (after, before)) for axis in shared]
    if any(_is_wider(pairs) for pairs in (served, timed)):
        return found.replace(
            result=CheckResult.PASSED, why=found.why or "it takes more sizes, and is not clearly slower"
        )
    return found


def _is_wider(pairs: Sequence[tuple[tuple[int, float], ...]]) -> bool:
    return all(_holds(now, was) for now, was in pairs) and any(now != was for now, was in pairs)


def why_unrelated(before: EngineDescription, after: EngineDescription) -> str | None:
    """Says why no measurement can show that `after` may replace `before`: what serves one may not load the other."""
    if before.device.kind is not after.device.kind or (
        after.device.kind is DeviceKind.CUDA and before.device.name != after.device.name
    ):
        return f"it was tuned on {before.device.name}, not on {after.device.name}"
    return None


def not_compared(name: str, after: EngineDescription, why: str) -> Comparison:
    return Comparison(against=name, method="none", why=why, goal=after.goal)


def by_records(
    name: str, before: EngineDescription, after: EngineDescription, why: str, tolerance: float | None = None
) -> Comparison:
    """Compares what each engine has on record from its own tuning. `why` says why they cannot run side by side."""
    breaking, same_weights = breaking_changes(before, after), before.model.digest == after.model.digest
    constant = [] if same_weights else after.constant_outputs or []
    problems = [constant_output(output) for output in constant if output not in (before.constant_outputs or ())]
    found = _recorded_speed(name, before, after, why).replace(problems=[*(breaking or ()), *problems])
    found = concluded(found, tolerance)
    is_unproven = not same_weights and (breaking is None or after.constant_outputs is None or labelled_task(after))
    if found.result is CheckResult.PASSED and is_unproven:
        return found.replace(result=CheckResult.INCONCLUSIVE, why=f"{why}, and records cannot vouch for new weights")
    return with_wider_sizes(found, before, after)


def labelled_task(engine: EngineDescription) -> TaskAccuracy | None:
    task = engine.accuracy.task if engine.accuracy else None
    return task if task and task.metric in _SCORED_ON_LABELS else None


def constant_output(name: str) -> str:
    return f"its output {name} is the same for every input"


def sizes_at(engine: EngineDescription, shape: str) -> dict[str, int]:
    return {axis: getattr(sizes, shape) for axis, sizes in engine.shapes.items()}


def verdict(comparison: Comparison) -> str:
    """Returns one line that gives what is worse, or else the worst shape and how it was measured."""
    if comparison.problems:
        return f"unlike {comparison.against}, {'; '.join(comparison.problems)}"
    if not comparison.shapes:
        return f"{comparison.against}: {comparison.why}"
    worst = min(comparison.shapes, key=lambda c: (c.high if comparison.regressed else c.low) or c.speedup)
    shape = (
        (" on the traffic" if worst.shape == TRAFFIC else f" at the {worst.shape} shape")
        if len(comparison.shapes) > 1
        else ""
    )
    how = f"by recorded figures, as {comparison.why}"
    if comparison.method == "side-by-side":
        how = f"timed side by side, but {comparison.why}" if comparison.why else "timed side by side"
    interval = f" (95%: {worst.low:.2f} to {worst.high:.2f})" if worst.low and worst.high else ""
    task = f"; {t.metric} {t.value:.4g} against its {t.original:.4g}" if (t := comparison.task) else ""
    return f"{worst.speedup:.2f}x{interval} the speed of {comparison.against}{shape}, {how}{task}"


def regression_note(comparison: Comparison) -> str:
    """Returns the result and the verdict in one line."""
    if comparison.result is CheckResult.NOT_COMPARED:
        return f"Not compared with {verdict(comparison)}"
    return f"{comparison.result.words.capitalize()}: {verdict(comparison)}"


def regressed_condition(targets: Sequence[TargetStatus], since: str) -> Condition | None:
    """Returns the condition for the worst result among the targets, or None until one has met the check."""
    compared = [(target.name, target.comparison) for target in targets if target.comparison]
    if not compared:
        return None
    result = min((comparison.result for _, comparison in compared), key=_WORST_FIRST.index)
    worst = [(name, comparison) for name, comparison in compared if comparison.result is result]
    message = " ".join(f"Target {name}: {regression_note(comparison)}." for name, comparison in worst)
    reason = result.words.title().replace(" ", "")
    # These two reasons are older than the results, and pipelines test for them.
    if result is CheckResult.PASSED:
        reason = "GatePassed"
    elif result is CheckResult.REGRESSED and not any(comparison.problems for _, comparison in worst):
        reason = "SlowerThanCurrent"
    return Condition(
        type="Regressed",
        status="True" if result is CheckResult.REGRESSED else "False" if result is CheckResult.PASSED else "Unknown",
        reason=reason,
        message=message[:MAX_MESSAGE_LENGTH],
        last_transition_time=since,
    )


def _recorded_speed(name: str, before: EngineDescription, after: EngineDescription, why: str) -> Comparison:
    if before.device != after.device:
        return not_compared(name, after, f"{why}, and its figures are from another device")
    if before.io is not after.io and after.device.kind is DeviceKind.CUDA:
        return not_compared(name, after, f"{why}, and its figures are for io: {before.io}")
    same_calls = (before.batch_size, before.concurrency) == (after.batch_size, after.concurrency)
    goal = after.goal if same_calls else Goal.THROUGHPUT
    if not same_calls and Goal.LATENCY in (before.goal, after.goal):
        return not_compared(name, after, f"{why}, and its figures are for another batch size or concurrency")
    changes = []
    for shape in SHAPES:
        old, new = _recorded_ms(before, shape, goal), _recorded_ms(after, shape, goal)
        if old and new and sizes_at(before, shape) == sizes_at(after, shape):
            changes.append(ShapeChange(shape=shape, before_ms=old, after_ms=new, speedup=round(old / new, 3)))
    if not changes:
        return not_compared(name, after, f"{why}, and its figures are for other shapes")
    return Comparison(against=name, method="recorded", why=why, goal=goal, shapes=changes)


def _recorded_ms(engine: EngineDescription, shape: str, goal: Goal) -> float | None:
    if shape == "opt":
        exact = engine.latency_ms.p50 if goal is Goal.LATENCY else 1000 / (engine.throughput or float("inf"))
    elif latency := engine.shape_latency_ms.get(shape):
        exact = latency.p50 / (1 if goal is Goal.LATENCY else engine.batch_size * engine.concurrency or 1)
    else:
        return None
    return float(f"{exact:.4g}")


def breaking_changes(before: EngineDescription, after: EngineDescription) -> list[str] | None:
    """Returns what callers of `before` would trip over, or None if the two descriptions hold too little to tell."""
    if before.pipeline and after.pipeline != before.pipeline:
        return [f"it lacks the pipeline for {before.pipeline}"]
    if isinstance(before, StoredEngine) and isinstance(after, StoredEngine):
        return list(dict.fromkeys(_by_signatures(before, after)))
    problems = [
        _narrower(axis, _ends(old), _ends(new))
        for axis, old in before.domain.sizes.items()
        if (new := after.domain.sizes.get(axis)) and not _holds(_ends(new), _ends(old))
    ]
    if problems or before.model.digest == after.model.digest:
        return problems
    interfaces = {_interface(before), _interface(after)}
    if None in interfaces or (len(interfaces) == 1 and before.shapes.keys() != after.shapes.keys()):
        return None
    return [] if len(interfaces) == 1 else ["its inputs or outputs are not the same"]


def _interface(engine: EngineDescription) -> str | None:
    if isinstance(engine, StoredEngine):
        return interface_of(engine.signature)
    return engine.interface if isinstance(engine, EngineSpec) else None


def _by_signatures(earlier: StoredEngine, later: StoredEngine) -> Iterator[str]:
    before, after = earlier.signature, later.signature
    for kind, olds, news in (("input", before.inputs, after.inputs), ("output", before.outputs, after.outputs)):
        old, new = ({spec.name: spec for spec in specs} for specs in (olds, news))
        yield from (f"it lacks the {kind} {name}" for name in old if name not in new)
        yield from (f"it has a further {kind}, {name}" for name in new if name not in old)
        for first, second in ((spec, new[name]) for name, spec in old.items() if name in new):
            if _differ(first, second):
                yield f"its {kind} {first.name} is {second.form}, not {first.form}"
            elif kind == "input":
                yield from _narrower_axes(first, earlier, second, later)
    needed = before.values.keys() - after.values.keys()
    yield from (f"its input {spec.name} can no longer be left out" for spec in after.inputs if spec.name in needed)


def _differ(old: TensorSpec, new: TensorSpec) -> bool:
    if (old.dtype, len(old.shape)) != (new.dtype, len(new.shape)):
        return True
    sizes = (pair for axis, pair in enumerate(zip(old.shape, new.shape, strict=True)) if axis != new.batch_axis)
    return any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)


def _narrower_axes(old: TensorSpec, before: StoredEngine, new: TensorSpec, after: StoredEngine) -> Iterator[str]:
    for axis, size in enumerate(old.shape):
        was, now = _served(old, axis, before), _served(new, axis, after)
        if not _holds(now, was):
            yield _narrower(size if isinstance(size, str) else f"axis {axis} of {old.name}", was, now)


def _served(spec: TensorSpec, axis: int, engine: StoredEngine) -> tuple[int, float]:
    size = spec.shape[axis]
    if isinstance(size, int) and axis != spec.batch_axis:
        return size, size
    sizes = None if axis == spec.batch_axis else engine.domain.sizes.get(str(size))
    return _ends(sizes) if sizes else (1, math.inf)


def _ends(sizes: ServedSizes) -> tuple[int, float]:
    return sizes.min, math.inf if sizes.max is None else sizes.max


def _holds(outer: tuple[int, float], inner: tuple[int, float]) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _narrower(axis: str, was: tuple[int, float], now: tuple[int, float]) -> str:
    def text(low: int, high: float) -> str:
        return size_range(low, None if high == math.inf else int(high))

    return f"it serves {axis} at {text(*now)}, not at {text(*was)}"
