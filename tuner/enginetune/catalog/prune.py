"""Removes engines with their files: those that a person names, or the unused ones and what abandoned jobs have left."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal

from enginetune.api.base import Record
from enginetune.api.catalog import Entry
from enginetune.api.engine import ENGINE_FILE, Hold
from enginetune.api.errors import BadInputError, DiskFullError, EnginetuneError, InvalidEngineError
from enginetune.api.messages import argument, redact
from enginetune.catalog import ownership
from enginetune.catalog.base import CatalogBackend
from enginetune.catalog.cluster import with_tenants
from enginetune.catalog.files import prefix_of, store_of, verified
from enginetune.catalog.leases import is_served
from enginetune.catalog.rules.admission import is_waiting
from enginetune.catalog.rules.listing import Damage, Listing
from enginetune.catalog.rules.succession import Changes, by_slot, current_of, earlier_engines, retired_in, retirement
from enginetune.store import layout
from enginetune.store.objects import Listed, Store

Kind = Literal["engine", "study", "prepared", "model", "unfinished", "cache", "folder"]

_FEWEST_DIGITS = 8
_BY_NAMESPACE = "Choose one with " + argument("namespace") + "."
_BY_FORCE = "use " + argument("force") + "."


class Removal(Record):
    """One thing that was removed, and its size."""

    kind: Kind
    name: str
    uri: str
    bytes: int


def delete(choice: str, listing: Listing, catalog: CatalogBackend, *, force: bool) -> Iterator[Removal]:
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


def remove_engine(
    catalog: CatalogBackend, store: Store, entry: Entry, changes: Changes, *, dry_run: bool = False
) -> Removal:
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


def _discard(damage: Damage, listing: Listing, catalog: CatalogBackend) -> Removal:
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


def _check_unused(entry: Entry, currents: set[str], catalog: CatalogBackend) -> None:
    if entry.name in currents:
        raise BadInputError(f"{entry.name} is current. Promote another engine first, or " + _BY_FORCE)
    if uri := store_of(entry):
        with catalog.connect(uri) as store:
            if is_served(store, entry):
                raise BadInputError(f"A server is running {entry.name}. Stop it first, or " + _BY_FORCE)


# A cache is to serve next week's job, and the one after that.
_CACHE_LIFETIME = timedelta(days=30)
# No publish takes this long, so a state file that is still without its engine will never get one.
_LONGEST_PUBLISH = timedelta(days=1)
# A person may yet want an engine that is held back for one of these.
_UNDECIDED = (Hold.MANUAL, Hold.PINNED, Hold.INCONCLUSIVE, Hold.NOT_COMPARED, Hold.UNCHECKED, Hold.NOT_ADMITTED)

_Findings = Iterator[Removal | str]
"""What was removed, and why anything else could not be."""


@dataclass(frozen=True)
class Pruning:
    """One prune of a catalog, with its settings."""

    catalog: CatalogBackend
    namespace: str | None = None
    model: str | None = None
    """The only model whose engines may go, if there is one."""
    keep: int = 1
    """How many engines of each slot stay to roll back to."""
    untouched: timedelta = timedelta(days=1)
    """How long a study or a model must have been left alone to go."""
    dry_run: bool = False
    sweep: tuple[str, ...] = ()
    """The stores to clear of abandoned files besides the catalog's own. Any other may be a tenant's."""
    target: str | None = None
    """The only target whose engines may go, if there is one."""
    may_go: Callable[[Entry], bool] = lambda _: True
    """Narrows the engines further."""
    keep_for: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """Replaces `keep`, by namespace and model."""

    def run(self) -> tuple[list[Removal], list[str]]:
        """Returns what went or would go, and why anything else could not."""
        with self.catalog.locked():
            listing = self.catalog.read(self.namespace)
            found = list(self._engines(listing.narrowed(self.target)))
        if not (self.model or self.target):
            swept = self.catalog.stores(self.namespace)
            for uri in self.sweep:
                try:
                    swept += with_tenants(self.catalog, uri.rstrip("/"), self.namespace)
                except EnginetuneError as error:
                    found.append(str(error))
            for uri in dict.fromkeys(swept):
                found += self._in_store(uri, functools.partial(self._sweep, listing))
        problems = dict.fromkeys(each for each in found if isinstance(each, str))
        return [each for each in found if isinstance(each, Removal)], list(problems)

    def _in_store(self, uri: str, clear: Callable[[Store], _Findings]) -> _Findings:
        try:
            with self.catalog.connect(uri) as store:
                yield from clear(store)
        except EnginetuneError as error:
            yield str(error)

    def _engines(self, listing: Listing) -> _Findings:
        chosen = listing.matching(self.model) if self.model else listing.entries
        slots, names = by_slot(chosen), {entry.name for entry in chosen}
        yield from (each.message for each in listing.damage_of(self.model))
        groups = [listing.of_slot(slot) for slot in slots if not listing.damage_in(slot)]
        unwanted = [entry for group in groups for entry in self._unused(group) if entry.name in names]
        yield from (f"{e.name} is kept, as its URI is not that of its name." for e in unwanted if not store_of(e))
        for uri in dict.fromkeys(filter(None, map(store_of, unwanted))):
            yield from self._in_store(uri, functools.partial(self._remove_engines, uri, listing, unwanted))

    def _unused(self, group: list[Entry]) -> list[Entry]:
        slot, newest = group[0].slot, max(group, key=lambda entry: (entry.created, entry.held_back))
        current, earlier = current_of(group, slot), earlier_engines(group, slot)
        kept = [current, *earlier[: self.keep_for.get(slot[:2], self.keep)], *(e for e in group if e.state.pinned)]
        # The files of a current engine in another store are not checked, so the one before it stays.
        kept += [entry for entry in earlier[:1] if current and store_of(entry) != store_of(current)]
        if newest.state.held in _UNDECIDED:
            kept.append(newest)
        kept.append(max((e for e in group if is_waiting(group, e)), key=lambda entry: entry.created, default=None))
        # This engine was pruned once, and its job then tuned it again. It would do so after every prune.
        retired = set(retired_in(group))
        kept += [entry for entry in group if entry.reuse_key in retired and entry.name in self._wanted]
        kept += [entry for entry in group if not entry.state.is_admitted and self._is_publishing(entry)]
        return sorted((e for e in group if e not in kept and self.may_go(e)), key=lambda entry: entry.held_back)

    @functools.cached_property
    def _wanted(self) -> set[str]:
        return self.catalog.wanted_engines()

    def _is_publishing(self, entry: Entry) -> bool:
        return self.catalog.is_running(entry.slot.namespace, entry.spec.source.job, layout.LOCAL_UID)

    def _remove_engines(self, uri: str, listing: Listing, unwanted: list[Entry], store: Store) -> _Findings:
        here = by_slot(entry for entry in unwanted if store_of(entry) == uri and not is_served(store, entry))
        for slot, leaving in here.items():
            try:
                if (current := listing.current(slot)) and store_of(current) == uri:
                    verified(store, prefix_of(current), current.spec.digest)
            except InvalidEngineError as error:
                yield f"The other engines of {slot} are kept, as the current one is damaged. {error}"
                continue
            elsewhere = [entry for entry in unwanted if entry.slot == slot and store_of(entry) not in (uri, None)]
            changes = retirement(listing.of_slot(slot), [*leaving, *elsewhere])
            for entry in leaving:
                yield remove_engine(self.catalog, store, entry, changes, dry_run=self.dry_run)
                changes = []

    def _sweep(self, listing: Listing, store: Store) -> _Findings:
        remove = functools.partial(remove_files, store, dry_run=self.dry_run)
        # The models first: a job names its model before it stores it, so each one listed has its users in `jobs`.
        models, jobs = ownership.shared_models(store, self.namespace), ownership.job_folders(store, self.namespace)
        # An engine of the catalog that has lost its record looks like one whose publishing was cut short.
        known = {prefix_of(entry) for entry in listing.entries}
        known |= {layout.ENGINE(namespace=each.namespace, name=each.name) for each in listing.damage}
        for prefix, files in ownership.unfinished_engines(store, self.namespace, jobs).items():
            if prefix not in known and self._is_abandoned(files):
                yield remove("unfinished", prefix.rpartition("/")[2], prefix, files)
        for prefix, file in ownership.lone_states(store, self.namespace).items():
            if prefix not in known and not self.dry_run and self._is_abandoned([file], _LONGEST_PUBLISH):
                store.delete(file.key)
        for prefix, files in jobs.items():
            job = layout.JOB.parse(prefix) or {}
            name = f"{job['namespace']}/{job['job']}"
            if not self._is_abandoned(files) or self.catalog.is_running(**job):
                for used in ownership.models_used_by(store, job["namespace"], files):
                    models.pop(used, None)
            elif not self.catalog.needs_study(**job):
                yield remove("study", name, prefix, files)
            elif prepared := ownership.prepared_files(files):
                yield remove("prepared", name, layout.PREPARED.listing(**job), prepared)
        for prefix, files in models.items():
            if self._is_abandoned(files) and set(files) <= set(store.listing(prefix)):  # No job has touched it since.
                yield remove("model", prefix.partition("/")[2], prefix, files)
        for prefix, files in ({} if self.namespace else ownership.cache_folders(store)).items():
            if old := [file for file in files if self._is_abandoned([file], _CACHE_LIFETIME)]:
                yield remove(
                    "cache", prefix if layout.TENANT_CACHE.parse(prefix) else prefix.partition("/")[2], prefix, old
                )

    def _is_abandoned(self, files: list[Listed], at_least: timedelta = timedelta()) -> bool:
        return datetime.now(UTC) - max(file.modified for file in files) >= max(self.untouched, at_least)
