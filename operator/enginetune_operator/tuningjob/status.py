"""Sums the stages up: phase, conditions, columns and seconds of GPU time, and the Events that tell of a change."""

from collections.abc import Iterator, Mapping, Sequence

from enginetune.api.catalog import PromotionState
from enginetune.api.engine import Hold
from enginetune.api.protocol import Problem
from enginetune.api.status import Condition, Phase, PrepareStatus, Summary, TargetStatus, TuningJobStatus
from enginetune.catalog.rules.admission import hold_note
from enginetune.catalog.rules.regression import regressed_condition, regression_note
from enginetune_operator.kube.client import to_moment, to_text
from enginetune_operator.tuningjob.diagnosis import NEEDS_ACTION, ROUTINE
from enginetune_operator.tuningjob.observed import JobEvent, Observed, Pod
from enginetune_operator.tuningjob.steps import FINISHED

MAX_STATUS_BYTES = 31 * 1024

_MESSAGES = {
    Phase.PENDING: "Waiting to start.",
    Phase.PREPARING: "Fetching and checking the model.",
    Phase.TUNING: "Searching for the fastest correct configuration.",
    Phase.SUSPENDED: "The pods are stopped. Set spec.suspend to false to continue.",
}
METERING_SECONDS = 30


def completed(status: TuningJobStatus, observed: Observed) -> TuningJobStatus:
    """Fills in all that follows from the stages of a status."""
    assert status.prepare
    before = observed.status
    phase = _phase(status.prepare, status.targets)
    same_end = before.phase is phase and before.prepare is not None and before.prepare.run == status.prepare.run
    ended = (before.completion_time if same_end else None) or to_text(observed.now)
    return _within_size(
        status.replace(
            phase=phase,
            observed_generation=observed.metadata["generation"],
            conditions=[
                *_conditions(phase, _headline(phase, status.prepare, status.targets), observed),
                *_regressed(status.targets, observed),
            ],
            summary=_summary(status.targets),
            completion_time=ended if phase in FINISHED else None,
            gpu_seconds=before.gpu_seconds,
            metered_until=before.metered_until,
        )
    )


def _phase(prepare: PrepareStatus, targets: Sequence[TargetStatus]) -> Phase:
    phases = {target.phase for target in targets}
    if prepare.phase is Phase.FAILED or phases == {Phase.FAILED}:
        return Phase.FAILED
    if prepare.phase is not Phase.SUCCEEDED:
        return prepare.phase
    if phases <= set(FINISHED):
        return Phase.FAILED if Phase.FAILED in phases else Phase.SUCCEEDED
    return Phase.SUSPENDED if Phase.SUSPENDED in phases else Phase.TUNING


def _headline(phase: Phase, prepare: PrepareStatus, targets: Sequence[TargetStatus]) -> Problem:
    """Returns the one thing most worth saying about the job."""
    if phase is Phase.SUCCEEDED:
        names = [f"{t.best.engine} (held back)" if _is_held_back(t) else t.best.engine for t in targets if t.best]
        return Problem.of(phase, f"Published {', '.join(names)}.")
    troubles = [Problem.of(prepare.reason, prepare.message or "")] if prepare.reason else []
    # While other targets run, the reason of one that has failed is in its own entry and in an Event.
    troubles += [
        Problem.of(target.reason, f"Target {target.name}: {target.message}")
        for target in targets
        if target.reason and (target.phase is Phase.FAILED) == (phase is Phase.FAILED)
    ]
    if troubles:
        return min(troubles, key=lambda problem: problem.reason not in NEEDS_ACTION)
    failed = "".join(f" Target {target.name} has failed." for target in targets if target.phase is Phase.FAILED)
    return Problem.of(phase, _MESSAGES[phase] + failed)


def _is_held_back(target: TargetStatus) -> bool:
    return bool(target.held or (target.comparison and target.comparison.regressed))


