"""Removes the engines that are not in use, and what abandoned jobs have left in the stores."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal

from enginetune.api.base import Record
from enginetune.api.catalog import Entry, Slot
from enginetune.api.engine import Hold
from enginetune.api.errors import EnginetuneError
from enginetune.api.messages import redact
from enginetune.catalog import ownership
from enginetune.catalog.base import Catalog, engine_prefix, of_model
from enginetune.catalog.files import store_of
from enginetune.catalog.rules.admission import is_waiting
from enginetune.catalog.rules.succession import by_slot, current_of, earlier_engines, retired_in, retirement
from enginetune.runtime.stored import TRIALS_FILE
from enginetune.store.objects import Listed, Store

Kind = Literal["engine", "study", "prepared", "model", "unfinished", "cache"]
# A cache is to serve next week's job, and the one after that.
_CACHE_LIFETIME = timedelta(days=30)
# A person may yet want an engine that is held back for one of these.
_UNDECIDED = (Hold.MANUAL, Hold.PINNED, Hold.INCONCLUSIVE, Hold.NOT_COMPARED)


class Removal(Record):
    """One thing that a prune removes, and its size."""

    kind: Kind
    name: str
    uri: str
    bytes: int


@dataclass(frozen=True)
class Pruning:
    """One prune of a catalog, with its settings."""

    catalog: Catalog
    namespace: str | None = None
    model: str | None = None
    """With a model, only its engines go."""
    keep: int = 1
    """How many engines of each slot stay to roll back to."""
    idle: timedelta = timedelta(days=1)
    dry_run: bool = False
    sweep: tuple[str, ...] = ()
    """Stores to clear of abandoned work besides the catalog's own. Any other may be a tenant's."""
    target: str | None = None
    """With a target, only its engines go."""
    may_go: Callable[[Entry], bool] = lambda _: True
    """Narrows the engines further."""
    keep_for: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """In place of `keep`, by namespace and model."""

    def run(self) -> tuple[list[Removal], list[str]]:
        """What went or would go, and the stores that could not be pruned."""
        removals: list[Removal] = []
        with self.catalog.locked():
            entries = self.catalog.entries(self.namespace)
            unwanted = self._unwanted(entries)
            problems = [f"{e.name} is kept, as its URI is not that of its name." for e in unwanted if not store_of(e)]
            for slot, leaving in by_slot(filter(store_of, unwanted)).items():
                if not self.dry_run:
                    self.catalog.change(retirement(self._of_slot(entries, slot), leaving))
            for uri in dict.fromkeys(filter(None, map(store_of, unwanted))):
                here = [entry for entry in unwanted if store_of(entry) == uri]
                problems += self._in_store(uri, removals, functools.partial(self._remove_engines, here))
        swept = [] if self.model or self.target else [*self.catalog.stores(), *(uri.rstrip("/") for uri in self.sweep)]
        for uri in dict.fromkeys(swept):
            problems += self._in_store(uri, removals, self._sweep)
        return removals, list(dict.fromkeys(problems))

    def _in_store(self, uri: str, removals: list[Removal], work: Callable[[Store], Iterator[Removal]]) -> list[str]:
        try:
            with self.catalog.connect(uri) as store:
                for removal in work(store):
                    removals.append(removal)
        except EnginetuneError as error:
            return [str(error)]
        return []

    def _of_slot(self, entries: list[Entry], slot: Slot) -> list[Entry]:
        return [entry for entry in entries if entry.slot == slot and self.catalog.manages(entry)]

    def _unwanted(self, entries: list[Entry]) -> list[Entry]:
        chosen = {entry.name for entry in (of_model(entries, self.model) if self.model else entries)}
        return [
            entry
            for slot, group in by_slot(entries).items()
            if self.target in (None, slot.target)
            for entry in self._unused(group, slot)
            if entry.name in chosen and self.catalog.manages(entry) and self.may_go(entry)
        ]

    def _unused(self, group: list[Entry], slot: Slot) -> list[Entry]:
        current, newest = current_of(group, slot), max(group, key=lambda entry: (entry.created, entry.held_back))
        kept = [
            current,
            *earlier_engines(group, slot)[: self.keep_for.get(slot[:2], self.keep)],
            *(e for e in group if e.standing.pinned),
        ]
        if newest.standing.held in _UNDECIDED:
            kept.append(newest)
        kept.append(max((e for e in group if is_waiting(group, e)), key=lambda entry: entry.created, default=None))
        # Its job has come back for it after one prune. Without it, that job would be tuned again after every other.
        retired = set(retired_in(group))
        kept += [entry for entry in group if entry.work in retired and entry.name in self._wanted]
        return sorted((entry for entry in group if entry not in kept), key=lambda entry: entry.held_back)

    @functools.cached_property
    def _wanted(self) -> set[str]:
        return self.catalog.wanted_engines()

    def _remove_engines(self, unwanted: list[Entry], store: Store) -> Iterator[Removal]:
        return (remove_engine(self.catalog, store, entry, dry_run=self.dry_run) for entry in unwanted)

    def _sweep(self, store: Store) -> Iterator[Removal]:
        # The models first: a job names its model before it stores it, so each one listed has its users in `jobs`.
        models, jobs = ownership.shared_models(store, self.namespace), ownership.job_folders(store, self.namespace)
        for prefix, files in ownership.unfinished_engines(store, self.namespace, jobs).items():
            if self._is_idle(files):
                yield _remove(store, "unfinished", prefix.rpartition("/")[2], prefix, files, self.dry_run)
        for prefix, files in jobs.items():
            _, namespace, job, uid = prefix.split("/")
            if not self._is_idle(files) or self.catalog.is_running(namespace, job, uid):
                for used in ownership.models_used_by(store, prefix, files):
                    models.pop(used, None)
            elif not self.catalog.in_use(namespace, job, uid):
                yield _remove(store, "study", f"{namespace}/{job}", prefix, files, self.dry_run)
            elif prepared := ownership.prepared_files(prefix, files):
                yield _remove(store, "prepared", f"{namespace}/{job}", f"{prefix}/prepared", prepared, self.dry_run)
        for prefix, files in models.items():
            if self._is_idle(files) and set(files) <= set(store.listing(prefix)):  # No job has touched it since.
                yield _remove(store, "model", prefix.removeprefix("models/"), prefix, files, self.dry_run)
        now, lifetime = datetime.now(UTC), max(self.idle, _CACHE_LIFETIME)
        for prefix, files in ({} if self.namespace else ownership.cache_folders(store)).items():
            if old := [file for file in files if now - file.modified >= lifetime]:
                yield _remove(store, "cache", prefix.removeprefix("caches/"), prefix, old, self.dry_run)

    def _is_idle(self, files: list[Listed]) -> bool:
        return datetime.now(UTC) - max(file.modified for file in files) >= self.idle


def remove_engine(catalog: Catalog, store: Store, entry: Entry, *, dry_run: bool = False) -> Removal:
    """Take an engine out of its catalog, and its files out of their store."""
    files = ownership.engine_files(store, entry)
    if not dry_run:
        catalog.remove(entry)  # First, so that nothing names files that are gone, and one just promoted stays.
    return _remove(store, "engine", entry.name, engine_prefix(entry.slot.namespace, entry.name), files, dry_run)


def _remove(store: Store, kind: Kind, name: str, prefix: str, files: list[Listed], dry_run: bool) -> Removal:
    if not dry_run:
        store.delete(*sorted((file.key for file in files), key=_deletion_order))
    return Removal(kind=kind, name=name, uri=redact(store.uri_of(prefix)), bytes=sum(file.size for file in files))


def _deletion_order(key: str) -> tuple[bool, bool]:
    """What marks a folder as whole goes first. What shows that it is ours goes last, so that a second try can go on."""
    is_proof = key.endswith((TRIALS_FILE, ownership.MODEL_MARK)) or key.split("/")[-2] == "runs"
    return is_proof, not key.endswith(".links.json" if is_proof else ".json")
