"""The catalog of a store, such as the output folder of `enginetune tune`."""

from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import filelock

from enginetune.api.catalog import Entry, PromotionState
from enginetune.api.engine import ENGINE_FILE, Comparison
from enginetune.api.errors import BadInputError, InvalidEngineError
from enginetune.api.messages import redact
from enginetune.catalog.base import engine_prefix
from enginetune.catalog.files import check_whole
from enginetune.catalog.rules.admission import admission
from enginetune.runtime.stored import RETRY_TIMEOUT_SECONDS, catalog_spec, parse_record
from enginetune.store.objects import Store, bytes_digest

LOCAL_UID = "local"


def scratch_folder(store: Path, namespace: str, job: str) -> Path:
    """While a job runs on this machine, it holds the lock that has this name and `.lock`."""
    return store / "scratch" / f"{namespace}.{job[:150]}"


class StoreCatalog:
    """The catalog that the engines in a folder or a bucket make up."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.problems: list[str] = []

    def __str__(self) -> str:
        return str(self._store.folder or redact(self._store.uri))

    def entries(self, namespace: str | None = None, model: str | None = None) -> list[Entry]:
        entries, self.problems = [], []
        for key in self._store.sizes("engines"):
            match key.split("/"):
                case [_, owner, name, file] if file == ENGINE_FILE and namespace in (None, owner):
                    try:
                        entries.append(self._entry(owner, name))
                    except InvalidEngineError as error:
                        self.problems.append(str(error))
        return entries

    def managed(self, namespace: str) -> list[Entry]:
        return [entry for entry in self.entries(namespace) if self.manages(entry)]

    def admit(self, namespace: str, name: str, *, promote: bool = True) -> tuple[Entry, Comparison | None]:
        """Put a published engine through the regression check, unless it has been.

        Also gives the comparison that decided, if the current engine has changed since the one in its record.
        """
        with self.locked():
            entry = self._entry(namespace, name)
            if self.manages(entry):
                return entry, None
            recorded = entry.spec.comparison
            standing, found = admission(self.managed(namespace), entry.spec, recorded, promote=promote, work=entry.work)
            entry = entry.replace(standing=standing, spec=entry.spec.replace(comparison=found))
            self.add(entry)
        return entry, None if found == recorded else found

    def check_promotable(self, entry: Entry) -> None:
        if not (self._store.folder or self.manages(entry)):
            raise BadInputError(f"{entry.name} belongs to a cluster that shares {self}. Promote it with --cluster.")
        check_whole(self._store, entry)

    def add(self, entry: Entry) -> None:
        """A record cannot change, so the comparison that admitted it here is kept beside it."""
        if entry.spec.comparison:
            self._store.put_record(_check_key(entry.slot.namespace, entry.name), entry.spec.comparison)
        self.change([(entry, entry.standing)])

    def change(self, changes: list[tuple[Entry, PromotionState]]) -> None:
        for entry, standing in changes:
            self._store.put_record(_state_key(entry.slot.namespace, entry.name), standing)

    def remove(self, entry: Entry) -> None:
        namespace = entry.slot.namespace
        self._store.delete(f"{engine_prefix(namespace, entry.name)}/{ENGINE_FILE}")
        self._store.delete(_state_key(namespace, entry.name), _check_key(namespace, entry.name))

    def locked(self) -> AbstractContextManager[object]:
        folder = self._store.folder
        return filelock.FileLock(folder / "scratch" / "catalog.lock") if folder else nullcontext()

    def connect(self, uri: str) -> AbstractContextManager[Store]:
        return nullcontext(Store(uri, retry_timeout=RETRY_TIMEOUT_SECONDS))

    def stores(self) -> list[str]:
        return [self._store.uri]

    def manages(self, entry: Entry) -> bool:
        return self._store.get(_state_key(entry.slot.namespace, entry.name)) is not None

    def wanted_engines(self) -> set[str]:
        return set()

    def is_running(self, namespace: str, job: str, uid: str) -> bool:
        return self.in_use(namespace, job, uid)

    def in_use(self, namespace: str, job: str, uid: str) -> bool:
        if uid != LOCAL_UID:
            return True  # Only its cluster knows.
        if not self._store.folder:
            return False
        try:
            with filelock.FileLock(f"{scratch_folder(self._store.folder, namespace, job)}.lock", timeout=0):
                return False
        except filelock.Timeout:
            return True

    def _entry(self, namespace: str, name: str) -> Entry:
        prefix = engine_prefix(namespace, name)
        uri, content = self._store.uri_of(prefix), self._store.get(f"{prefix}/{ENGINE_FILE}") or b""
        record = parse_record(content, redact(uri))
        # Its place counts, so that a record cannot put itself into another namespace.
        record = record.replace(source=record.source.replace(namespace=namespace))
        standing = PromotionState(regressed=bool(record.comparison and record.comparison.regressed))
        if stored := self._store.get(key := _state_key(namespace, name)):
            try:
                standing = PromotionState.model_validate_json(stored, extra="ignore")
            except ValueError:
                raise InvalidEngineError(
                    f"{key} in {self} is damaged. Delete it, and promote the engine that is to be current."
                ) from None
        spec = catalog_spec(record, uri, bytes_digest(content))
        if check := self._store.get(_check_key(namespace, name)):
            with suppress(ValueError):  # The record's own comparison stands in for a damaged one.
                spec = spec.replace(comparison=Comparison.model_validate_json(check, extra="ignore"))
        return Entry(name=name, created=record.created, spec=spec, standing=standing, work=record.work)


def _state_key(namespace: str, name: str) -> str:
    return f"catalog/{namespace}/{name}.json"


def _check_key(namespace: str, name: str) -> str:
    return f"catalog/{namespace}/checks/{name}.json"
