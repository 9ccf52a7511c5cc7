"""Removes the engines that are not in use, and what abandoned jobs have left in the stores."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from enginetune.api.base import Record
from enginetune.api.catalog import Entry, by_slot, succession
from enginetune.api.engine import ENGINE_FILE
from enginetune.api.errors import EnginetuneError
from enginetune.api.redact import redact
from enginetune.catalog.base import Catalog, engine_prefix, of_model
from enginetune.store.objects import Listed, Store


class Removal(Record):
    kind: Literal["engine", "study", "unfinished"]
    name: str
    uri: str
    bytes: int


@dataclass(frozen=True)
class Pruning:
    catalog: Catalog
    namespace: str | None = None
    model: str | None = None
    """With a model, only its engines go."""
    keep: int = 0
    """Of each slot, besides its current and pinned engines."""
    idle: timedelta = timedelta(days=1)
    dry_run: bool = False

    def run(self) -> tuple[list[Removal], list[str]]:
        """What went or would go, and the stores that could not be pruned."""
        entries = self.catalog.entries(self.namespace)
        unwanted = self._unwanted(of_model(entries, self.model) if self.model else entries, entries)
        removals: list[Removal] = []
        problems = [
            f"{entry.name} is kept, as its URI is not that of its name." for entry in unwanted if not _store_of(entry)
        ]
        for uri in dict.fromkeys(filter(None, [*map(_store_of, entries), *self.catalog.stores()])):
            try:
                with self.catalog.connect(uri) as store:
                    for removal in self._prune(store, [entry for entry in unwanted if _store_of(entry) == uri]):
                        removals.append(removal)
            except EnginetuneError as error:
                problems.append(str(error))
        return removals, problems

    def _unwanted(self, chosen: list[Entry], entries: list[Entry]) -> list[Entry]:
        unwanted = []
        for slot, group in by_slot(entries).items():
            line = succession(group, slot)
            held_back = sorted((e for e in group if e not in line), key=lambda entry: entry.created, reverse=True)
            others = [entry for entry in (*line[1:], *held_back) if not entry.standing.pinned]
            unwanted += [entry for entry in others[self.keep :] if entry in chosen and self.catalog.manages(entry)]
        return unwanted

    def _prune(self, store: Store, unwanted: list[Entry]) -> Iterator[Removal]:
        engines = _folders(store, "engines", 3)
        for entry in unwanted:
            prefix = engine_prefix(entry.slot.namespace, entry.name)
            if not self.dry_run:
                # First, so that nothing names files that are gone, and an engine that was just promoted stays.
                self.catalog.remove(entry)
            yield self._remove(store, "engine", entry.name, prefix, engines.pop(prefix, []))
        if self.model:
            return
        for prefix, files in engines.items():
            if all(file.key != f"{prefix}/{ENGINE_FILE}" for file in files) and self._is_idle(prefix, files):
                yield self._remove(store, "unfinished", prefix.rpartition("/")[2], prefix, files)
        for prefix, files in _folders(store, "jobs", 4).items():
            _, namespace, job, uid = prefix.split("/")
            if self._is_idle(prefix, files) and not self.catalog.in_use(namespace, job, uid):
                yield self._remove(store, "study", f"{namespace}/{job}", prefix, files)

    def _is_idle(self, prefix: str, files: list[Listed]) -> bool:
        in_scope = self.namespace in (None, prefix.split("/")[1])
        return in_scope and datetime.now(UTC) - max(file.modified for file in files) >= self.idle

    def _remove(
        self, store: Store, kind: Literal["engine", "study", "unfinished"], name: str, prefix: str, files: list[Listed]
    ) -> Removal:
        if not self.dry_run:
            # The files that mark a folder as whole go first.
            store.delete(*sorted((file.key for file in files), key=lambda key: not key.endswith(".json")))
        return Removal(kind=kind, name=name, uri=redact(store.uri_of(prefix)), bytes=sum(file.size for file in files))


def _store_of(entry: Entry) -> str | None:
    """An Engine's URI is its pod's word. It counts only if it is the place of that namespace and that name."""
    suffix = f"/{engine_prefix(entry.slot.namespace, entry.name)}"
    return entry.spec.uri.removesuffix(suffix) if entry.spec.uri.endswith(suffix) else None


def _folders(store: Store, top: str, depth: int) -> dict[str, list[Listed]]:
    folders = defaultdict(list)
    for file in store.listing(top):
        if len(parts := file.key.split("/")) > depth:
            folders["/".join(parts[:depth])].append(file)
    return dict(folders)
