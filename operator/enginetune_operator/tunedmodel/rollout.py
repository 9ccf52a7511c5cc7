"""Tells how far a Deployment of servers is, and what holds it up."""

from collections.abc import Sequence

from enginetune.api.protocol import Problem
from enginetune_operator.kube.client import Manifest
from enginetune_operator.tunedmodel.observed import ServerPod
from enginetune_operator.tunedmodel.targets import Trouble

_STARTING = ("ContainerCreating", "PodInitializing")


def is_rolled_out(deployment: Manifest) -> bool:
    """True if every pod is of the latest template."""
    status = deployment.get("status", {})
    is_seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
    return bool(is_seen and status.get("updatedReplicas", 0) == status.get("replicas", 0))


def why_not_serving(deployment: Manifest | None, pods: Sequence[ServerPod], *, is_changing: bool) -> Trouble | None:
    """Returns None once all the servers that are wanted take requests."""
    if not deployment:
        return None
    status, wanted = deployment.get("status", {}), deployment["spec"].get("replicas", 1)
    ready = sum(pod.is_ready for pod in pods)
    if not is_changing and is_rolled_out(deployment) and ready == wanted == status.get("replicas", 0):
        return None
    for condition in status.get("conditions", []):
        if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
            advice = "Correct that, or set spec.serving.resources."
            return Trouble(
                Problem.of("Refused", f"The cluster refuses a server: {condition['message']}. {advice}"), True
            )
    if troubles := [found for pod in pods if not pod.is_ready and (found := _trouble_of(pod))]:
        return max(troubles, key=lambda trouble: trouble.stalled)
    is_replacing = status.get("updatedReplicas", 0) != status.get("replicas", 0) or not ready
    reason = "RollingOut" if is_replacing and wanted else "Scaling"
    return Trouble(Problem.of(reason, "The servers are being started, replaced or stopped."))


def _trouble_of(pod: ServerPod) -> Trouble | None:
    status = pod.manifest.get("status", {})
    if pod.is_deleted:
        return None
    for condition in status.get("conditions", []):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            return Trouble(
                Problem.of("Unschedulable", f"The server {pod.name} has no node: {condition.get('message')}")
            )
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        waiting, ended = container.get("state", {}).get("waiting"), container.get("lastState", {}).get("terminated", {})
        if waiting and waiting.get("reason") not in _STARTING:
            cause = (
                ended.get("message", "").strip().rpartition("\n")[2] or ended.get("reason") or waiting.get("message")
            )
            return Trouble(Problem.of("ServerFailing", f"The server {pod.name} does not start: {cause}"), stalled=True)
    return None
