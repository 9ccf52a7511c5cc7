"""Keeps the objects that a TunedModel's servers need, and says how the servers are doing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from enginetune.api.base import GROUP
from enginetune.api.protocol import Problem
from enginetune.api.serving import HTTP_PORT
from enginetune.api.spec import JobMetadata, TuningJob
from enginetune.api.tunedmodel import ServedEngine, Serving, TunedModelSpec, in_template
from enginetune_operator.kube.client import Manifest
from enginetune_operator.settings import Settings
from enginetune_operator.tunedmodel import server_manifests as manifests
from enginetune_operator.tunedmodel.observed import Apply, GiveKeys, ModelAction, ObservedModel, Patch, ServerPod
from enginetune_operator.tunedmodel.releases import Release, next_release
from enginetune_operator.tunedmodel.rollout import is_rolled_out, why_not_serving
from enginetune_operator.tunedmodel.targets import TargetStep, Trouble
from enginetune_operator.tuningjob.observed import Delete, owner_of
from enginetune_operator.tuningjob.policy import violation
from enginetune_operator.tuningjob.stages import Stage, stages_of

_REPLICAS = f"{GROUP}/replicas"
"""The spec.serving.replicas that the Deployment was last given."""
_NUDGE = f"{GROUP}/plan-changed"
_NUDGE_SECONDS = 5
_SWITCHING_SECONDS, _WAITING_SECONDS = 1, 10


@dataclass(frozen=True)
class ServingStep:
    """The state of the servers, and the actions that advance it."""

    fields: dict[str, Any] = field(default_factory=dict)
    """Their fields of the TunedModel's status."""
    trouble: Trouble | None = None
    actions: tuple[ModelAction, ...] = ()
    recheck: float | None = None


def advance_servers(
    spec: TunedModelSpec, targets: Sequence[TargetStep], observed: ObservedModel, settings: Settings
) -> ServingStep:
    owner, objects, last = observed.metadata, observed.servers.objects, observed.status.serving
    own = {plural: each["metadata"] for plural, each in objects.items() if owner_of(each) == owner["uid"]}
    if not (serving := spec.serving):
        return ServingStep(actions=tuple(Delete(plural, each["name"], each["uid"]) for plural, each in own.items()))
    counts = objects["deployments"].get("status", {}) if "deployments" in own else {}
    fields = {
        "serving": last,
        "url": observed.status.url,
        "replicas": counts.get("replicas", 0),
        "ready_replicas": sum(pod.is_ready for pod in observed.servers.pods),
        "selector": manifests.selector_text(owner),
    }
    scaling = tuple(_scaling(serving, objects["deployments"])) if "deployments" in own else ()

    def waiting(reason: str, message: str) -> ServingStep:
        return ServingStep(fields, Trouble(Problem.of(reason, message), stalled=True), scaling, _WAITING_SECONDS)

    by_name = {each.status.name: each for each in targets}
    name = serving.target or (last.target if last and last.target in by_name else None)
    if not (target := by_name.get(name or "") if name or len(targets) != 1 else targets[0]):
        choice = f"Set spec.serving.target to one of: {', '.join(by_name)}."
        return waiting("ServingTargetNeeded", choice) if targets else ServingStep(fields, actions=scaling)
    if taken := next((each for plural, each in objects.items() if plural not in own), None):
        found = f"The {taken['kind']} {taken['metadata']['name']} is not this TunedModel's."
        return waiting("NameTaken", f"{found} Delete it, or give the TunedModel another name.")
    release = next_release(spec, target, last if last and last.target == target.status.name else None, observed)
    if not release.status.engine:
        return ServingStep(fields | {"serving": release.status}, release.trouble, scaling)
    stage = _stage(target, serving, observed, settings)
    if problem := violation(stage, settings.policy):
        return waiting(problem.reason, in_template(problem.message))

    actions = (*_upkeep(release, stage, serving, observed, settings), *scaling, *_nudges(release, observed))
    trouble = why_not_serving(objects.get("deployments"), observed.servers.pods, is_changing=bool(scaling))
    if any(isinstance(action, Apply) and action.plural != "configmaps" for action in actions):
        trouble = Trouble(Problem.of("RollingOut", "The servers are being started or replaced."))
    trouble = max(filter(None, [trouble, release.trouble]), key=lambda each: each.stalled, default=None)
    url = f"http://{owner['name']}.{owner['namespace']}.svc:{HTTP_PORT}"
    recheck = _SWITCHING_SECONDS if actions or (trouble and trouble.problem.reason == "Proving") else _WAITING_SECONDS
    return ServingStep(fields | {"serving": release.status, "url": url}, trouble, actions, recheck if trouble else None)


