"""The rules of the catalog. A cluster keeps an engine's promotion state in its labels, and a folder in a file."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from enginetune.api.base import API_VERSION, GROUP, Record, fingerprint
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

_MOST_RETIRED = 2000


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


def by_slot(entries: Iterable[Entry]) -> dict[Slot, list[Entry]]:
    slots = defaultdict(list)
    for entry in entries:
        slots[entry.slot].append(entry)
    return dict(slots)


def succession(entries: Iterable[Entry], slot: Slot) -> list[Entry]:
    """The current engine of a slot, then those that were current before it."""
    eligible = [entry for entry in entries if entry.slot == slot and not entry.held_back]
    return sorted(eligible, key=lambda e: (e.standing.pinned, e.standing.revision, e.created, e.name), reverse=True)


def current_of(entries: Iterable[Entry], slot: Slot) -> Entry | None:
    return next(iter(succession(entries, slot)), None)


def current_names(entries: Iterable[Entry]) -> set[str]:
    return {current.name for slot, group in by_slot(entries).items() if (current := current_of(group, slot))}


def next_revision(entries: Iterable[Entry], slot: Slot) -> int:
    return 1 + max((entry.standing.revision for entry in entries if entry.slot == slot), default=0)


def earlier_engines(entries: Iterable[Entry], slot: Slot) -> list[Entry]:
    """Those to roll back to, the nearest first. One that passed while the current one was pinned has never served."""
    line = succession(entries, slot)
    return [entry for entry in line[1:] if entry.standing.revision <= line[0].standing.revision]


def promotion(entries: list[Entry], chosen: Entry, *, pin: bool) -> list[tuple[Entry, PromotionState]]:
    """The changes that make an engine current. In this order, no third engine is current in between."""
    is_current = chosen == current_of(entries, chosen.slot)
    is_latest = chosen.standing.revision == next_revision(entries, chosen.slot) - 1 > 0
    state = PromotionState(
        revision=chosen.standing.revision if is_latest and is_current else next_revision(entries, chosen.slot),
        pinned=pin,
        rolled_back_from=chosen.standing.rolled_back_from if is_current and pin else None,
        retired=chosen.standing.retired,
    )
    pinned = [entry for entry in entries if entry.slot == chosen.slot and entry.standing.pinned and entry != chosen]
    return [(chosen, state), *((e, e.standing.replace(pinned=False, rolled_back_from=None)) for e in pinned)]


def rollback(entries: list[Entry], chosen: Entry, left: str, *, pin: bool) -> list[tuple[Entry, PromotionState]]:
    """The changes that go back from the engine `left` to `chosen`. Making them twice does no more than once."""
    (_, state), *others = promotion(entries, chosen, pin=pin)
    barred = {"pinned": False, "held": Hold.ROLLED_BACK, "rolled_back_from": None}
    return [
        (chosen, state.replace(rolled_back_from=left)),
        *((entry, entry.standing.replace(**barred)) for entry in entries if entry.name == left),
        *((entry, standing) for entry, standing in others if entry.name != left),
    ]


def weights_key(engine: EngineSpec) -> str:
    return fingerprint(engine.model.digest)


def is_past(entry: Entry, current: Entry) -> bool:
    """Whether the slot has moved on from its weights. Those only ever held back against `current` may try again."""
    return bool(entry.standing.revision) or not entry.spec.comparison or entry.spec.comparison.against != current.name


def retired_in(group: Iterable[Entry]) -> list[str]:
    return [key for entry in group for key in entry.standing.retired or ()]


def retirement(group: list[Entry], leaving: list[Entry]) -> list[tuple[Entry, PromotionState]]:
    """The change with which an engine that stays in a slot remembers those that go, should their jobs return."""
    staying = [entry for entry in group if entry not in leaving]
    if not (staying and leaving):
        return []
    heir = current_of(staying, staying[0].slot) or staying[0]
    keys = [weights_key(entry.spec) for entry in leaving if is_past(entry, heir)]
    keys += [entry.work for entry in leaving if entry.work]
    retired = list(dict.fromkeys([*retired_in([*leaving, heir]), *keys]))[-_MOST_RETIRED:]
    return [(heir, heir.standing.replace(retired=retired))]


def reusable(entries: Iterable[Entry], slot: Slot, work: str) -> Entry | None:
    """What an identical job has published. Never another namespace's, whose figures are that team's word."""
    same_work = [entry for entry in entries if entry.slot == slot and entry.work == work]
    return max(same_work, key=lambda e: (not e.held_back, e.standing.revision, e.created, e.name), default=None)
