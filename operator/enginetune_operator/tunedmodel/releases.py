"""Decides which engine a TunedModel's servers start with, and which is to prove itself beside it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from enginetune.api.catalog import Entry
from enginetune.api.protocol import Problem
from enginetune.api.serving import HTTP_PORT, PlannedEngine, ServingPlan
from enginetune.api.tunedmodel import Offer, Refusal, ServedEngine, ServingStatus, TunedModelSpec
from enginetune_operator.kube.client import to_text
from enginetune_operator.tunedmodel.observed import ObservedModel, ServerPod
from enginetune_operator.tunedmodel.pins import has_failed, is_of, word_for
from enginetune_operator.tunedmodel.targets import TargetStep, Trouble


@dataclass(frozen=True)
class Release:
    """The engine that servers start with, and the one that is to prove itself beside it."""

    status: ServingStatus
    candidate: ServedEngine | None = None
    is_accepted: bool = False
    trouble: Trouble | None = None

    @property
    def plan(self) -> ServingPlan:
        assert self.status.engine
        first, *rest = (PlannedEngine(uri=e.uri, digest=e.digest) for e in (self.status.engine, self.candidate) if e)
        return ServingPlan(first=first, next=next(iter(rest), None), is_accepted=self.is_accepted)


def next_release(
    spec: TunedModelSpec, target: TargetStep, last: ServingStatus | None, observed: ObservedModel
) -> Release:
    entries, status = {entry.name: entry for entry in target.group}, last or ServingStatus(target=target.status.name)
    before = entries.get(status.engine.name) if status.engine else None
    # A new image that has the same runtime comes first, so that its engine can still prove itself.
    status = status.replace(engine=_served(before, target.group) or status.engine) if before else status
    if not (current := entries.get(target.status.current or "")):
        return Release(status)
    if not (wanted := _served(current, target.group)):
        runtime = f"{current.spec.backend} {current.spec.runtime_version}"
        found = f"No image is known to have {runtime}, which {current.name} needs. Raise spec.template.rerun."
        return Release(status, trouble=Trouble(Problem.of("NoImage", found), stalled=True))
    done = Release(status.replace(engine=wanted, refused=None, offer=None))
    if not (before and status.engine) or before == current:
        return done

    is_accepted = _is_accepted(spec.accept_regression, current, before)
    pods = [pod for pod in observed.servers.pods if pod.is_ready]
    reports = [pod.report for pod in pods if pod.report]
    setbacks = [each.setback for each in reports if each.setback and each.following == wanted.digest]
    offer = status.offer if status.offer and status.offer.engine == wanted.name else None
    objections = [each.message for each in setbacks if each.is_refusal]
    objections += _crashes(observed.servers.pods, offer.time) if offer else []
    refusal = next((Refusal(engine=wanted.name, message=each) for each in objections), None)
    refusal = status.refused if status.refused and status.refused.engine == wanted.name else refusal
    if refusal and not is_accepted:
        advice = f"To serve it all the same, set spec.acceptRegression to {word_for(current, status.engine.version)}."
        problem = Problem.of(
            "RefusedByServer", f"{before.name} stays in place of {wanted.name}, as {refusal.message}. {advice}"
        )
        refused = refusal.replace(message=Problem.of("", refusal.message).message)
        return Release(status.replace(refused=refused, offer=None), trouble=Trouble(problem, stalled=True))
    # Servers that were down before the offer may be so because of the engine that they have.
    is_idle = not pods and (not offer or is_accepted or not (spec.serving and spec.serving.replicas))
    has_switched = pods and sum(each.digest == wanted.digest for each in reports) == len(pods)
    # Two runtimes cannot run side by side. Then new pods replace the old ones, each once it has loaded the engine.
    if is_idle or has_switched or wanted.image != status.engine.image:
        return done
    if failure := next((each for each in setbacks if not each.is_refusal), None):
        trouble = Trouble(Problem.of("LoadFailed", f"A server cannot load {wanted.name}: {failure.message}"), True)
    elif silent := next((pod for pod in pods if not pod.report), None):
        advice = f"Let the operator reach port {HTTP_PORT} of the servers."
        trouble = Trouble(Problem.of("ServerUnreachable", f"{silent.name} does not say what it serves. {advice}"))
    else:
        trouble = Trouble(Problem.of("Proving", f"The servers load {wanted.name}, and try it on live calls."))
    offer = offer or Offer(engine=wanted.name, time=to_text(observed.now))
    return Release(status.replace(refused=None, offer=offer), wanted, is_accepted, trouble)


def _crashes(pods: Sequence[ServerPod], since: str) -> Iterator[str]:
    """A server that runs out of memory with the new engine cannot report that itself."""
    for pod in pods:
        for container in pod.manifest.get("status", {}).get("containerStatuses", []):
            ended = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated", {})
            if ended.get("exitCode") and ended.get("finishedAt", "") >= since and not pod.is_deleted:
                yield f"the server {pod.name} ended with {ended.get('reason')} while it had both engines"


def _is_accepted(accepted: str | None, current: Entry, before: Entry) -> bool:
    """True if a person has asked for the engine. Only then is one current that has failed its check."""
    is_named = accepted and (accepted == current.name or (is_of(accepted, current) and not is_of(accepted, before)))
    return bool(is_named) or current.state.is_pinned_by_hand or has_failed(current)


def _served(entry: Entry, group: Sequence[Entry]) -> ServedEngine | None:
    """Returns an engine with the latest image that is known to have its runtime."""
    spec = entry.spec
    alike = [e for e in group if (e.spec.backend, e.spec.runtime_version) == (spec.backend, spec.runtime_version)]
    images = [each.image for each in sorted(alike, key=lambda e: (e.created, e.state.revision)) if each.image]
    if not images:
        return None
    return ServedEngine(
        name=entry.name,
        version=spec.model.version,
        uri=spec.uri,
        digest=spec.digest,
        image=images[-1],
        memory_bytes=spec.peak_memory_bytes,
    )