def _stage(target: TargetStep, serving: Serving, observed: ObservedModel, settings: Settings) -> Stage:
    """Returns the stage that tunes the target, since servers go where that does."""
    owner = observed.metadata
    job = TuningJob(
        metadata=JobMetadata(name=owner["name"], namespace=owner["namespace"]), spec=target.order.job_spec(settings)
    )
    _, (stage,) = stages_of(job, owner["uid"], settings)
    assert stage.target
    return replace(stage, target=stage.target.replace(resources=serving.resources or stage.target.resources, workers=1))


def _upkeep(
    release: Release, stage: Stage, serving: Serving, observed: ObservedModel, settings: Settings
) -> Iterator[ModelAction]:
    """Yields the changes to the objects. The plans come first, since a new pod needs its own."""
    owner, objects, engine = observed.metadata, observed.servers.objects, release.status.engine
    assert engine
    assert stage.target
    stage = replace(stage, target=stage.target.replace(image=engine.image))
    memory = max(each.memory_bytes for each in (engine, release.candidate) if each)
    deployment = manifests.deployment(stage, serving, memory, owner, settings)
    is_done = _is_applied(deployment, objects.get("deployments")) and is_rolled_out(objects["deployments"])
    # Until then, a pod of an earlier image may still start.
    plans = {} if is_done else objects.get("configmaps", {}).get("data", {})
    wanted = {
        "configmaps": manifests.owned(
            "configmaps", owner, {"data": plans | {manifests.plan_key(engine.image): release.plan.to_json()}}
        ),
        "services": manifests.service(owner),
        "deployments": deployment,
        "poddisruptionbudgets": manifests.disruption_budget(owner),
    }
    for plural, manifest in wanted.items():
        found = objects.get(plural)
        if not _is_applied(manifest, found) or (found and found.get("data") != manifest.get("data")):
            secret = manifests.store_secret(stage, owner, settings) if plural == "deployments" else None
            yield from [GiveKeys(secret)] if secret else []
            yield Apply(plural, manifest)


def _is_applied(manifest: Manifest, found: Manifest | None) -> bool:
    applied = found["metadata"].get("annotations", {}).get(manifests.APPLIED) if found else None
    return bool(applied == manifest["metadata"]["annotations"][manifests.APPLIED])


def _scaling(serving: Serving, deployment: Manifest) -> Iterator[Patch]:
    """Passes on each change of the field once, so that an autoscaler may also scale the Deployment itself."""
    if deployment["metadata"].get("annotations", {}).get(_REPLICAS) != str(serving.replicas):
        changes = {
            "metadata": {"annotations": {_REPLICAS: str(serving.replicas)}},
            "spec": {"replicas": serving.replicas},
        }
        yield Patch("deployments", deployment["metadata"]["name"], changes)


def _nudges(release: Release, observed: ObservedModel) -> Iterator[Patch]:
    """A kubelet refreshes a mounted ConfigMap about once a minute, but at once when the pod changes."""
    engine, moment = release.candidate or release.status.engine, str(observed.now // _NUDGE_SECONDS)
    assert engine
    for pod in observed.servers.pods:
        if _is_behind(pod, engine, release) and pod.manifest["metadata"].get("annotations", {}).get(_NUDGE) != moment:
            yield Patch("pods", pod.name, {"metadata": {"annotations": {_NUDGE: moment}}})


def _is_behind(pod: ServerPod, engine: ServedEngine, release: Release) -> bool:
    has_this_plan = any(
        manifests.plan_key(engine.image) in word
        for each in pod.manifest["spec"]["containers"]
        for word in each.get("command", [])
    )
    if not (pod.is_ready and pod.report and has_this_plan):
        return False
    return pod.report.following != engine.digest or bool(
        release.is_accepted and pod.report.setback and pod.report.setback.is_refusal
    )
