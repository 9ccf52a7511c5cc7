"""Removes the engines that a person names."""

from enginetune.api.catalog import Entry
from enginetune.api.errors import BadInputError
from enginetune.api.messages import redact
from enginetune.catalog.base import Catalog, of_model, unknown
from enginetune.catalog.files import store_of
from enginetune.catalog.prune import Removal, remove_engine
from enginetune.catalog.rules.succession import by_slot, current_names, retirement

_FEWEST_DIGITS = 8


def delete(choice: str, entries: list[Entry], catalog: Catalog, *, force: bool) -> list[Removal]:
    """`choice` names an engine, a version of a model, or a model with all its engines."""
    chosen = [entry for entry in entries if entry.name == choice] or of_model(entries, choice)
    if not chosen:
        raise unknown(choice, entries, catalog)
    if choice.startswith("sha256:") and len(choice.removeprefix("sha256:")) < _FEWEST_DIGITS:
        raise BadInputError(f"To delete by a digest, give at least {_FEWEST_DIGITS} of its digits.")
    if len(models := sorted({entry.slot.model for entry in chosen})) > 1:
        raise BadInputError(f"{choice} stands for the models {', '.join(models)}. Name one of them.")
    if len(namespaces := sorted({entry.slot.namespace for entry in chosen})) > 1:
        raise BadInputError(f"The namespaces {', '.join(namespaces)} each have {choice}. Choose one with --namespace.")
    if theirs := [entry.name for entry in chosen if not catalog.manages(entry)]:
        raise BadInputError(f"{theirs[0]} belongs to a cluster that shares {catalog}. Delete it with --cluster.")
    currents = current_names(entries)
    if not force and (serving := [entry.name for entry in chosen if entry.name in currents]):
        raise BadInputError(f"{serving[0]} is current. Promote another engine first, or add --force.")
    slots, removals = by_slot(entries), []
    for slot, leaving in by_slot(chosen).items():
        catalog.change(retirement(slots[slot], leaving))
    # The current one goes last, so that none of the others is current in between.
    for entry in sorted(chosen, key=lambda entry: entry.name in currents):
        if uri := store_of(entry):
            with catalog.connect(uri) as store:
                removals.append(remove_engine(catalog, store, entry))
        else:
            catalog.remove(entry)
            removals.append(Removal(kind="engine", name=entry.name, uri=redact(entry.spec.uri), bytes=0))
    return removals
