"""The catalog of a store, such as the output folder of `enginetune tune`.

Each engine has a record and a state file, and each of the two vouches for the other. The state is written before the
record and deleted after it, so an engine that lacks either has lost a file, and was not just cut short.
"""

import json
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Self

import filelock

from enginetune.api.base import Record, fingerprint
from enginetune.api.catalog import NOT_ADMITTED, UNKNOWN, Entry, PromotionState
from enginetune.api.engine import Comparison
from enginetune.api.errors import InvalidEngineError
from enginetune.api.messages import redact
from enginetune.catalog.rules.listing import Damage, Listing, lost_state
from enginetune.catalog.rules.succession import Changes
from enginetune.runtime.stored import RETRY_TIMEOUT_SECONDS, catalog_spec, is_engine_file, parse_record
from enginetune.store import layout
from enginetune.store.objects import Listed, Store, bytes_digest

_READS = 5
_LONGEST_JOB_NAME = 150


def job_scratch(store: Path, namespace: str, job: str) -> tuple[Path, filelock.BaseFileLock]:
    """Returns the scratch folder of a job on this machine, and the lock that the job holds while it runs."""
    parts = {"namespace": namespace, "job": job[:_LONGEST_JOB_NAME]}
    return store / layout.SCRATCH(**parts), filelock.FileLock(store / layout.JOB_LOCK(**parts), timeout=0)


class _Seal(Record):
    """The part of a state file that ties it to its engine. Releases up to 0.2.0 wrote none."""

    model: str
    target: str
    digest: str
    """The digest of the engine's record."""
    lineage: str | None = None
    comparison: Comparison | None = None
    """The comparison that decided the state. The record cannot change, so it may have an earlier one."""


