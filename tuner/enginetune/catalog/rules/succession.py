"""Derives which engine of a slot is current, and the changes of state that a promotion or a removal takes."""

from collections import defaultdict
from collections.abc import Iterable

from enginetune.api.base import fingerprint
from enginetune.api.catalog import Entry, PromotionState, Slot
from enginetune.api.engine import EngineSpec, Hold

Changes = list[tuple[Entry, PromotionState]]
"""New states for some engines of one slot, to be written in order."""

_MOST_RETIRED = 2000


def by_slot(entries: Iterable[Entry]) -> dict[Slot, list[Entry]]:
    slots = defaultdict(list)
    for entry in entries:
        slots[entry.slot].append(entry)
    return dict(slots)


def succession(entries: Iterable[Entry], slot: Slot) -> list[Entry]:
    """Returns the current engine of a slot, then those that were current before it."""
    eligible = [entry for entry in entries if entry.slot == slot and not entry.held_back]
    return sorted(eligible, key=lambda e: (e.state.pinned, e.state.revision, e.created, e.name), reverse=True)


def current_of(entries: Iterable[Entry], slot: Slot) -> Entry | None:
    return next(iter(succession(entries, slot)), None)


def foremost(group: list[Entry]) -> Entry:
    """Returns the one of these engines of a slot that served last, or else the newest."""
    return current_of(group, group[0].slot) or max(group, key=lambda entry: (entry.created, entry.name))


def current_names(entries: Iterable[Entry]) -> set[str]:
    return {current.name for slot, group in by_slot(entries).items() if (current := current_of(group, slot))}


def next_revision(entries: Iterable[Entry], slot: Slot) -> int:
    return 1 + max((entry.state.revision for entry in entries if entry.slot == slot), default=0)


def earlier_engines(entries: Iterable[Entry], slot: Slot) -> list[Entry]:
    """Returns the engines to roll back to, the nearest first. None of them came after the current one."""
    line = succession(entries, slot)
    return [entry for entry in line[1:] if entry.state.revision <= line[0].state.revision]


def promotion(entries: list[Entry], chosen: Entry, *, pin: bool) -> Changes:
    """Returns the changes that make an engine current. In this order, no third engine is current in between."""
    is_current = chosen == current_of(entries, chosen.slot)
    is_latest = chosen.state.revision == next_revision(entries, chosen.slot) - 1 > 0
    state = PromotionState(
        revision=chosen.state.revision if is_latest and is_current else next_revision(entries, chosen.slot),
        pinned=pin,
        rolled_back_from=chosen.state.rolled_back_from if is_current and pin else None,
        retired=chosen.state.retired,
    )
    pinned = [entry for entry in entries if entry.slot == chosen.slot and entry.state.pinned and entry != chosen]
    return [(chosen, state), *((e, e.state.replace(pinned=False, rolled_back_from=None)) for e in pinned)]


def rollback(entries: list[Entry], chosen: Entry, left: str, *, pin: bool) -> Changes:
    """Returns the changes that go back from the engine `left` to `chosen`. Repeating them changes nothing."""
    (_, state), *others = promotion(entries, chosen, pin=pin)
    barred = {"pinned": False, "held": Hold.ROLLED_BACK, "rolled_back_from": None}
    return [
        (chosen, state.replace(rolled_back_from=left)),
        *((entry, entry.state.replace(**barred)) for entry in entries if entry.name == left),
        *((entry, state) for entry, state in others if entry.name != left),
    ]


def weights_key(engine: EngineSpec) -> str:
    return fingerprint(engine.model.digest)


def is_past(entry: Entry, current: Entry) -> bool:
    """True if the slot has moved on from its weights. Weights only ever held back against `current` may try again."""
    return bool(entry.state.revision) or not entry.spec.comparison or entry.spec.comparison.against != current.name


def retired_in(group: Iterable[Entry]) -> list[str]:
    return [key for entry in group for key in entry.state.retired or ()]


def retirement(group: list[Entry], leaving: list[Entry]) -> Changes:
    """Returns the change with which an engine that stays remembers those that go, should their jobs return."""
    staying = [entry for entry in group if entry not in leaving and entry.state.is_admitted]
    leaving = [entry for entry in leaving if entry.state.is_admitted]
    if not (staying and leaving):
        return []
    keeper = current_of(staying, staying[0].slot) or staying[0]
    keys = [weights_key(entry.spec) for entry in leaving if is_past(entry, keeper)]
    keys += [entry.reuse_key for entry in leaving if entry.reuse_key]
    retired = list(dict.fromkeys([*retired_in([*leaving, keeper]), *keys]))[-_MOST_RETIRED:]
    return [(keeper, keeper.state.replace(retired=retired))]
