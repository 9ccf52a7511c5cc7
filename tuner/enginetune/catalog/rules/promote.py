"""Works out which engine `enginetune catalog promote` means, and the changes that make it current."""

from enginetune.api.catalog import Entry, PromotionState, Slot
from enginetune.api.engine import Hold
from enginetune.api.errors import BadInputError, EngineNotFoundError
from enginetune.api.messages import argument
from enginetune.catalog.rules import succession
from enginetune.catalog.rules.admission import is_waiting, why_held
from enginetune.catalog.rules.listing import Listing, stop_for
from enginetune.catalog.rules.regression import regression_note
from enginetune.catalog.rules.succession import Changes, by_slot, current_of, earlier_engines, foremost


def promotion_of(choice: str, listing: Listing, *, rollback: bool, unpin: bool) -> Changes:
    """Returns the changes in order. The first is that of the engine which becomes current.

    `choice` names an engine, a version of a model, or a model, which stands for the engine that waits.
    """
    named = listing.named(choice)
    if named and listing.damage_in(named.slot) and not rollback:
        return _repair(listing, named, pin=not unpin)
    if len(slots := by_slot(candidates := [named] if named else listing.of_model(choice))) > 1:
        raise BadInputError(
            f"{choice} stands for {'; '.join(map(str, slots))}. "
            "Choose one with " + argument("namespace") + " and " + argument("target") + "."
        )
    (slot,) = slots
    group, current = listing.of_slot(slot), listing.current(slot)
    named = foremost(candidates) if named or "@" in choice else None
    if rollback:
        chosen = _earlier(group, slot, named)
        assert current
        left = current.state.rolled_back_from if chosen == current else current.name
        return succession.rollback(group, chosen, left or "", pin=not unpin)
    if not (chosen_one := named or (current if unpin else _waiting(choice, candidates, group))):
        raise EngineNotFoundError(f"There is no current engine of {slot}.")
    return succession.promotion(group, chosen_one, pin=not unpin)


def _repair(listing: Listing, chosen: Entry, *, pin: bool) -> Changes:
    """Makes current the engine that a person has named, and holds back the others whose state was lost."""
    group = [entry for entry in listing.entries if entry.slot == chosen.slot]
    stop_for([each for each in listing.damage_in(chosen.slot) if each.name not in {entry.name for entry in group}])
    lost = [entry for entry in group if entry.state.is_unknown and entry != chosen]
    return [
        *succession.promotion(group, chosen, pin=pin),
        *((entry, PromotionState(held=Hold.STATE_LOST)) for entry in lost),
    ]


def _earlier(group: list[Entry], slot: Slot, named: Entry | None) -> Entry:
    """Returns the engine to go back to. That is the named one, unless it is current and so the one to leave."""
    current, earlier = current_of(group, slot), earlier_engines(group, slot)
    left = current.state.rolled_back_from if current else None
    if named and named != current and named.name != left:
        if named not in earlier:
            raise BadInputError(
                f"{named.name} is not among those to roll back to. Promote it without " + argument("rollback") + "."
            )
        return named
    if current and left:
        return current  # It has been done. A command that is run twice must not go back twice.
    if not earlier:
        raise EngineNotFoundError(f"There is no earlier engine of {slot}. Was it pruned?")
    return earlier[0]


def _waiting(model: str, candidates: list[Entry], group: list[Entry]) -> Entry:
    """Returns a model's newest engine, if it waits. An older one must not serve because this week's was held back."""
    newest = max(candidates, key=lambda entry: (entry.created, entry.held_back, entry.state.revision))
    if is_waiting(group, newest) or newest == current_of(group, newest.slot):
        return newest
    why = f"is held back, as {why_held(newest.state)}" if newest.held_back else "was replaced by hand"
    if newest.state.held in (Hold.MANUAL, Hold.PINNED):
        why = "was checked against an engine that is no longer current"
    found = f" {regression_note(newest.spec.comparison)}." if newest.spec.comparison else ""
    raise BadInputError(
        f"{model} is a model whose newest engine {why}.{found} "
        f"To make it current all the same: enginetune catalog promote {newest.name}"
    )
