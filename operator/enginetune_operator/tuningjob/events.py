"""The Events that tell of a change in a job's status."""

from collections.abc import Iterator

from enginetune.api.catalog import PromotionState
from enginetune.api.engine import Hold
from enginetune.api.status import Phase, PrepareStatus, TargetStatus, TuningJobStatus
from enginetune.catalog.rules.admission import hold_note
from enginetune.catalog.rules.regression import regression_note
from enginetune_operator.tuningjob.diagnosis import ROUTINE
from enginetune_operator.tuningjob.observed import JobEvent


def events_between(before: TuningJobStatus, after: TuningJobStatus) -> Iterator[JobEvent]:
    yield from _stage_events("", before.prepare, after.prepare)
    earlier = {target.name: target for target in before.targets}
    for target in after.targets:
        yield from _stage_events(f"Target {target.name}: ", earlier.get(target.name), target)
    if after.phase is not before.phase:
        ready = after.conditions[0]
        # The stage that has a problem has told of it already.
        message = ready.message if ready.reason == after.phase else f"{ready.reason}: see the status."
        yield JobEvent(after.phase, message, warning=after.phase is Phase.FAILED)


def _stage_events(
    prefix: str, before: PrepareStatus | TargetStatus | None, after: PrepareStatus | TargetStatus | None
) -> Iterator[JobEvent]:
    if not after:
        return
    if before and before.run != after.run:
        before = None
    if after.reason and not (before and (before.reason, before.phase) == (after.reason, after.phase)):
        yield JobEvent(after.reason, f"{prefix}{after.message}", warning=after.reason not in ROUTINE)
    if isinstance(after, TargetStatus) and (best := after.best) and not (before and before.phase is after.phase):
        gain = f", {best.speedup.value:.2f}x the baseline" if best.speedup else ""
        reason = "Reused" if after.reused_from else "Published"
        yield JobEvent(reason, f"{prefix}the engine is {best.engine} ({best.backend} {best.precision}{gain}).")
        found, regressed = after.comparison, bool(after.comparison and after.comparison.regressed)
        if regressed or after.held:
            check = f"{regression_note(found)}. " if found else ""
            message = f"{prefix}{check}{hold_note(best.engine, PromotionState(held=after.held))}"
            yield JobEvent("Regressed" if regressed else "HeldBack", message, warning=after.held is not Hold.MANUAL)
