"""The facts about one TunedModel that its reconciler is given, and the actions that it can ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pydantic import ValidationError

from enginetune.api.serving import ServerReport
from enginetune.api.spec import Traffic
from enginetune.api.tunedmodel import TunedModelStatus
from enginetune.catalog.rules.listing import Listing
from enginetune_operator.engines import LabelEngine
from enginetune_operator.kube.client import Manifest
from enginetune_operator.tunedmodel.gpu_types import Labels
from enginetune_operator.tuningjob.observed import BatchJob, Delete, JobEvent, Pod, StartJob


@dataclass(frozen=True)
class ServerPod:
    """One server, with its report if it gave one."""

    manifest: Manifest
    report: ServerReport | None = None

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def is_ready(self) -> bool:
        conditions = self.manifest.get("status", {}).get("conditions", [])
        is_ready = any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
        return is_ready and not self.is_deleted

    @property
    def is_deleted(self) -> bool:
        return "deletionTimestamp" in self.manifest["metadata"]


@dataclass(frozen=True)
class Servers:
    """The objects that have the names of a TunedModel's servers, whoever owns them, and its pods."""

    objects: Mapping[str, Manifest] = field(default_factory=dict)
    """By their plural."""
    pods: Sequence[ServerPod] = ()


@dataclass(frozen=True)
class ObservedModel:
    """One TunedModel and all that belongs to it, at one moment."""

    document: Manifest
    now: int
    nodes: Sequence[Labels] = ()
    tuning_jobs: Sequence[Manifest] = ()
    catalog: Listing = field(default_factory=Listing)
    """The engines of its model from its namespace."""
    looks: Sequence[BatchJob] = ()
    """The Jobs that look for new weights."""
    pods: Sequence[Pod] = ()
    other_upgrades: int | None = None
    """How many other models are being tuned again for a new image. None until a decision asks for it."""
    servers: Servers = field(default_factory=Servers)
    windows: Sequence[Sequence[Traffic]] = ()
    """The calls that its servers got in the last windows of time, the latest last."""

    @property
    def metadata(self) -> Manifest:
        metadata: Manifest = self.document["metadata"]
        return metadata

    @cached_property
    def status(self) -> TunedModelStatus:
        try:
            return TunedModelStatus.model_validate(self.document.get("status", {}), extra="ignore")
        except ValidationError:
            return TunedModelStatus()


@dataclass(frozen=True)
class CreateTuningJob:
    """An action that creates a TuningJob."""

    job: Manifest


@dataclass(frozen=True)
class Patch:
    """An action that changes some fields of an object."""

    plural: str
    name: str
    changes: Manifest


@dataclass(frozen=True)
class Apply:
    """An action that creates or updates one of the servers' objects."""

    plural: str
    manifest: Manifest


@dataclass(frozen=True)
class GiveKeys:
    """An action that creates the Secret with which servers read the default store."""

    secret: Manifest


ModelAction = CreateTuningJob | Patch | Apply | GiveKeys | Delete | StartJob | LabelEngine


@dataclass(frozen=True)
class ModelDecision:
    """The reconciler's answer, to be carried out in order. Stopping anywhere is safe."""

    actions: tuple[ModelAction, ...] = ()
    status: TunedModelStatus | None = None
    """The new status, or None if the old one is right."""
    recheck: float | None = None
    events: tuple[JobEvent, ...] = ()
