"""Keeps one TuningJob for each target of a TunedModel. A job's name follows from its cause, so none is made twice."""

from dataclasses import dataclass, replace

from enginetune.api import labels
from enginetune.api.base import API_VERSION, GROUP, fingerprint
from enginetune.api.placement import Lifecycle, Resources
from enginetune.api.protocol import Problem
from enginetune.api.spec import DeviceKind, JobMetadata, Promotion, Target, TuningJob, TuningJobSpec
from enginetune.api.status import Phase
from enginetune.api.tunedmodel import GpuType, WeightsCheck
from enginetune_operator.kube.client import Manifest, to_moment, to_text
from enginetune_operator.settings import Settings
from enginetune_operator.tunedmodel.observed import CreateTuningJob, ModelAction, ObservedModel, PatchTuningJob
from enginetune_operator.tuningjob import observed as tuningjob
from enginetune_operator.tuningjob.diagnosis import NAMESPACE_BUSY, why_failed
from enginetune_operator.tuningjob.manifests import kueue_marks, start_job
from enginetune_operator.tuningjob.observed import Delete
from enginetune_operator.tuningjob.policy import violation
from enginetune_operator.tuningjob.stages import stages_of
from enginetune_operator.tuningjob.steps import stop
from enginetune_operator.tuningjob.templates import template_of

AWAITING_UPGRADE = "AwaitingUpgrade"
NO_NODE = "NoNode"

_NO_NODE = Problem.of(NO_NODE, "It is tuned when a node of this type is there.")
_WAITS = (NAMESPACE_BUSY, "Queued", "QuotaExceeded", "Unschedulable")
_ASKED, _IMAGE = f"{GROUP}/asked", f"{GROUP}/image"
_FIRST_BACKOFF_SECONDS = 120
_LONGEST_BACKOFF_SECONDS = 24 * 3600
LOOKING_SECONDS = 3
# A look that has not ended by then, as for a missing Secret, gives way to the next.
_LONGEST_LOOK_SECONDS = 3600


@dataclass(frozen=True)
class JobProgress:
    """Where one target's job stands, and the actions that advance it."""

    job: str | None
    problem: Problem | None = None
    stalled: bool = False
    engine: str | None = None
    """What the job has published."""
    actions: tuple[ModelAction, ...] = ()
    recheck: float | None = None


def target_for(name: str, gpu: GpuType, settings: Settings) -> Target:
    resources = None
    if gpu.resource:  # A target's resources replace the chart's as a whole.
        usual = settings.pods.cuda.resources or settings.pods.all.resources or Resources()
        limits = {name: count for name, count in (usual.limits or {}).items() if not tuningjob.is_gpu(name)}
        resources = usual.replace(limits=limits | {gpu.resource: "1"})
    return Target(name=name, node_selector=gpu.node_selector, resources=resources)


def advance(
    spec: TuningJobSpec, has_node: bool, weights: WeightsCheck | None, observed: ObservedModel, settings: Settings
) -> JobProgress:
    """Returns the progress of the job for a spec's one target, with the actions that create or advance it."""
    assert spec.targets
    target = spec.targets[0]
    defaults = settings.pods.cuda if target.device is DeviceKind.CUDA else settings.pods.cpu
    image = template_of([settings.pods.all, defaults, target])["spec"]["containers"][0].get("image", "")
    lasting = dict(Lifecycle()) | {"retry": spec.retry, "prepare": spec.prepare, "promotion": Promotion.AUTO}
    asked = fingerprint(observed.metadata["uid"], spec.replace(**lasting))
    own = [job for job in observed.tuning_jobs if job["metadata"]["labels"].get(labels.TARGET) == target.name]
    own.sort(key=lambda job: job["metadata"]["creationTimestamp"])
    digest = weights.digest if weights else None
    name = f"{observed.metadata['name'][:24].rstrip('.-')}-{target.name}-{fingerprint(asked, image, digest)[:6]}"

    def is_fresh(job: Manifest) -> bool:
        tuned = job.get("status", {}).get("model", {}).get("digest")
        looked_later = weights and weights.time >= job["metadata"]["creationTimestamp"]
        is_stale = looked_later and digest and tuned and tuned != digest and job["metadata"]["name"] != name
        return job["metadata"].get("annotations", {}).get(_ASKED) == asked and not is_stale

    fresh = [job for job in own if is_fresh(job)]
    if wanted := next((job for job in reversed(fresh) if job["metadata"]["annotations"].get(_IMAGE) == image), None):
        found = _follow(wanted, spec, tuple(deletion(job) for job in own if job is not wanted), observed.now)
        is_stranded = not has_node and found.problem and found.problem.reason == "Unschedulable"
        return replace(found, problem=_NO_NODE) if is_stranded else found
    latest = own[-1]["metadata"]["name"] if own else None
    if not has_node:
        return JobProgress(latest, _NO_NODE)
    has_turn = any(labels.UPGRADE in job["metadata"]["labels"] and is_tuning(job) for job in observed.tuning_jobs)
    others = observed.other_upgrades
    if fresh and not has_turn and (others is None or others >= settings.upgrades_at_once):
        return JobProgress(latest, Problem.of(AWAITING_UPGRADE, "Other models get the new image first."), recheck=30)
    metadata = {
        "name": name,
        "namespace": observed.metadata["namespace"],
        "labels": {labels.TUNED_MODEL_UID: observed.metadata["uid"], labels.TARGET: target.name}
        | kueue_marks(observed.metadata.get("labels"))
        | ({labels.UPGRADE: "true"} if fresh else {}),
        "annotations": {_ASKED: asked, _IMAGE: image} | kueue_marks(observed.metadata.get("annotations")),
        "ownerReferences": [owner_reference(observed.metadata)],
    }
    job = {"apiVersion": API_VERSION, "kind": "TuningJob", "metadata": metadata, "spec": spec.to_wire()}
    return JobProgress(name, Problem.of(Phase.PENDING, "Waiting to start."), actions=(CreateTuningJob(job),))


