"""The facts about one TunedModel that its reconciler is given, and the actions that it can ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pydantic import ValidationError

from enginetune.api.tunedmodel import TunedModelStatus
from enginetune.catalog.rules.listing import Listing
from enginetune_operator.engines import LabelEngine
from enginetune_operator.kube.client import Manifest
from enginetune_operator.tunedmodel.gpu_types import Labels
from enginetune_operator.tuningjob.observed import BatchJob, Delete, Pod, StartJob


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
class PatchTuningJob:
    """An action that changes some fields of a TuningJob's spec."""

    name: str
    spec: Manifest


ModelAction = CreateTuningJob | PatchTuningJob | Delete | StartJob | LabelEngine


@dataclass(frozen=True)
class ModelDecision:
    """The reconciler's answer, to be carried out in order. Stopping anywhere is safe."""

    actions: tuple[ModelAction, ...] = ()
    status: TunedModelStatus | None = None
    """The new status, or None if the old one is right."""
    recheck: float | None = None
