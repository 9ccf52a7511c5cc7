"""Derives which engine of a slot is current, and the changes of state that a promotion or a removal takes."""

from collections import defaultdict
from collections.abc import Iterable

from enginetune.api.base import fingerprint
from enginetune.api.catalog import Entry, PromotionState, Slot
from enginetune.api.engine import EngineSpec, Hold

_MOST_RETIRED = 2000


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
