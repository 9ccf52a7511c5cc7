"""Works out what `enginetune catalog promote` means, and the changes that it takes."""

from enginetune.api.catalog import Entry, PromotionState, Slot
from enginetune.api.engine import Hold
from enginetune.api.errors import BadInputError, EngineNotFoundError
from enginetune.catalog.base import Catalog, of_model, unknown
from enginetune.catalog.resolve import foremost
from enginetune.catalog.rules.admission import is_waiting, why_held
from enginetune.catalog.rules.regression import regression_note
from enginetune.catalog.rules.succession import by_slot, current_of, earlier_engines, promotion
from enginetune.catalog.rules.succession import rollback as rolling_back


def promotion_of(
    choice: str, entries: list[Entry], catalog: Catalog, *, rollback: bool, unpin: bool
) -> list[tuple[Entry, PromotionState]]:
    """The first change is that of the engine which becomes current."""
    chosen = engine_to_promote(choice, entries, catalog, rollback=rollback, unpin=unpin)
    if not rollback:
        return promotion(entries, chosen, pin=not unpin)
    current = current_of(entries, chosen.slot)
    assert current
    left = current.standing.rolled_back_from if chosen == current else current.name
    return rolling_back(entries, chosen, left or "", pin=not unpin)


def engine_to_promote(choice: str, entries: list[Entry], catalog: Catalog, *, rollback: bool, unpin: bool) -> Entry:
    """`choice` names an engine, a version of a model, or a model, which stands for the engine that waits."""
    by_name = [entry for entry in entries if entry.name == choice]
    if not (slots := by_slot(candidates := by_name or of_model(entries, choice))):
        raise unknown(choice, entries, catalog)
    if len(slots) > 1:
        raise BadInputError(
            f"{choice} stands for {'; '.join(map(str, slots))}. Choose one with --namespace and --target."
        )
    (slot,) = slots
    current = current_of(entries, slot)
    named = foremost(candidates) if by_name or "@" in choice else None
    if rollback:
        return _earlier(entries, slot, named)
    if named:
        return named
    if unpin and not current:
        raise EngineNotFoundError(f"There is no current engine of {slot}.")
    return current if unpin and current else _waiting(choice, candidates, entries)


def _earlier(entries: list[Entry], slot: Slot, named: Entry | None) -> Entry:
    """An engine that is named is the one to leave, if it is current, and else the one to go back to."""
    current, earlier = current_of(entries, slot), earlier_engines(entries, slot)
    left = current.standing.rolled_back_from if current else None
    if named and named != current and named.name != left:
        if named not in earlier:
            raise BadInputError(f"{named.name} is not among those to roll back to. Promote it without --rollback.")
        return named
    if current and left:
        return current  # It has been done. A command that is run twice must not go back twice.
    if not earlier:
        raise EngineNotFoundError(f"There is no earlier engine of {slot}. Was it pruned?")
    return earlier[0]


def _waiting(model: str, candidates: list[Entry], entries: list[Entry]) -> Entry:
    """Only the newest: promoting a model must not release an older engine because this week's was held back."""
    newest = max(candidates, key=lambda entry: (entry.created, entry.held_back, entry.standing.revision))
    if is_waiting(entries, newest) or newest == current_of(entries, newest.slot):
        return newest
    why = f"is held back, as {why_held(newest.standing)}" if newest.held_back else "was replaced by hand"
    if newest.standing.held in (Hold.MANUAL, Hold.PINNED):
        why = "was checked against an engine that is no longer current"
    found = f" {regression_note(newest.spec.comparison)}." if newest.spec.comparison else ""
    raise BadInputError(
        f"{model} is a model whose newest engine {why}.{found} "
        f"To make it current all the same: enginetune catalog promote {newest.name}"
    )
