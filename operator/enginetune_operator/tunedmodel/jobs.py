"""Keeps one TuningJob for each target of a TunedModel. A job's name follows from its cause, so none is made twice."""

from dataclasses import dataclass, replace

from enginetune.api import labels
from enginetune.api.base import API_VERSION, GROUP, fingerprint
from enginetune.api.catalog import IMAGE
from enginetune.api.placement import Lifecycle, PodTemplate, Resources
from enginetune.api.protocol import Problem
from enginetune.api.spec import DeviceKind, Promotion, Target, TuningJobSpec
from enginetune.api.status import Phase
from enginetune.api.tunedmodel import GpuType, LearnedTraffic, WeightsCheck
from enginetune_operator.kube.client import Manifest, to_moment, to_text
from enginetune_operator.settings import Settings
from enginetune_operator.tunedmodel.gpu_types import exclusions
from enginetune_operator.tunedmodel.observed import CreateTuningJob, ModelAction, ObservedModel, Patch
from enginetune_operator.tuningjob import observed as tuningjob
from enginetune_operator.tuningjob.diagnosis import NAMESPACE_BUSY
from enginetune_operator.tuningjob.manifests import kueue_marks
from enginetune_operator.tuningjob.observed import Delete
from enginetune_operator.tuningjob.templates import template_of

AWAITING_UPGRADE = "AwaitingUpgrade"
NO_NODE = "NoNode"

_NO_NODE = Problem.of(NO_NODE, "It is tuned when a node of this type is there.")
_WAITS = (NAMESPACE_BUSY, "Queued", "QuotaExceeded", "Unschedulable")
_PENDING = Problem.of(Phase.PENDING, "Waiting to start.")
_ASKED, _LEARNED = f"{GROUP}/asked", f"{GROUP}/learned"
_FORERUNNERS, _FOR_TRAFFIC = f"{GROUP}/forerunners", f"{GROUP}/for-traffic"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_FIRST_BACKOFF_SECONDS = 120
_LONGEST_BACKOFF_SECONDS = 24 * 3600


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
    forerunners: tuple[str, ...] = ()
    """The engines of earlier jobs for the same spec and weights, which had another image or another mix."""
    is_for_traffic: bool = False
    """True if nothing but the learned mix has caused the job."""


@dataclass(frozen=True)
class JobOrder:
    """What one target is to be tuned for."""

    spec: TuningJobSpec
    """The template, with that one target."""
    has_node: bool
    gpu: GpuType | None = None
    learned: LearnedTraffic | None = None

    def job_spec(self, settings: Settings) -> TuningJobSpec:
        """Adds what the operator knows and nobody has asked for."""
        spec = self.spec
        if self.gpu and spec.targets:
            spec = spec.replace(targets=[_kept_apart(spec.targets[0], self.gpu, settings)])
        if self.learned:  # A mix that returns must become current again, which a reused engine would not.
            spec = spec.replace(inputs=spec.inputs.replace(traffic=self.learned.mix), rerun=spec.rerun + 1)
        return spec


def target_for(name: str, gpu: GpuType, settings: Settings) -> Target:
    resources = None
    if gpu.resource:  # A target's resources replace the chart's as a whole.
        usual = settings.pods.cuda.resources or settings.pods.all.resources or Resources()
        limits = {name: count for name, count in (usual.limits or {}).items() if not tuningjob.is_gpu(name)}
        resources = usual.replace(limits=limits | {gpu.resource: "1"})
    return Target(name=name, node_selector=gpu.node_selector, resources=resources)


def _kept_apart(target: Target, gpu: GpuType, settings: Settings) -> Target:
    """A target's affinity replaces the chart's as a whole, so each of the chart's terms gets the exclusions."""
    affinity = template_of([settings.pods.all, settings.pods.cuda])["spec"].get("affinity", {})
    nodes = affinity.get("nodeAffinity", {})
    terms = [
        term | {"matchExpressions": [*term.get("matchExpressions", []), *exclusions(gpu)]}
        for term in nodes.get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
    ]
    affinity = affinity | {"nodeAffinity": nodes | {_REQUIRED: {"nodeSelectorTerms": terms}}}
    return target.replace(pod_template=PodTemplate(spec={"affinity": affinity}))