class _StateFile(PromotionState):
    """The content of an engine's state file, but for the checksum that covers it."""

    seal: _Seal | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Raises ValueError for a damaged file."""
        document = json.loads(content)
        if isinstance(document, dict) and (checksum := document.pop("checksum", None)):
            if checksum != fingerprint(document):
                raise ValueError("wrong checksum")
            return cls.model_validate(document, extra="ignore")
        found = cls.model_validate(document)
        if found.seal or not found.is_decided:
            raise ValueError("incomplete")
        return found

    @staticmethod
    def content_for(entry: Entry) -> bytes:
        model, spec = entry.slot, entry.spec
        seal = _Seal(
            model=model.model,
            target=model.target,
            digest=spec.digest,
            lineage=entry.lineage,
            comparison=spec.comparison,
        )
        document = entry.state.to_wire() | {"seal": seal.to_wire()}
        return json.dumps(document | {"checksum": fingerprint(document)}, indent=1).encode()

    @property
    def state(self) -> PromotionState:
        return PromotionState(**{field: getattr(self, field) for field in PromotionState.model_fields})


def is_announcement(content: bytes | None) -> bool:
    """True for the state file of an engine that is being published or removed."""
    with suppress(ValueError):
        return not _StateFile.parse(content or b"").is_admitted
    return False


class StoreCatalog:
    """The catalog that the engines in a folder or a bucket make up."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsealed: dict[tuple[str, str], Entry] = {}
        """The engines whose state files had no seal when they were last read."""

    def __str__(self) -> str:
        return str(self._store.folder or redact(self._store.uri))

    def read(self, namespace: str | None = None, model: str | None = None) -> Listing:
        """Lists the engines. Another process may be changing several files, so this reads until it sees no change."""
        files = self._files(namespace)
        for _ in range(_READS):
            self._unsealed = {}
            found = [each for place in sorted({place for place, _ in files}) for each in self._read_engine(*place)]
            if files == (files := self._files(namespace)):
                break
        entries = [each for each in found if isinstance(each, Entry)]
        return Listing(entries, [each for each in found if isinstance(each, Damage)], str(self))

    def locked(self) -> AbstractContextManager[object]:
        folder = self._store.folder
        return filelock.FileLock(folder / layout.CATALOG_LOCK()) if folder else nullcontext()

    def announce(self, entry: Entry) -> None:
        self._write(entry.replace(state=NOT_ADMITTED))

    def add(self, entry: Entry) -> None:
        self.change([(entry, entry.state)])

    def change(self, changes: Changes) -> None:
        """Writes the states, and seals those of an earlier release. The caller has read them under the lock."""
        for entry, state in changes:
            self._write(entry.replace(state=state))
        for entry in list(self._unsealed.values()) if changes else ():
            self._write(entry)

    def remove(self, entry: Entry) -> None:
        self.announce(entry)
        self._forget(entry.slot.namespace, entry.name)

    def discard(self, damage: Damage) -> None:
        prefix = layout.ENGINE(namespace=damage.namespace, name=damage.name)
        self._store.delete(
            *(key for key in self._store.sizes(prefix) if is_engine_file(key.removeprefix(f"{prefix}/")))
        )
        self._forget(damage.namespace, damage.name)

    def connect(self, uri: str) -> AbstractContextManager[Store]:
        return nullcontext(Store(uri, retry_timeout=RETRY_TIMEOUT_SECONDS))

    def stores(self, namespace: str | None = None) -> list[str]:
        return [self._store.uri]

    def wanted_engines(self) -> set[str]:
        return set()

    def needs_study(self, namespace: str, job: str, uid: str) -> bool:
        return self.is_running(namespace, job, uid)

    def is_running(self, namespace: str, job: str, uid: str) -> bool:
        if uid != layout.LOCAL_UID:
            return True  # Only its cluster knows.
        if not self._store.folder:
            return False
        try:
            with job_scratch(self._store.folder, namespace, job)[1]:
                return False
        except filelock.Timeout:
            return True

    def _files(self, namespace: str | None) -> set[tuple[tuple[str, str], Listed]]:
        """Returns every record and state file, with the namespace and the name of its engine."""
        return {
            ((parts["namespace"], parts["name"]), file)
            for form in (layout.ENGINE_RECORD, layout.STATE)
            for file in self._store.listing(form.listing(namespace=namespace))
            if (parts := form.parse(file.key))
        }

    def _read_engine(self, namespace: str, name: str) -> list[Entry | Damage]:
        place = {"namespace": namespace, "name": name}
        state_key, check_key = layout.STATE(**place), layout.CHECK(**place)
        stored, content = self._store.get(state_key), self._store.get(layout.ENGINE_RECORD(**place))
        try:
            file = _StateFile.parse(stored or b"")
        except ValueError:
            file = None
        seal = file.seal if file else None
        try:
            if content is None or (seal and seal.digest != bytes_digest(content)):
                raise InvalidEngineError(
                    f"{self._path(layout.ENGINE_RECORD(**place))} is {_fault(content)}. Restore it."
                )
            entry = self._entry(namespace, name, content)
        except InvalidEngineError as error:
            # Such a folder is a user's own, or its publishing or its removal was cut short.
            if stored is None or (file and not file.is_admitted):
                return []
            message = f"{error} Or else give the engine up: enginetune catalog delete {name} --force"
            model, target = (seal.model, seal.target) if seal else (None, None)
            return [Damage(namespace, name, model, target, message, file.state if file else None)]
        if not file:
            cause = f"{self._path(state_key)} is {_fault(stored)}."
            if stored is None and not self._store.folder:
                cause += " If this is a cluster's bucket, use --cluster."
            return [entry, lost_state(entry, cause)]
        if seal:
            return [
                entry.replace(
                    state=file.state, lineage=seal.lineage, spec=entry.spec.replace(comparison=seal.comparison)
                )
            ]
        try:
            check = self._store.get(check_key)
            found = entry.spec.comparison if check is None else Comparison.model_validate_json(check, extra="ignore")
        except ValueError:
            return [entry, lost_state(entry, f"{self._path(check_key)} is damaged.")]
        self._unsealed[namespace, name] = entry.replace(state=file.state, spec=entry.spec.replace(comparison=found))
        return [self._unsealed[namespace, name]]

    def _entry(self, namespace: str, name: str, content: bytes) -> Entry:
        uri = self._store.uri_of(layout.ENGINE(namespace=namespace, name=name))
        record = parse_record(content, self._path(layout.ENGINE(namespace=namespace, name=name)))
        # Its place counts, so that a record cannot put itself into another namespace.
        record = record.replace(source=record.source.replace(namespace=namespace))
        spec = catalog_spec(record, uri, bytes_digest(content))
        return Entry(name=name, created=record.created, spec=spec, state=UNKNOWN, reuse_key=record.reuse_key)

    def _write(self, entry: Entry) -> None:
        place = {"namespace": entry.slot.namespace, "name": entry.name}
        self._store.put(layout.STATE(**place), _StateFile.content_for(entry))
        if self._unsealed.pop((entry.slot.namespace, entry.name), None):
            self._store.delete(layout.CHECK(**place))

    def _forget(self, namespace: str, name: str) -> None:
        forms = (layout.ENGINE_RECORD, layout.CHECK, layout.STATE)
        self._store.delete(*(form(namespace=namespace, name=name) for form in forms))

    def _path(self, key: str) -> str:
        return f"{self}/{key}"


def _fault(content: bytes | None) -> str:
    return "missing" if content is None else "damaged"
