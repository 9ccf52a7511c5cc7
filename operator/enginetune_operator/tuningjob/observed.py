"""The facts about the cluster that the reconciler is given, and the actions that it can ask for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from pydantic import ValidationError

from enginetune.api import labels
from enginetune.api.catalog import REUSE_KEY
from enginetune.api.protocol import Progress, Report
from enginetune.api.status import TuningJobStatus
from enginetune.catalog.rules.listing import Listing
from enginetune_operator.engines import LabelEngine
from enginetune_operator.kube.client import Manifest, to_moment

TUNER = "tuner"
"""The name of the container that prepares or tunes."""


def is_gpu(resource: str) -> bool:
    return resource.startswith(("nvidia.com/gpu", "nvidia.com/mig-"))


def gpus_in(pod: Manifest) -> int:
    """Returns how many GPUs the spec of a pod asks for, in all its containers. A slice or a claim counts as one."""
    total = 0.0
    for container in (*pod.get("containers", []), *pod.get("initContainers", [])):
        resources = container.get("resources", {})
        for name, count in (resources.get("requests", {}) | resources.get("limits", {})).items():
            if is_gpu(name) and (number := re.fullmatch(r"\+?([0-9]+\.?[0-9]*(?:e[0-9])?)(m?)", str(count))):
                total += float(number[1]) / (1000 if number[2] else 1)
    return round(total) + len(pod.get("resourceClaims", []))


def _condition(manifest: Manifest, status: str, *types: str) -> Manifest | None:
    conditions = manifest.get("status", {}).get("conditions") or []
    return next((found for found in conditions if found["type"] in types and found["status"] == status), None)


def owner_of(manifest: Manifest) -> str | None:
    owners = manifest["metadata"].get("ownerReferences", [])
    return next((owner["uid"] for owner in owners if owner.get("controller")), None)


@dataclass(frozen=True)
class Exit:
    """The end of the tuner's container."""

    status: int
    out_of_memory: bool
    report: Report | None
    at: int


@dataclass(frozen=True)
class Waiting:
    """The reason why a container has not started, in the kubelet's words."""

    reason: str
    message: str
    image: str


@dataclass(frozen=True)
class Pod:
    """The facts of one pod."""

    name: str
    uid: str
    job_uid: str | None
    target: str | None
    image: str | None
    worker: int
    created: int
    started: int
    gpus: int
    memory_limit: str | None
    address: str | None
    """The pod's IP address, while the tuner runs."""
    unschedulable: str | None
    waiting: tuple[Waiting, ...]
    exit: Exit | None
    disruption: str | None
    """What evicted or preempted it."""
    complaint: str | None
    """Why the kubelet refused or ended it."""
    deleting: bool
    ended: bool
    lingering: bool
    """The tuner has ended, but a sidecar that a webhook added keeps the pod alive."""

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        metadata, status = manifest["metadata"], manifest.get("status", {})
        containers = status.get("containerStatuses", [])
        states = {container["name"]: container.get("state", {}) for container in containers}
        tuner = states.pop(TUNER, {})
        spec: Manifest = next(
            (container for container in manifest["spec"]["containers"] if container["name"] == TUNER), {}
        )
        limits = spec.get("resources", {}).get("limits", {})
        unscheduled = _condition(manifest, "False", "PodScheduled")
        disruption = _condition(manifest, "True", "DisruptionTarget")
        ended = status.get("phase") in ("Succeeded", "Failed")
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            job_uid=owner_of(manifest),
            target=metadata["labels"].get(labels.TARGET),
            image=spec.get("image"),
            worker=int(metadata.get("annotations", {}).get("batch.kubernetes.io/job-completion-index", 0)),
            created=to_moment(metadata["creationTimestamp"]),
            started=to_moment(status.get("startTime")),
            gpus=sum(int(count) for name, count in limits.items() if is_gpu(name) and count.isdigit())
            or len(spec.get("resources", {}).get("claims", [])),
            memory_limit=limits.get("memory"),
            address=status.get("podIP") if "running" in tuner and not ended else None,
            unschedulable=unscheduled.get("message", "") if unscheduled else None,
            waiting=tuple(
                Waiting(waiting.get("reason", ""), waiting.get("message", ""), container.get("image", ""))
                for container in [*status.get("initContainerStatuses", []), *containers]
                if (waiting := container.get("state", {}).get("waiting"))
            ),
            exit=_exit(tuner["terminated"]) if "terminated" in tuner else None,
            disruption=disruption.get("message", "") if disruption else None,
            complaint=status.get("message"),
            deleting="deletionTimestamp" in metadata,
            ended=ended,
            lingering=not ended and "terminated" in tuner and any("running" in state for state in states.values()),
        )

    @property
    def overfilled_node(self) -> bool:
        """True if the kubelet evicted the pod for using more of the node's memory or disk than it had asked for."""
        return self.ended and f"Container {TUNER} was using" in (self.complaint or "")

    @property
    def failed(self) -> bool:
        return self.exit.status != 0 if self.exit else self.ended


def _exit(terminated: Manifest) -> Exit:
    return Exit(
        status=terminated["exitCode"],
        out_of_memory=terminated.get("reason") == "OOMKilled",
        report=Report.decode(terminated.get("message", "")),
        at=to_moment(terminated.get("finishedAt")),
    )