def is_tuning(job: Manifest) -> bool:
    """True if a job is under way. A job that waits for room or for somebody must not hold up an upgrade."""
    conditions = job.get("status", {}).get("conditions", [])
    return all(c["status"] == "True" and c["reason"] not in _WAITS for c in conditions if c["type"] == "Reconciling")


def deletion(job: Manifest) -> Delete:
    return Delete("tuningjobs", job["metadata"]["name"], job["metadata"]["uid"])


def owner_reference(metadata: Manifest) -> Manifest:
    owner = {"apiVersion": API_VERSION, "kind": "TunedModel", "name": metadata["name"], "uid": metadata["uid"]}
    return owner | {"controller": True, "blockOwnerDeletion": True}


def _follow(job: Manifest, spec: TuningJobSpec, actions: tuple[ModelAction, ...], now: int) -> JobProgress:
    name, status = job["metadata"]["name"], tuningjob.Observed(job, now).status
    if (job["spec"].get("suspend", False), job["spec"].get("promotion", "auto")) != (spec.suspend, spec.promotion):
        actions += (PatchTuningJob(name, {"suspend": spec.suspend, "promotion": spec.promotion.value}),)
    conditions = {condition.type: condition for condition in status.conditions}
    if status.observed_generation != job["metadata"]["generation"] or "Ready" not in conditions:
        return JobProgress(name, Problem.of(Phase.PENDING, "Waiting to start."), actions=actions)
    if status.phase is Phase.SUCCEEDED:
        return JobProgress(name, engine=status.best.engine, actions=actions)
    problem = Problem.of(conditions["Ready"].reason, conditions["Ready"].message)
    if status.phase is not Phase.FAILED:
        return JobProgress(name, problem, conditions["Stalled"].status == "True", actions=actions)
    retry = job["spec"].get("retry", 0)
    pause = min(_FIRST_BACKOFF_SECONDS * 2 ** min(max(0, retry - spec.retry), 10), _LONGEST_BACKOFF_SECONDS)
    due = to_moment(status.completion_time) + pause
    if now >= due:
        actions += (PatchTuningJob(name, {"retry": retry + 1}),)
    problem = Problem.of(problem.reason, f"{problem.message} It is tried again at {to_text(due)}.")
    return JobProgress(name, problem, stalled=True, actions=actions, recheck=max(1, due - now))


def look(
    template: TuningJobSpec, interval: float, observed: ObservedModel, settings: Settings
) -> tuple[WeightsCheck, list[ModelAction], float]:
    """Looks for new weights at the model's URI, with the Job that prepares a model. The operator fetches nothing.

    Returns the latest finding, the actions towards the next, and in how many seconds to go on.
    """
    metadata, last = observed.metadata, observed.status.weights
    template = template.replace(suspend=False, targets=None)
    if not last or last.run != fingerprint(template):
        # The jobs for this template fetch the model themselves, so the first look is one interval away.
        last = WeightsCheck(time=to_text(observed.now), run=fingerprint(template))
    job = TuningJob(metadata=JobMetadata(name=metadata["name"], namespace=metadata["namespace"]), spec=template)
    stage, _ = stages_of(job, metadata["uid"], settings)
    stage = replace(stage, run=fingerprint(stage.run, last.time)[:10], owner_kind="TunedModel")
    actions: list[ModelAction] = [action for each in observed.looks if each.name != stage.name for action in stop(each)]
    if (left := to_moment(last.time) + interval - observed.now) > 0:
        return last, actions, left
    if problem := violation(stage, settings.policy):
        return last.replace(time=to_text(observed.now), message=problem.message), actions, interval
    if not (running := next((each for each in observed.looks if each.name == stage.name), None)):
        return last, [*actions, start_job(stage, metadata, settings)], LOOKING_SECONDS

    pods = sorted((pod for pod in observed.pods if pod.job_uid == running.uid), key=lambda pod: pod.created)
    began = last.replace(time=to_text(running.created))
    for pod in pods:
        if pod.exit and pod.exit.report and pod.exit.report.model:
            return began.replace(digest=pod.exit.report.model.digest, message=None), actions, LOOKING_SECONDS
    if running.failure is not None or running.complete or observed.now - running.created > _LONGEST_LOOK_SECONDS:
        cause = why_failed(stage, pods[-1]).message if pods else f"The Job {running.name} had no pod."
        return last.replace(time=to_text(observed.now), digest=None, message=cause), actions, LOOKING_SECONDS
    return last, actions, LOOKING_SECONDS
