"""Moves one stage a step forward."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from enginetune.api.catalog import Entry
from enginetune.api.errors import DamagedStateError, InvalidSpecError
from enginetune.api.protocol import FINAL_EXIT_STATUSES, Problem, Report
from enginetune.api.status import ModelStatus, Phase, PrepareStatus, TargetOutcome, TargetStatus
from enginetune.catalog.rules.admission import Arrival, decide, decided_status
from enginetune_operator.engines import LabelEngine
from enginetune_operator.kube.client import to_text
from enginetune_operator.settings import Limits, Settings
from enginetune_operator.tuningjob.cataloguing import identical_job, source_of
from enginetune_operator.tuningjob.diagnosis import (
    ADDING_LIMITS,
    AWAITING_IDENTICAL_JOB,
    NAMESPACE_BUSY,
    why_failed,
    why_refused,
    why_waiting,
)
from enginetune_operator.tuningjob.manifests import start_job
from enginetune_operator.tuningjob.observed import Action, BatchJob, Delete, Observed, Pod, PublishEngine
from enginetune_operator.tuningjob.policy import violation
from enginetune_operator.tuningjob.stages import Stage

FINISHED = (Phase.SUCCEEDED, Phase.FAILED)

_INVALID = (400, 422)
_CONFLICT = 409
_WANTS_LIMITS = "must specify limits."
_ADDING_LIMITS = Problem.of(
    ADDING_LIMITS, "The namespace's quota asks for limits, so the pods get their requests as such."
)


class Permission(Enum):
    """The leave that the rest of the job gives a stage: to go on, to wait or to stop."""

    GO = auto()
    HOLD = auto()
    """Carry on, but do not start."""
    STOP = auto()


@dataclass(frozen=True)
class StageStep:
    """The state of one stage, and the actions that advance it."""

    phase: Phase
    problem: Problem | None = None
    model: ModelStatus | None = None
    """The prepared model, in the one step that finds it."""
    result: TargetOutcome | None = None
    """A target's result, in the one step that finds it."""
    actions: tuple[Action, ...] = ()


def advance(
    stage: Stage,
    recorded: PrepareStatus | TargetStatus | None,
    permission: Permission,
    observed: Observed,
    settings: Settings,
) -> StageStep:
    """Returns a stage's next step. `recorded` is what the status says of this very run, if anything."""
    job = observed.job_named(stage.name)
    if recorded and recorded.phase in FINISHED:
        # A finished Job stays for its logs, unless it still holds a node.
        lingers = job and (recorded.reason == "Evicted" or any(pod.lingering for pod in observed.pods_of(job)))
        problem = Problem(reason=recorded.reason, message=recorded.message or "") if recorded.reason else None
        return StageStep(recorded.phase, problem, actions=stop(job) if lingers else ())
    if job and (end := _end(stage, job, observed)):
        return end
    # Kubernetes counts no eviction against a Job, not even of a pod that would fill its next node as well.
    if job and len(evicted := [pod for pod in observed.pods_of(job) if pod.overfilled_node]) > settings.retries:
        return StageStep(Phase.FAILED, why_failed(stage, evicted[-1]))
    if not job and (problem := violation(stage, settings.policy)):
        return StageStep(Phase.FAILED, problem)
    if permission is Permission.STOP:
        return StageStep(Phase.SUSPENDED if stage.job.spec.suspend else Phase.PENDING, actions=stop(job))
    if not job and permission is Permission.GO and stage.damage:
        return StageStep(Phase.PENDING, Problem.of(DamagedStateError.reason, stage.damage))
    if not job and permission is Permission.GO and stage.name_conflict:
        return StageStep(Phase.FAILED, Problem.of(InvalidSpecError.reason, stage.name_conflict))
    if not job and permission is Permission.GO and stage.reusable_engine:
        return _reuse(stage, stage.reusable_engine, observed)
    if not job and permission is Permission.GO and (other := identical_job(stage, observed)):
        return StageStep(
            Phase.PENDING, Problem.of(AWAITING_IDENTICAL_JOB, f"The identical job {other.tuning_job} is tuning it.")
        )
    if not job and permission is Permission.GO:
        adds_limits = recorded is not None and recorded.reason == ADDING_LIMITS
        step = _start(replace(stage, needs_limits=adds_limits), observed, settings)
        return replace(step, problem=_ADDING_LIMITS) if adds_limits and step.actions else step
    if not job:
        return StageStep(Phase.PENDING)
    if not job.has_limits and (refusal := observed.pod_refusals.get(job.uid)) and _WANTS_LIMITS in refusal.message:
        # The status has to say so first, as it is all that the next Job is made from.
        return StageStep(
            _busy(stage), _ADDING_LIMITS, actions=stop(job) if recorded and recorded.reason == ADDING_LIMITS else ()
        )
    if job.complete and not any(pod.worker == 0 and not pod.failed for pod in observed.pods_of(job)):
        # Its pod vanished before it was read. The next one finds the result in the store.
        return StageStep(_busy(stage), actions=stop(job))
    # The Job replaces a failed pod only once all of its containers have ended.
    stuck = [pod for pod in observed.pods_of(job) if pod.lingering and pod.failed and not pod.deleting]
    deletions = tuple(Delete("pods", pod.name, pod.uid) for pod in stuck)
    return StageStep(_busy(stage), why_waiting(stage, job, observed), actions=deletions)


def stop(job: BatchJob | None) -> tuple[Delete, ...]:
    """Deletes a Job rather than suspending it, because spec.suspend belongs to Kueue."""
    return (Delete("jobs", job.name, job.uid),) if job and not job.deleting else ()