@dataclass(frozen=True)
class BatchJob:
    """The facts of one Kubernetes Job."""

    name: str
    uid: str
    owner_uid: str | None
    queued: bool
    """True if the Job is held back by Kueue, or by hand."""
    complete: bool
    failure: str | None
    deleting: bool
    reuse_key: str | None = None
    """The reuse key from when the Job started. The chart's images may have changed since."""
    tuning_job: str | None = None
    completed: int = 0
    created: int = 0
    model: str | None = None
    """The name of the model, as a label."""
    secrets: tuple[str, ...] = ()
    """The names of the Secrets that give the tuner its variables."""
    has_limits: bool = False
    gpus: int = 0
    """What all its workers ask for."""

    @property
    def is_active(self) -> bool:
        return not (self.complete or self.deleting) and self.failure is None

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        failed = _condition(manifest, "True", "Failed", "FailureTarget")
        pod = manifest["spec"].get("template", {}).get("spec", {})
        tuner: Manifest = next((each for each in pod.get("containers", []) if each["name"] == TUNER), {})
        return cls(
            name=manifest["metadata"]["name"],
            uid=manifest["metadata"]["uid"],
            owner_uid=owner_of(manifest),
            queued=manifest["spec"].get("suspend", False),
            complete=_condition(manifest, "True", "Complete") is not None,
            failure=failed.get("message", "") if failed else None,
            deleting="deletionTimestamp" in manifest["metadata"],
            reuse_key=manifest["metadata"].get("labels", {}).get(REUSE_KEY),
            tuning_job=manifest["metadata"].get("annotations", {}).get(labels.JOB),
            completed=to_moment(manifest.get("status", {}).get("completionTime")),
            created=to_moment(manifest["metadata"].get("creationTimestamp")),
            model=manifest["metadata"].get("labels", {}).get(labels.MODEL),
            secrets=tuple(source["secretRef"]["name"] for source in tuner.get("envFrom", []) if "secretRef" in source),
            gpus=gpus_in(pod) * manifest["spec"].get("parallelism", 1),
            has_limits={"cpu", "memory"} <= tuner.get("resources", {}).get("limits", {}).keys(),
        )


@dataclass(frozen=True)
class Refusal:
    """The API server's no to creating an object."""

    code: int
    message: str
    at: int = 0


@dataclass(frozen=True)
class Observed:
    """One TuningJob and all that belongs to it, at one moment."""

    document: Manifest
    now: int
    jobs: Sequence[BatchJob] = ()
    pods: Sequence[Pod] = ()
    engines: Mapping[str, str] = field(default_factory=dict)
    """The digest of each Engine that this job has published, by name."""
    catalog: Listing = field(default_factory=Listing)
    """The engines of this model from this namespace, while the job is not over."""
    peers: Sequence[BatchJob] = ()
    """The Jobs of this namespace's other TuningJobs that bear on this one, while a stage has yet to start."""
    progress: Mapping[str, Progress] = field(default_factory=dict)
    """The progress of each running pod, by its name."""
    pod_refusals: Mapping[str, Refusal] = field(default_factory=dict)
    """The last time that a Job could not create a pod, by the Job's uid."""
    refusals: Mapping[str, Refusal] = field(default_factory=dict)
    """Jobs and Engines that the operator has just failed to create, by name."""

    @property
    def metadata(self) -> Manifest:
        metadata: Manifest = self.document["metadata"]
        return metadata

    @cached_property
    def status(self) -> TuningJobStatus:
        try:
            return TuningJobStatus.model_validate(self.document.get("status", {}), extra="ignore")
        except ValidationError:
            # Someone else wrote it. All but the GPU time can be found again.
            return TuningJobStatus()

    def job_named(self, name: str) -> BatchJob | None:
        return next((job for job in self.jobs if job.name == name), None)

    def pods_of(self, job: BatchJob) -> list[Pod]:
        """Returns the pods of a Job, the oldest first."""
        return sorted((pod for pod in self.pods if pod.job_uid == job.uid), key=lambda pod: (pod.created, pod.name))


@dataclass(frozen=True)
class StartJob:
    """An action that creates a Job."""

    job: Manifest
    store_secret: Manifest | None
    """A Secret to create first, and to fill with the default store's keys, which the reconciler never sees."""


@dataclass(frozen=True)
class PublishEngine:
    """An action that creates an Engine."""

    engine: Manifest


@dataclass(frozen=True)
class Delete:
    """Removes an object in the job's namespace, unless another has taken its name."""

    plural: str
    name: str
    uid: str


Action = StartJob | PublishEngine | LabelEngine | Delete


@dataclass(frozen=True)
class JobEvent:
    """A Kubernetes Event to record on a TuningJob or a TunedModel."""

    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Decision:
    """The reconciler's answer, to be carried out in order. Stopping anywhere is safe: the next makes up for it."""

    actions: tuple[Action, ...] = ()
    status: TuningJobStatus | None = None
    """The new status, or None if the old one is right."""
    events: tuple[JobEvent, ...] = ()
    recheck: float | None = None
    """The seconds after which to look again, for changes that no watch reports."""
