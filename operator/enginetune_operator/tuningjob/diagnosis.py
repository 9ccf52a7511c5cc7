"""Says why a stage waits or has failed, and what to do about it."""

import re
from collections.abc import Iterator, Sequence

from enginetune.api.protocol import Problem
from enginetune_operator.tuningjob.observed import BatchJob, Observed, Pod, Refusal, Waiting
from enginetune_operator.tuningjob.stages import Stage

# Waiting does not end these: somebody has to act. The job goes on by itself once they have.
NEEDS_ACTION = frozenset(
    {
        "ClaimNotFound",
        "ContainerNotStarted",
        "DamagedState",
        "ImagePullBackOff",
        "Refused",
        "SecretNotFound",
        "SidecarFailed",
    }
)
AWAITING_IDENTICAL_JOB = "AwaitingIdenticalJob"
NAMESPACE_BUSY = "NamespaceBusy"
ADDING_LIMITS = "AddingLimits"
# These are part of a cluster's normal day, and are not warned about.
ROUTINE = frozenset({ADDING_LIMITS, AWAITING_IDENTICAL_JOB, NAMESPACE_BUSY, "Interrupted", "Queued"})

_KILLED = 137
_PULL_FAILURES = ("ErrImageNeverPull", "ErrImagePull", "ImagePullBackOff", "InvalidImageName")


def why_waiting(stage: Stage, job: BatchJob, observed: Observed) -> Problem | None:
    """Returns the most pressing of the things that hold up a Job that has neither succeeded nor failed."""
    return min(_holdups(stage, job, observed), key=lambda problem: problem.reason not in NEEDS_ACTION, default=None)


def why_failed(stage: Stage, pod: Pod) -> Problem:
    if pod.overfilled_node:
        advice = f"Raise {stage.path}.resources.requests, or give its template a larger volume named scratch."
        return Problem.of("Evicted", f"The pod {pod.name} took more than its node had: {pod.complaint} {advice}")
    if pod.exit and pod.exit.report and pod.exit.report.problem:
        return Problem.of(pod.exit.report.problem.reason, pod.exit.report.problem.message)
    if pod.exit and pod.exit.out_of_memory:
        room = f"its limit of {pod.memory_limit}" if pod.memory_limit else "what its node had free"
        field = "limits" if pod.memory_limit else "requests"
        return Problem.of(
            "OOMKilled",
            f"The pod {pod.name} needed more memory than {room}. Raise {stage.path}.resources.{field}.memory.",
        )
    cause = pod.complaint or (f"exit status {pod.exit.status}" if pod.exit else "it never started")
    if pod.exit and pod.exit.status == _KILLED:
        # The container runtime does not always notice that the kernel killed for memory.
        cause += ": it was killed, perhaps for lack of memory"
    return Problem.of("PodFailed", f"The pod {pod.name} failed ({cause}). See `kubectl logs {pod.name}`.")


def why_refused(stage: Stage, refusal: Refusal) -> Problem:
    # The name of a pod that never came to be differs with each attempt, and would change the status each time.
    cause = re.sub(r'^.*?(pods|secrets|jobs\.batch) "[^"]*" is forbidden: ', "", refusal.message).rstrip(".")
    if "exceeded quota" in cause and "secrets=" in cause:
        advice = "Each job takes one Secret. Delete finished jobs, or raise the ResourceQuota."
        return Problem.of("QuotaExceeded", f"The namespace has no room: {cause}. {advice}")
    if "exceeded quota" in cause:
        advice = f"Wait for other pods to end, raise the ResourceQuota, or lower {stage.path}.resources."
        return Problem.of("QuotaExceeded", f"The namespace has no room: {cause}. {advice}")
    if "failed quota" in cause:
        return Problem.of("Refused", f"The namespace has a quota: {cause}. Set them in {stage.path}.resources.")
    return Problem.of("Refused", f"The cluster refused it: {cause}. Create what is missing, or change {stage.path}.")


def _holdups(stage: Stage, job: BatchJob, observed: Observed) -> Iterator[Problem]:
    if job.queued:
        yield Problem.of("Queued", f"The Job {job.name} waits for its queue. See `kubectl get workloads`.")
        return
    pods = observed.pods_of(job)
    live = [pod for pod in pods if not (pod.exit or pod.ended or pod.deleting)]
    for pod in live:
        if (progress := observed.progress.get(pod.name)) and progress.problem:
            yield Problem.of(progress.problem.reason, progress.problem.message)
        if pod.unschedulable is not None:
            yield _why_unscheduled(stage, pod.unschedulable)
        yield from filter(None, (_why_not_started(stage, waiting) for waiting in pod.waiting))

    served = {pod.worker for pod in pods if pod in live or (pod.exit and not pod.failed)}
    refusal = observed.pod_refusals.get(job.uid)
    if refusal and len(served) < stage.workers and all(refusal.at >= pod.created for pod in pods):
        yield why_refused(stage, refusal)
    # An evicted pod vanishes while an older, failed one stays. That one is not what the stage now waits on.
    for shown in (observed.status.prepare, *observed.status.targets):
        if shown and (shown.run, shown.reason) == (stage.run, "Interrupted") and len(served) < stage.workers:
            yield Problem.of("Interrupted", shown.message or "")
    yield from _setbacks(stage, [pod for pod in pods if pod.worker not in served])


def _setbacks(stage: Stage, unreplaced: Sequence[Pod]) -> Iterator[Problem]:
    for pod in reversed(unreplaced):
        if pod.disruption is not None or pod.deleting:
            cause = pod.disruption or "deleted"
            yield Problem.of("Interrupted", f"The pod {pod.name} was stopped ({cause}). Another will carry on.")
        elif pod.failed:
            problem = why_failed(stage, pod)
            yield Problem.of(problem.reason, f"{problem.message} Another pod will try again.")


def _why_unscheduled(stage: Stage, message: str) -> Problem:
    if claim := re.search(r'persistentvolumeclaim "([^"]+)" not found', message):
        advice = "Create it in the job's namespace, or correct its name."
        return Problem.of("ClaimNotFound", f"There is no PersistentVolumeClaim {claim[1]}. {advice}")
    cause = re.split(r" (?:no new claims to deallocate|preemption:)", message)[0].rstrip(".,")
    advice = f"Wait for a node to become free, or change the nodeSelector, tolerations or resources of {stage.path}."
    return Problem.of("Unschedulable", f"No node takes the pod: {cause}. {advice}")


def _why_not_started(stage: Stage, waiting: Waiting) -> Problem | None:
    if waiting.reason in _PULL_FAILURES:
        # The kubelet's own words alternate between the error and its back-off.
        advice = (
            f"Correct {stage.path}.image or its imagePullSecrets; `kubectl describe pod` has the registry's answer."
        )
        return Problem.of("ImagePullBackOff", f"The image {waiting.image} cannot be pulled. {advice}")
    if secret := re.search(r'secret "([^"]+)" not found', waiting.message):
        advice = "Create it in the job's namespace, or correct the secretRef."
        return Problem.of("SecretNotFound", f"There is no Secret {secret[1]}. {advice}")
    if waiting.reason in ("CreateContainerConfigError", "CreateContainerError"):
        return Problem.of("ContainerNotStarted", f"{waiting.message}. Correct {stage.path}.podTemplate.")
    if waiting.reason == "CrashLoopBackOff":
        return Problem.of(
            "SidecarFailed", f"The sidecar {waiting.image} keeps failing. Correct {stage.path}.podTemplate."
        )
    return None
