"""What was read from a catalog, and look-ups in it that stop where a model's state is unknown."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from enginetune.api import labels
from enginetune.api.catalog import Entry, PromotionState, Slot
from enginetune.api.errors import DamagedStateError, EngineNotFoundError
from enginetune.api.validation import nearest
from enginetune.catalog.rules.succession import current_names, current_of

_MOST_SHOWN = 3


@dataclass(frozen=True)
class Damage:
    """An engine whose state or record is missing or unreadable. Nobody can tell which engine of its slot is current."""

    namespace: str
    name: str
    model: str | None
    """The model's name, or None if no readable file has it. Then it could be any model of the namespace."""
    target: str | None
    message: str
    """Names the file, and the way to repair it."""
    state: PromotionState | None = None
    """The engine's state, if only its record is damaged."""

    def is_in(self, slot: Slot) -> bool:
        is_of_model = self.model is None or labels.label_value(self.model) == labels.label_value(slot.model)
        return self.namespace == slot.namespace and is_of_model and self.target in (None, slot.target)

    def may_be(self, choice: str) -> bool:
        """True if it may be the engine of this name, or an engine of this model."""
        return self.name == choice or (self.model or "").lower() == choice.partition("@")[0].lower()


@dataclass(frozen=True)
class Listing:
    """The engines of a catalog. One whose state is damaged is among both the entries and the damage."""

    entries: list[Entry] = field(default_factory=list)
    damage: list[Damage] = field(default_factory=list)
    where: str = "the cluster"
    """Names the catalog in messages."""

    @classmethod
    def of_objects(cls, engines: Iterable[Mapping[str, Any]], where: str = "the cluster") -> Self:
        """Reads a cluster's Engines, without those of a namespace's earlier tenants."""
        entries, damage = [], []
        for engine in engines:
            name, marks = engine["metadata"]["name"], engine["metadata"].get("labels") or {}
            if labels.FORMER_NAMESPACE in marks:
                continue
            try:
                entry = Entry.of_object(engine)
            except ValueError:
                place = (marks.get(labels.NAMESPACE, ""), name, marks.get(labels.MODEL), marks.get(labels.TARGET))
                damage.append(Damage(*place, f"This release cannot read the Engine {name}. Upgrade it."))
                continue
            entries.append(entry)
            if entry.state.is_unknown:
                cause = (
                    f"The Engine {name} has lost its label enginetune.dev/revision, or has a label that is not valid."
                )
                damage.append(lost_state(entry, cause))
        return cls(entries, damage, where)

    def narrowed(self, target: str | None) -> "Listing":
        if target is None:
            return self
        entries = [entry for entry in self.entries if entry.slot.target == target]
        return Listing(entries, [each for each in self.damage if each.target in (None, target)], self.where)

    def damage_in(self, slot: Slot) -> list[Damage]:
        return [each for each in self.damage if each.is_in(slot)]

    def damage_of(self, model: str | None) -> list[Damage]:
        """Returns the damage that leaves the current engine of a model unknown. Without a model, all of it."""
        if not model:
            return self.damage
        slots = {entry.slot for entry in self.matching(model)}
        return [each for each in self.damage if each.may_be(model) or any(map(each.is_in, slots))]

    def of_slot(self, slot: Slot) -> list[Entry]:
        """Returns the engines of a slot, or raises DamagedStateError."""
        stop_for(self.damage_in(slot))
        return [entry for entry in self.entries if entry.slot == slot]

    def current(self, slot: Slot) -> Entry | None:
        return current_of(self.of_slot(slot), slot)

    @property
    def currents(self) -> set[str]:
        """The names of the engines that are known to be current."""
        return current_names(entry for entry in self.entries if not self.damage_in(entry.slot))

    def named(self, name: str) -> Entry | None:
        """Returns the engine of this name, if there is one. That takes only its record, and not its state."""
        found = next((entry for entry in self.entries if entry.name == name), None)
        if not found:
            stop_for([each for each in self.damage if each.name == name])
        return found

    def matching(self, model: str) -> list[Entry]:
        """Returns a model's readable engines. It goes by its name in any case, NAME@VERSION, or its digest's start."""
        if model.startswith("sha256:"):
            return [entry for entry in self.entries if entry.spec.model.digest.startswith(model)]
        name, versioned, version = model.partition("@")
        # Two spellings are two models, each with its own current engine.
        same = [entry for entry in self.entries if entry.spec.model.name == name]
        same = same or [entry for entry in self.entries if entry.spec.model.name.lower() == name.lower()]
        return [entry for entry in same if not versioned or entry.spec.model.version == version]

    def of_model(self, model: str) -> list[Entry]:
        """Returns all engines of a model, or raises DamagedStateError. It also raises if there are none."""
        stop_for(self.damage_of(model))
        if found := self.matching(model):
            return found
        stop_for([each for each in self.damage if each.model is None])
        name, versioned, version = model.partition("@")
        if versioned and (others := self.matching(name)):
            versions = ", ".join(sorted({entry.spec.model.version or "" for entry in others} - {""})) or "none"
            raise EngineNotFoundError(
                f"{name} has no engine of version {version!r} in {self.where}. Its versions: {versions}."
            )
        known = [text for entry in self.entries for text in (entry.slot.model, entry.name)]
        raise self.not_found("engine or model", name, known)

    def not_found(self, kind: str, name: str, known: Iterable[str]) -> EngineNotFoundError:
        match = nearest(name, set(known) - {name})
        advice = f"Did you mean {match}?" if match else "`enginetune catalog list` shows what it has."
        return EngineNotFoundError(f"There is no {kind} named {name!r} in {self.where}. {advice}")


def lost_state(entry: Entry, cause: str) -> Damage:
    repair = "Restore it, or name the engine that is to be current: enginetune catalog promote ENGINE"
    message = f"{cause} So the current engine of {entry.slot} is unknown. {repair}"
    return Damage(entry.slot.namespace, entry.name, entry.slot.model, entry.slot.target, message)


def stop_for(damage: Sequence[Damage]) -> None:
    if damage:
        more = [f"... and {len(damage) - _MOST_SHOWN} more."] * (len(damage) > _MOST_SHOWN)
        raise DamagedStateError("\n".join([*(each.message for each in damage[:_MOST_SHOWN]), *more]))
