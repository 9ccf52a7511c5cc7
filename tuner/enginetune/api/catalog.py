"""The catalog's entries. A cluster keeps an engine's promotion state in its labels, and a folder in a file."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from enginetune.api.base import API_VERSION, GROUP, Record
from enginetune.api.engine import EngineSpec, Hold
from enginetune.api.labels import JOB_UID, engine_labels

COST = f"{GROUP}/cost-per-million"
CURRENT = f"{GROUP}/current"
HELD = f"{GROUP}/held"
PINNED = f"{GROUP}/pinned"
PINNED_BY = f"{GROUP}/pinned-by"
REGRESSED = f"{GROUP}/regressed"
REVISION = f"{GROUP}/revision"
ROLLED_BACK_FROM = f"{GROUP}/rolled-back-from"
WORK = f"{GROUP}/work"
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
    """The TunedModel whose pin it is, as a label. Absent for a person's."""
    regressed: bool = False
    """Held back by the regression check, and not promoted since."""
    held: Hold | None = None
    """Any other reason why it is held back."""
    rolled_back_from: str | None = None
    """The engine that a roll-back to this one has left."""
    retired: list[str] | None = None
    """Keys of the weights and the work of the slot's removed engines, which this one remembers for them."""

    @classmethod
    def of_labels(cls, labels: Mapping[str, str], annotations: Mapping[str, str] | None = None) -> Self:
        revision, held = labels.get(REVISION, ""), labels.get(HELD)
        return cls(
            revision=int(revision) if revision.isdecimal() else 0,
            pinned=labels.get(PINNED) == "true",
            pinned_by=labels.get(PINNED_BY),
            regressed=labels.get(REGRESSED) == "true",
            held=Hold(held if held in tuple(Hold) else Hold.MANUAL) if held else None,
            rolled_back_from=labels.get(ROLLED_BACK_FROM),
            retired=(annotations or {}).get(RETIRED, "").split() or None,
        )

    def to_labels(self) -> dict[str, str | None]:
        """None removes a label."""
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


class Entry(Record):
    """An engine in a catalog."""

    name: str
    created: str
    spec: EngineSpec
    standing: PromotionState = PromotionState()
    work: str | None = None
    """Stands for all that its job asked of the search."""
    resource_version: str | None = None

    @classmethod
    def of_object(cls, engine: Mapping[str, Any]) -> Self:
        metadata = engine["metadata"]
        labels = metadata.get("labels") or {}
        return cls(
            name=metadata["name"],
            created=metadata["creationTimestamp"],
            spec=EngineSpec.model_validate(engine["spec"], extra="ignore"),
            standing=PromotionState.of_labels(labels, metadata.get("annotations")),
            work=labels.get(WORK),
            resource_version=metadata.get("resourceVersion"),
        )

    @property
    def slot(self) -> Slot:
        return Slot(self.spec.source.namespace, self.spec.model.name, self.spec.source.target)

    @property
    def held_back(self) -> bool:
        return self.standing.held_back


def engine_object(
    name: str, engine: EngineSpec, job_uid: str | None, standing: PromotionState, work: str | None
) -> dict[str, Any]:
    """The manifest of an Engine. It has no owner, since it outlives its job."""
    marks = {key: value for key, value in (standing.to_labels() | {JOB_UID: job_uid, WORK: work}).items() if value}
    metadata = {"name": name, "labels": engine_labels(engine) | marks}
    return {"apiVersion": API_VERSION, "kind": "Engine", "metadata": metadata, "spec": engine.to_wire()}
