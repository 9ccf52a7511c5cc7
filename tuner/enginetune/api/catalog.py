"""The catalog's entries. A cluster keeps an engine's promotion state in its labels, and a folder in a file."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from pydantic import Field

from enginetune.api.base import API_VERSION, GROUP, Record
from enginetune.api.engine import EngineSpec, Hold
from enginetune.api.labels import JOB_UID, TENANT, engine_labels

COST = f"{GROUP}/cost-per-million"
CURRENT = f"{GROUP}/current"
HELD = f"{GROUP}/held"
PINNED = f"{GROUP}/pinned"
PINNED_BY = f"{GROUP}/pinned-by"
REGRESSED = f"{GROUP}/regressed"
REVISION = f"{GROUP}/revision"
ROLLED_BACK_FROM = f"{GROUP}/rolled-back-from"
REUSE_KEY = f"{GROUP}/work"
LINEAGE = f"{GROUP}/lineage"
IMAGE = f"{GROUP}/image"
"""An annotation with the tuner's image."""
RETIRED = f"{GROUP}/retired"
"""An annotation, as it is too long for a label."""


class Slot(NamedTuple):
    """A model on a target in a namespace, which has one current engine. New weights keep the slot."""

    namespace: str
    model: str
    target: str

    def __str__(self) -> str:
        return f"{self.model} on target {self.target} in namespace {self.namespace}"


class PromotionState(Record):
    """The part of a catalog's entry that can change. Which engine is current follows from it, so no two ever are."""

    revision: int = 0
    """Counts up within a slot, each time that an engine passes the regression check or is promoted."""
    pinned: bool = False
    pinned_by: str | None = None
    """The name of the TunedModel that pinned it, as a label. Absent if a person did."""
    regressed: bool = False
    """True if the regression check held the engine back, and nobody has promoted it since."""
    held: Hold | None = None
    """Any other reason why it is held back."""
    rolled_back_from: str | None = None
    """The engine that a roll-back to this one has left."""
    retired: list[str] | None = None
    """The keys of the weights and the reuse keys of the slot's removed engines, which this one remembers for them."""

    @classmethod
    def of_labels(cls, labels: Mapping[str, str], annotations: Mapping[str, str] | None = None) -> "PromotionState":
        """Returns UNKNOWN if a label is not valid, or if none says that the engine was admitted."""
        revision, held = labels.get(REVISION, "0"), labels.get(HELD)
        if not revision.isdecimal() or held not in (None, *Hold):
            return UNKNOWN
        state = cls(
            revision=int(revision),
            pinned=labels.get(PINNED) == "true",
            pinned_by=labels.get(PINNED_BY),
            regressed=labels.get(REGRESSED) == "true",
            held=Hold(held) if held else None,
            rolled_back_from=labels.get(ROLLED_BACK_FROM),
            retired=(annotations or {}).get(RETIRED, "").split() or None,
        )
        return state if state.is_decided else UNKNOWN

    def to_labels(self) -> dict[str, str | None]:
        """Returns the labels that hold the state. None removes a label."""
        return {
            REVISION: str(self.revision) if self.revision else None,
            PINNED: "true" if self.pinned else None,
            PINNED_BY: self.pinned_by if self.pinned else None,
            REGRESSED: "true" if self.regressed else None,
            HELD: self.held,
            ROLLED_BACK_FROM: self.rolled_back_from,
        }

    def to_annotations(self) -> dict[str, str | None]:
        return {RETIRED: " ".join(self.retired or ()) or None}

    @property
    def held_back(self) -> bool:
        return bool(self.regressed or self.held) and not self.pinned

    @property
    def is_pinned_by_hand(self) -> bool:
        return self.pinned and not self.pinned_by

    @property
    def is_decided(self) -> bool:
        """True if it says anything of its engine. Every state that a release has stored does."""
        return bool(self.revision or self.pinned or self.held_back)

    @property
    def is_admitted(self) -> bool:
        """True once the catalog has decided on the engine, whether it became current or was held back."""
        return self.held not in (Hold.NOT_ADMITTED, Hold.UNKNOWN)

    @property
    def is_unknown(self) -> bool:
        return self.held is Hold.UNKNOWN


NOT_ADMITTED = PromotionState(held=Hold.NOT_ADMITTED)
UNKNOWN = PromotionState(held=Hold.UNKNOWN)
"""Stands in for a state that is missing or damaged. It is never stored."""


class Entry(Record):
    """An engine in a catalog."""

    name: str
    created: str
    spec: EngineSpec
    state: PromotionState = NOT_ADMITTED
    reuse_key: str | None = Field(default=None, alias="work")
    """Stands for all that its job asked of the search."""
    lineage: str | None = None
    """Stands for the model's URI without its version. An import has none, nor has what 0.2.0 or earlier stored."""
    predates_retention: bool = False
    """True for an Engine of release 0.1.0, which nightly retention keeps unless it is told otherwise."""
    resource_version: str | None = None
    tenant: str | None = None
    """In a cluster, the id of the tenant that it belongs to, if that has one."""
    image: str | None = None
    """In a cluster, the image that tuned it. An import has none, nor has what 0.2.0 or earlier stored."""

    @classmethod
    def of_object(cls, engine: Mapping[str, Any]) -> Self:
        metadata = engine["metadata"]
        labels = metadata.get("labels") or {}
        return cls(
            name=metadata["name"],
            created=metadata["creationTimestamp"],
            spec=EngineSpec.model_validate(engine["spec"], extra="ignore"),
            state=PromotionState.of_labels(labels, metadata.get("annotations")),
            reuse_key=labels.get(REUSE_KEY),
            lineage=labels.get(LINEAGE),
            predates_retention="interface" not in engine["spec"],  # Every later release writes that field.
            resource_version=metadata.get("resourceVersion"),
            tenant=labels.get(TENANT),
            image=(metadata.get("annotations") or {}).get(IMAGE),
        )

    @property
    def slot(self) -> Slot:
        return Slot(self.spec.source.namespace, self.spec.model.name, self.spec.source.target)

    @property
    def held_back(self) -> bool:
        return self.state.held_back

    def to_object(self, job_uid: str | None) -> dict[str, Any]:
        """Returns the manifest of its Engine. That has no owner, since it outlives its job."""
        marks = self.state.to_labels() | {JOB_UID: job_uid, REUSE_KEY: self.reuse_key, LINEAGE: self.lineage}
        marks[TENANT] = self.tenant
        labels = engine_labels(self.spec) | {key: value for key, value in marks.items() if value}
        metadata = {"name": self.name, "labels": labels} | ({"annotations": {IMAGE: self.image}} if self.image else {})
        return {"apiVersion": API_VERSION, "kind": "Engine", "metadata": metadata, "spec": self.spec.to_wire()}