def _conditions(phase: Phase, headline: Problem, observed: Observed) -> list[Condition]:
    stalled = phase is Phase.FAILED or headline.reason in NEEDS_ACTION
    holds = {
        "Ready": phase is Phase.SUCCEEDED,
        "Reconciling": not stalled and phase not in (Phase.SUCCEEDED, Phase.SUSPENDED),
        "Stalled": stalled,
    }
    return conditions_of(holds, headline, observed.status.conditions, observed.metadata["generation"], observed.now)


def _regressed(targets: Sequence[TargetStatus], observed: Observed) -> list[Condition]:
    """Returns the Regressed condition. It is apart from Ready, as the job has succeeded and the old engine serves."""
    if not (found := regressed_condition(targets, to_text(observed.now))):
        return []
    same = (old for old in observed.status.conditions if (old.type, old.status) == (found.type, found.status))
    since = next(same, found).last_transition_time
    return [found.replace(last_transition_time=since, observed_generation=observed.metadata["generation"])]


def _summary(targets: Sequence[TargetStatus]) -> Summary:
    summary = Summary(trials=sum(target.trials.total for target in targets))
    best = next((target.best for target in targets if target.best), None)
    shown = best or next((target.best_so_far for target in targets if target.best_so_far), None)
    if not shown:
        return summary
    p50 = shown.latency_ms.p50
    return summary.replace(
        backend=str(shown.backend),
        precision=str(shown.precision),
        latency=f"{p50:.3g}ms" if p50 < 999 else f"{p50 / 1000:.3g}s",
        speedup=f"{best.speedup.value:.2f}x" if best and best.speedup else None,
    )


def _within_size(status: TuningJobStatus) -> TuningJobStatus:
    """Drops notes until the status fits, as eight targets could pass the limit. The stored engines keep them."""
    keep = max((len(target.notes) + bool(target.advice) for target in status.targets), default=0)
    while keep and len(status.to_json().encode()) > MAX_STATUS_BYTES:
        keep -= 1
        status = status.replace(
            targets=[target.replace(notes=target.notes[:keep], advice=None) for target in status.targets]
        )
    return status


def holds_gpus(pod: Pod) -> bool:
    return bool(pod.gpus and pod.started and not (pod.exit or pod.ended))


def metered(status: TuningJobStatus, observed: Observed) -> TuningJobStatus:
    """Adds the time since the last reading to a status.

    Pods vanish, so the total is carried in the status. It is brought up to date when the status is written anyway,
    when a pod is on its way out, and otherwise once in a while.
    """
    since = to_moment(observed.status.metered_until)
    used = {pod.uid: seconds for pod in observed.pods if (seconds := _gpu_seconds(pod, since, observed.now))}
    leaving = any(pod.uid in used and (pod.deleting or not holds_gpus(pod)) for pod in observed.pods)
    if not used or not (leaving or status != observed.status or observed.now - since >= METERING_SECONDS):
        return status
    total = (observed.status.gpu_seconds or 0) + sum(used.values())
    return status.replace(gpu_seconds=total, metered_until=to_text(observed.now))


def _gpu_seconds(pod: Pod, since: int, now: int) -> int:
    # A node's clock may run ahead of the operator's.
    end = now if holds_gpus(pod) else min(pod.exit.at, now) if pod.exit else 0
    return pod.gpus * max(0, end - max(pod.started, since)) if pod.started else 0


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


def conditions_of(
    holds: Mapping[str, bool], headline: Problem, earlier: Sequence[Condition], generation: int, now: int
) -> list[Condition]:
    """Builds the conditions that kstatus reads."""
    since = {(old.type, old.status == "True"): old.last_transition_time for old in earlier}
    return [
        Condition(
            type=kind,
            status="True" if true else "False",
            reason=headline.reason,
            message=headline.message if true or kind == "Ready" else "",
            last_transition_time=since.get((kind, true), to_text(now)),
            observed_generation=generation,
        )
        for kind, true in holds.items()
    ]
