"""Takes engines out of a catalog, and their files out of a store: for `catalog delete`, and for a prune."""

from collections.abc import Iterator
from typing import Literal

from enginetune.api.base import Record
from enginetune.api.catalog import Entry
from enginetune.api.engine import ENGINE_FILE
from enginetune.api.errors import BadInputError, DiskFullError
from enginetune.api.messages import argument, redact
from enginetune.catalog import ownership
from enginetune.catalog.base import Catalog
from enginetune.catalog.files import prefix_of, store_of
from enginetune.catalog.leases import is_served
from enginetune.catalog.rules.listing import Damage, Listing
from enginetune.catalog.rules.succession import Changes, by_slot, current_of, retirement
from enginetune.store import layout
from enginetune.store.objects import Listed, Store

Kind = Literal["engine", "study", "prepared", "model", "unfinished", "cache"]

_FEWEST_DIGITS = 8
_BY_NAMESPACE = "Choose one with " + argument("namespace") + "."
_BY_FORCE = "use " + argument("force") + "."


class Removal(Record):
    """One thing that was removed, and its size."""

    kind: Kind
    name: str
    uri: str
    bytes: int


def delete(choice: str, listing: Listing, catalog: Catalog, *, force: bool) -> Iterator[Removal]:
    """Removes the engines that a person names: one engine, a version of a model, or a model with all its engines."""
    named = [entry for entry in listing.entries if entry.name == choice]
    if not named and (damaged := [each for each in listing.damage if each.name == choice]):
        _check_one("namespaces", {each.namespace for each in damaged}, choice, _BY_NAMESPACE)
        if not force:
            raise BadInputError(
                f"{choice} is damaged, and may be current. With " + argument("force") + " the one before it takes over."
            )
        yield _discard(damaged[0], listing, catalog)
        return
    chosen = named or listing.of_model(choice)
    if choice.startswith("sha256:") and len(choice.removeprefix("sha256:")) < _FEWEST_DIGITS:
        raise BadInputError(f"To delete by a digest, give at least {_FEWEST_DIGITS} of its digits.")
    _check_one("models", {entry.slot.model for entry in chosen}, choice, "Name one of them.")
    _check_one("namespaces", {entry.slot.namespace for entry in chosen}, choice, _BY_NAMESPACE)
    groups, currents = {slot: listing.of_slot(slot) for slot in by_slot(chosen)}, listing.currents
    for entry in () if force else chosen:
        _check_unused(entry, currents, catalog)
    for slot, leaving in by_slot(chosen).items():
        changes = retirement(groups[slot], leaving)
        # The current one goes last, so that none of the others is current in between.
        for entry in sorted(leaving, key=lambda entry: entry.name in currents):
            if uri := store_of(entry):
                with catalog.connect(uri) as store:
                    yield remove_engine(catalog, store, entry, changes)
            else:
                catalog.change(changes)
                catalog.remove(entry)
                yield Removal(kind="engine", name=entry.name, uri=redact(entry.spec.uri), bytes=0)
            changes = []


def remove_engine(catalog: Catalog, store: Store, entry: Entry, changes: Changes, *, dry_run: bool = False) -> Removal:
    """Removes an engine with its files. `changes` let the engines that stay remember this one."""

    def take_out() -> None:
        catalog.change(changes)
        catalog.remove(entry)

    files = ownership.engine_files(store, entry)
    if not dry_run:
        try:
            take_out()  # This comes first, so that nothing names files that are gone, and one just promoted stays.
        except DiskFullError:
            store.delete(*(file.key for file in files if not file.key.endswith(f"/{ENGINE_FILE}")))
            take_out()
        store.delete(*store.sizes(layout.LEASE.listing(namespace=entry.slot.namespace, name=entry.name)))
    return remove_files(store, "engine", entry.name, prefix_of(entry), files, dry_run=dry_run)


def remove_files(store: Store, kind: Kind, name: str, prefix: str, files: list[Listed], *, dry_run: bool) -> Removal:
    if not dry_run:
        store.delete(*sorted((file.key for file in files), key=ownership.deletion_order))
    return Removal(kind=kind, name=name, uri=redact(store.uri_of(prefix)), bytes=sum(file.size for file in files))


def _discard(damage: Damage, listing: Listing, catalog: Catalog) -> Removal:
    """Removes a damaged engine. The engine that takes over goes on remembering those that the damaged one did."""
    group = [entry for entry in listing.entries if damage.target and damage.is_in(entry.slot)]
    if damage.state and damage.state.retired and group and (keeper := current_of(group, group[0].slot)):
        retired = list(dict.fromkeys([*damage.state.retired, *(keeper.state.retired or ())]))
        catalog.change([(keeper, keeper.state.replace(retired=retired))])
    catalog.discard(damage)
    return Removal(kind="engine", name=damage.name, uri=listing.where, bytes=0)


def _check_one(kind: str, names: set[str], choice: str, advice: str) -> None:
    if len(names) > 1:
        raise BadInputError(f"{choice} stands for engines of the {kind} {', '.join(sorted(names))}. " + advice)


def _check_unused(entry: Entry, currents: set[str], catalog: Catalog) -> None:
    if entry.name in currents:
        raise BadInputError(f"{entry.name} is current. Promote another engine first, or " + _BY_FORCE)
    if uri := store_of(entry):
        with catalog.connect(uri) as store:
            if is_served(store, entry):
                raise BadInputError(f"A server is running {entry.name}. Stop it first, or " + _BY_FORCE)