def _busy(stage: Stage) -> Phase:
    return Phase.TUNING if stage.target else Phase.PREPARING


def _reuse(stage: Stage, known: Entry, observed: Observed) -> StageStep:
    entry = decide(observed.catalog, Arrival(known, stage.job.spec.promotion, stage.job.spec.model))
    status = TargetStatus(name=entry.slot.target, baseline=entry.spec.baseline)
    actions = (LabelEngine(entry.name, entry.state.to_labels()),) if entry.state != known.state else ()
    result = TargetOutcome(status=decided_status(status, entry, reused=True), engine=entry.spec)
    return StageStep(Phase.SUCCEEDED, result=result, actions=actions)


def _start(stage: Stage, observed: Observed, settings: Settings) -> StageStep:
    if refusal := observed.refusals.get(stage.name):
        if refusal.code in _INVALID:
            return StageStep(Phase.FAILED, Problem.of("InvalidSpec", f"{refusal.message}. Correct {stage.path}."))
        return StageStep(Phase.PENDING, why_refused(stage, refusal))
    # Two pods with one worker's number must never share a study.
    if stage.target and any(pod.target == stage.target.name and not pod.ended for pod in observed.pods):
        return StageStep(Phase.PENDING, Problem.of("Interrupted", "Waiting for the target's earlier pods to stop."))
    if busy := _why_busy(stage, observed, settings.policy.limits_of(stage.job.metadata.namespace)):
        return StageStep(Phase.PENDING, Problem.of(NAMESPACE_BUSY, busy))
    start = start_job(stage, observed.metadata, settings)
    # A full quota on Secrets refuses one that exists too.
    has_secret = any(stage.store_secret(settings.keys_digest) in job.secrets for job in observed.jobs)
    return StageStep(_busy(stage), actions=(replace(start, store_secret=None) if has_secret else start,))


def _why_busy(stage: Stage, observed: Observed, limits: Limits) -> str | None:
    own, others = ([job for job in jobs if job.is_active] for jobs in (observed.jobs, observed.peers))
    running = {job.tuning_job for job in others}
    if limits.running_jobs is not None and not own and len(running) >= limits.running_jobs:
        return f"This namespace may run {limits.running_jobs} jobs at a time (policy.limits.runningJobs)."
    if limits.gpus is not None and stage.gpus and stage.gpus + sum(job.gpus for job in own + others) > limits.gpus:
        return f"This namespace may have {limits.gpus} GPUs at a time (policy.limits.gpus)."
    return None


def _end(stage: Stage, job: BatchJob, observed: Observed) -> StageStep | None:
    """Goes by the tuner's container, which ends before its pod and its Job say so."""
    pods = observed.pods_of(job)
    for pod in pods:
        if pod.worker == 0 and pod.exit and not pod.failed:
            return _result(stage, job, pod, pod.exit.report or Report(), observed)
    # The pods that a failed Job stops on its way out are not the cause.
    failed = [pod for pod in pods if pod.failed and pod.disruption is None and not pod.deleting]
    final = [pod for pod in failed if pod.exit and pod.exit.status in FINAL_EXIT_STATUSES]
    if final:
        return StageStep(Phase.FAILED, why_failed(stage, final[0]))
    if job.failure is None:
        return None
    gone = Problem.of("PodFailed", f"The Job {job.name} failed: {job.failure}. Raise spec.retry to try again.")
    return StageStep(Phase.FAILED, why_failed(stage, failed[-1]) if failed else gone)


def _result(stage: Stage, job: BatchJob, pod: Pod, report: Report, observed: Observed) -> StageStep:
    if not stage.target and report.model:
        return StageStep(Phase.SUCCEEDED, model=report.model)
    if stage.target and report.engine and report.engine_name and report.target:
        # A job can name its own image, so the pod's word on whose engine this is does not count.
        engine = report.engine.replace(source=source_of(stage))
        new = Entry(name=report.engine_name, created=to_text(observed.now), spec=engine, reuse_key=job.reuse_key)
        new = new.replace(image=pod.image)
        return _publish(stage, new, report.target.replace(comparison=engine.comparison), observed)
    if report.problem:
        return StageStep(Phase.FAILED, why_failed(stage, pod))
    advice = f"Check that {stage.path}.image is an enginetune tuner of the operator's version."
    return StageStep(Phase.FAILED, Problem.of("NoResult", f"The pod {pod.name} ended without a result. {advice}"))


def _publish(stage: Stage, new: Entry, status: TargetStatus, observed: Observed) -> StageStep:
    try:
        entry = decide(observed.catalog, Arrival(new, stage.job.spec.promotion, stage.job.spec.model))
    except DamagedStateError as error:
        return StageStep(_busy(stage), Problem.from_error(error))
    name, result = new.name, TargetOutcome(status=decided_status(status, entry, reused=False), engine=entry.spec)
    refusal = observed.refusals.get(name)
    if observed.engines.get(name) == new.spec.digest:
        return StageStep(Phase.SUCCEEDED, result=result)
    if name in observed.engines or entry.spec.digest != new.spec.digest or (refusal and refusal.code == _CONFLICT):
        advice = "Delete it if it is not needed, and raise spec.retry."
        return StageStep(Phase.FAILED, Problem.of("EngineNameTaken", f"Another Engine is named {name}. {advice}"))
    if refusal:
        advice = "Check that the CRDs and the tuner's image are of the operator's version."
        problem = Problem.of("Refused", f"The cluster refused the Engine {name}: {refusal.message}. {advice}")
        return StageStep(Phase.FAILED if refusal.code in _INVALID else _busy(stage), problem)
    return StageStep(Phase.SUCCEEDED, result=result, actions=(PublishEngine(entry.to_object(stage.uid)),))
