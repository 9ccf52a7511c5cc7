"""The reconciler: a pure function from what is observed to what should be done.

It remembers nothing between calls, so a repeated, late or missed event and a restart all come out the same.
"""

from dataclasses import replace

from enginetune.api import labels
from enginetune.api.errors import DamagedStateError, InvalidSpecError
from enginetune.api.protocol import Problem
from enginetune.api.status import Phase, PrepareStatus, TargetStatus, TuningJobStatus
from enginetune.api.tunedmodel import in_template
from enginetune.api.validation import parse_job
from enginetune_operator.kube.client import to_moment
from enginetune_operator.settings import Settings
from enginetune_operator.tuningjob.cataloguing import informed, with_images_compared
from enginetune_operator.tuningjob.diagnosis import AWAITING_IDENTICAL_JOB, NAMESPACE_BUSY
from enginetune_operator.tuningjob.observed import Action, BatchJob, Decision, Delete, Observed, StartJob
from enginetune_operator.tuningjob.policy import violation
from enginetune_operator.tuningjob.stages import Stage, stages_of
from enginetune_operator.tuningjob.status import METERING_SECONDS, completed, events_between, holds_gpus, metered
from enginetune_operator.tuningjob.steps import FINISHED, Permission, StageStep, advance, stop

PROGRESS_SECONDS = 3
REFUSAL_SECONDS = 15
# In case the watch missed a deletion while it was cut off.
RESYNC_SECONDS = 300


def reconcile(observed: Observed, settings: Settings) -> Decision:
    if "deletionTimestamp" in observed.metadata:
        # The garbage collector removes the Jobs, and would have to remove new ones too.
        return Decision()
    actions: list[Action] = []
    try:
        prepare, targets = stages_of(parse_job(observed.document), observed.metadata["uid"], settings)
    except InvalidSpecError as error:
        wanted, status = set(), _invalid(Problem.from_error(error), observed)
    else:
        wanted = {stage.name for stage in (prepare, *targets)}
        actions, status = _advance_all(prepare, targets, observed, settings)
    outdated = [action for job in observed.jobs if job.name not in wanted for action in stop(job)]

    status = metered(completed(status, observed), observed)
    expiry = _seconds_to_live(status, observed)
    if status != observed.status:
        events = tuple(events_between(observed.status, status))
        return Decision((*outdated, *actions), status, events, _recheck(status, expiry, observed))
    if expiry == 0:
        return Decision((Delete("tuningjobs", observed.metadata["name"], observed.metadata["uid"]),))
    return Decision((*outdated, *actions), recheck=_recheck(status, expiry, observed))


def _invalid(problem: Problem, observed: Observed) -> TuningJobStatus:
    run = f"generation-{observed.metadata['generation']}"
    return TuningJobStatus(prepare=PrepareStatus(phase=Phase.FAILED, run=run, **dict(problem)))


def _advance_all(
    prepare: Stage, targets: list[Stage], observed: Observed, settings: Settings
) -> tuple[list[Action], TuningJobStatus]:
    before = observed.status
    recorded = {target.run: target for target in before.targets}
    recorded_prepare = before.prepare if before.prepare and before.prepare.run == prepare.run else None
    suspended = prepare.job.spec.suspend

    def doomed(stage: Stage) -> bool:
        if (entry := recorded.get(stage.run)) and entry.phase in FINISHED:
            return entry.phase is Phase.FAILED
        return not observed.job_named(stage.name) and violation(stage, settings.policy) is not None

    permission = Permission.STOP if suspended or all(map(doomed, targets)) else Permission.GO
    first = advance(prepare, recorded_prepare, permission, observed, settings)
    model = first.model or (before.model if recorded_prepare else None)

    permission = (
        Permission.STOP if suspended or first.phase is Phase.FAILED else Permission.GO if model else Permission.HOLD
    )
    targets = [informed(stage, model, observed.catalog, settings) for stage in targets]
    steps, with_started = [], observed
    for stage in targets:
        steps.append(advance(stage, recorded.get(stage.run), permission, with_started, settings))
        # The GPUs of a target that starts now are not free for the next one.
        started = [_planned(action) for action in steps[-1].actions if isinstance(action, StartJob)]
        with_started = replace(with_started, jobs=[*with_started.jobs, *started])
    statuses = [
        _target_status(stage, step, recorded.get(stage.run), observed)
        for stage, step in zip(targets, steps, strict=True)
    ]
    engines = {entry.name: entry.spec for entry in observed.catalog.entries}
    engines |= {r.status.best.engine: r.engine for step in steps if (r := step.result) and r.status.best}
    status = TuningJobStatus(
        model=model,
        prepare=PrepareStatus(phase=first.phase, run=prepare.run, **_explanation(first, observed)),
        targets=with_images_compared(targets, statuses, engines),
    )
    return [action for step in (first, *steps) for action in step.actions], status


def _planned(start: StartJob) -> BatchJob:
    """Returns a Job that is yet to be created, like the Secret that it names."""
    return replace(BatchJob.of(start.job | {"metadata": start.job["metadata"] | {"uid": ""}}), secrets=())


def _explanation(step: StageStep, observed: Observed) -> dict[str, str | None]:
    """Returns the reason and the message of a step. A TunedModel's job can be changed only through its template."""
    if not (problem := step.problem):
        return {"reason": None, "message": None}
    has_template = labels.TUNED_MODEL_UID in observed.metadata.get("labels", {})
    return {"reason": problem.reason, "message": in_template(problem.message) if has_template else problem.message}


def _target_status(stage: Stage, step: StageStep, recorded: TargetStatus | None, observed: Observed) -> TargetStatus:
    assert stage.target
    status = recorded or TargetStatus(name=stage.target.name)
    if step.result:
        status = step.result.status.replace(best_so_far=None)
    elif status.phase not in FINISHED and (job := observed.job_named(stage.name)):
        # Each worker counts the trials of all, and the counts never go back while a pod is replaced.
        pods = observed.pods_of(job)
        seen = [pod.exit.report.target for pod in pods if pod.exit and pod.exit.report]
        seen += [progress.target for pod in pods if (progress := observed.progress.get(pod.name))]
        latest = max([*filter(None, seen), status], key=lambda entry: entry.trials.total)
        status = status.replace(trials=latest.trials, best_so_far=latest.best_so_far)
    return status.replace(name=stage.target.name, run=stage.run, phase=step.phase, **_explanation(step, observed))


def _seconds_to_live(status: TuningJobStatus, observed: Observed) -> int | None:
    # Read from the document, so that a job whose spec is not valid expires too.
    ttl: int | None = observed.document["spec"].get("ttlSecondsAfterFinished")
    if ttl is None or not status.completion_time:
        return None
    return max(0, to_moment(status.completion_time) + ttl - observed.now)


def _recheck(status: TuningJobStatus, expiry: int | None, observed: Observed) -> float | None:
    if status.phase in FINISHED:
        return expiry
    if any(pod.address for pod in observed.pods) or any(
        target.reason == AWAITING_IDENTICAL_JOB for target in status.targets
    ):
        return PROGRESS_SECONDS
    if observed.refusals or any(
        stage and stage.reason in (NAMESPACE_BUSY, DamagedStateError.reason)
        for stage in (status.prepare, *status.targets)
    ):
        return REFUSAL_SECONDS
    return METERING_SECONDS if any(map(holds_gpus, observed.pods)) else RESYNC_SECONDS