def advance(order: JobOrder, weights: WeightsCheck | None, observed: ObservedModel, settings: Settings) -> JobProgress:
    """Returns the progress of the job for one target, with the actions that create or advance it."""
    spec = order.spec
    assert spec.targets
    target = spec.targets[0]
    defaults = settings.pods.cuda if target.device is DeviceKind.CUDA else settings.pods.cpu
    image = template_of([settings.pods.all, defaults, target])["spec"]["containers"][0].get("image", "")
    lasting = dict(Lifecycle()) | {"retry": spec.retry, "prepare": spec.prepare, "promotion": Promotion.AUTO}
    asked = fingerprint(observed.metadata["uid"], spec.replace(**lasting))
    own = [job for job in observed.tuning_jobs if job["metadata"]["labels"].get(labels.TARGET) == target.name]
    own.sort(key=lambda job: job["metadata"]["creationTimestamp"])
    digest, learned = weights.digest if weights else None, order.learned.time if order.learned else None
    cause = fingerprint(asked, image, digest, *filter(None, [learned]))
    name = f"{observed.metadata['name'][:24].rstrip('.-')}-{target.name}-{cause[:6]}"

    def is_fresh(job: Manifest) -> bool:
        tuned = job.get("status", {}).get("model", {}).get("digest")
        looked_later = weights and weights.time >= job["metadata"]["creationTimestamp"]
        is_stale = looked_later and digest and tuned and tuned != digest and job["metadata"]["name"] != name
        return _note(job, _ASKED) == asked and not is_stale

    fresh = [job for job in own if is_fresh(job)]
    same_image = [job for job in fresh if _note(job, IMAGE) == image]
    if wanted := next((job for job in reversed(same_image) if _note(job, _LEARNED) == learned), None):
        found = _follow(wanted, spec, tuple(deletion(job) for job in own if job is not wanted), observed.now)
        found = replace(found, forerunners=_forerunners(wanted), is_for_traffic=bool(_note(wanted, _FOR_TRAFFIC)))
        is_stranded = not order.has_node and found.problem and found.problem.reason == "Unschedulable"
        return replace(found, problem=_NO_NODE) if is_stranded else found
    latest = own[-1]["metadata"]["name"] if own else None
    if not order.has_node:
        return JobProgress(latest, _NO_NODE)
    has_turn = any(labels.UPGRADE in job["metadata"]["labels"] and is_tuning(job) for job in observed.tuning_jobs)
    others, is_upgrade = observed.other_upgrades, bool(fresh and not same_image)
    if is_upgrade and not has_turn and (others is None or others >= settings.upgrades_at_once):
        return JobProgress(latest, Problem.of(AWAITING_UPGRADE, "Other models get the new image first."), recheck=30)
    engines = [name for job in reversed(fresh) for name in (*_engines_of(job), *_forerunners(job))]
    current = [each.current for each in observed.status.targets if each.current in engines]
    forerunners = tuple(dict.fromkeys([*engines[:1], *filter(None, current)]))
    notes = {_ASKED: asked, IMAGE: image, _LEARNED: learned, _FORERUNNERS: " ".join(forerunners)}
    notes[_FOR_TRAFFIC] = "true" if same_image else None
    metadata = {
        "name": name,
        "namespace": observed.metadata["namespace"],
        "labels": {labels.TUNED_MODEL_UID: observed.metadata["uid"], labels.TARGET: target.name}
        | kueue_marks(observed.metadata.get("labels"))
        | ({labels.UPGRADE: "true"} if is_upgrade else {}),
        "annotations": {key: text for key, text in notes.items() if text}
        | kueue_marks(observed.metadata.get("annotations")),
        "ownerReferences": [owner_reference(observed.metadata)],
    }
    job = {"apiVersion": API_VERSION, "kind": "TuningJob", "metadata": metadata}
    creation = CreateTuningJob(job | {"spec": order.job_spec(settings).to_wire()})
    return JobProgress(name, _PENDING, actions=(creation,), forerunners=forerunners, is_for_traffic=bool(same_image))


def _note(job: Manifest, key: str) -> str | None:
    note: str | None = job["metadata"].get("annotations", {}).get(key)
    return note


def _forerunners(job: Manifest) -> tuple[str, ...]:
    return tuple((_note(job, _FORERUNNERS) or "").split())


def _engines_of(job: Manifest) -> list[str]:
    return [target["best"]["engine"] for target in job.get("status", {}).get("targets", []) if "best" in target]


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
        actions += (Patch("tuningjobs", name, {"spec": {"suspend": spec.suspend, "promotion": spec.promotion.value}}),)
    conditions = {condition.type: condition for condition in status.conditions}
    if status.observed_generation != job["metadata"]["generation"] or "Ready" not in conditions:
        return JobProgress(name, _PENDING, actions=actions)
    if status.phase is Phase.SUCCEEDED:
        return JobProgress(name, engine=status.best.engine, actions=actions)
    problem = Problem.of(conditions["Ready"].reason, conditions["Ready"].message)
    if status.phase is not Phase.FAILED:
        return JobProgress(name, problem, conditions["Stalled"].status == "True", actions=actions)
    retry = job["spec"].get("retry", 0)
    pause = min(_FIRST_BACKOFF_SECONDS * 2 ** min(max(0, retry - spec.retry), 10), _LONGEST_BACKOFF_SECONDS)
    due = to_moment(status.completion_time) + pause
    if now >= due:
        actions += (Patch("tuningjobs", name, {"spec": {"retry": retry + 1}}),)
    problem = Problem.of(problem.reason, f"{problem.message} It is tried again at {to_text(due)}.")
    return JobProgress(name, problem, stalled=True, actions=actions, recheck=max(1, due - now))
