"""Takes an engine from elsewhere into a catalog, through the regression check."""

import re
from dataclasses import dataclass

from pydantic import ValidationError

from enginetune.api.base import fingerprint
from enginetune.api.catalog import Entry, Slot
from enginetune.api.engine import ENGINE_FILE, Comparison, StoredEngine
from enginetune.api.errors import BadInputError, EnginetuneError
from enginetune.api.messages import argument, redact
from enginetune.api.spec import DNS_LABEL, ModelSource
from enginetune.catalog.base import Catalog, engine_prefix
from enginetune.catalog.files import store_of, whole_engine
from enginetune.catalog.folder import StoreCatalog
from enginetune.catalog.locate import fetch_entry
from enginetune.catalog.rules.admission import admission
from enginetune.catalog.rules.regression import by_records, not_compared, why_unrelated
from enginetune.catalog.rules.succession import current_of
from enginetune.runtime.stored import LocalEngine, catalog_spec
from enginetune.store.objects import Store, bytes_digest
from enginetune.store.variables import CLOUD_SCHEMES
from enginetune.tuning.regression.compare import compare
from enginetune.tuning.regression.inputs import inputs_for

_SECONDS = 6
_NAME_LENGTH = 54


@dataclass(frozen=True)
class Import:
    """One import, with its settings. Where a name is absent, the engine keeps its own."""

    catalog: Catalog
    namespace: str | None = None
    target: str | None = None
    model_name: str | None = None
    model_version: str | None = None
    promote: bool = True
    samples: str | None = None
    """For the regression check."""
    into: str | None = None
    """The store that gets the files. By default that of the current engine, or else the catalog's own."""

    def run(self, engine: LocalEngine, origin: str) -> Entry:
        """Safe to repeat. Files that already lie in their place, as after a restore, are not copied."""
        record = self._renamed(engine.record)
        content = record.to_json(indent=1).encode()
        if record == engine.record:
            content = (engine.folder / ENGINE_FILE).read_bytes()
        slot, digest = Slot(record.source.namespace, record.model.name, record.source.target), bytes_digest(content)
        entries = [entry for entry in self.catalog.entries(slot.namespace) if self.catalog.manages(entry)]
        taken = next((entry for entry in entries if entry.name == record.name), None)
        if taken and taken.spec.digest != digest:
            raise _name_taken(record.name, self.catalog)

        current, prefix = current_of(entries, slot), engine_prefix(slot.namespace, record.name)
        found = self._check(current, engine, record) if current and not taken else None
        with self.catalog.connect(self._store(taken or current, origin, prefix)) as store:
            self._write(store, prefix, engine, content)
            spec = catalog_spec(record, store.uri_of(prefix), digest)
        if taken:
            return taken
        with self.catalog.locked():
            entries = [entry for entry in self.catalog.entries(slot.namespace) if self.catalog.manages(entry)]
            standing, found = admission(entries, spec, found, promote=self.promote)
            entry = Entry(
                name=record.name, created=record.created, spec=spec.replace(comparison=found), standing=standing
            )
            self.catalog.add(entry)
        return entry

    def _renamed(self, record: StoredEngine) -> StoredEngine:
        try:
            ModelSource(uri=record.name, name=self.model_name, version=self.model_version)
        except ValidationError as error:
            field = error.errors()[0]["loc"][0]
            raise BadInputError(
                argument(f"model_{field}") + ": give up to 63 letters, digits, dots, dashes and underscores."
            ) from None
        source = record.source.replace(
            namespace=self.namespace or record.source.namespace, target=self.target or record.source.target
        )
        for keyword, value in (("namespace", source.namespace), ("target", source.target)):
            if not (re.fullmatch(DNS_LABEL, value) and len(value) <= _NAME_LENGTH):
                raise BadInputError(argument(keyword) + ": give a short name of lower-case letters, digits and dashes.")
        model = record.model.replace(
            name=self.model_name or record.model.name, version=self.model_version or record.model.version
        )
        if (source, model) == (record.source, record.model):
            return record
        # Engines have one space of names in a cluster, and the original may be there too.
        stem = re.sub("-[0-9a-f]{8}$", "", record.name)[:_NAME_LENGTH].rstrip(".-")
        name = f"{stem}-{fingerprint(record.name, source, model)[:8]}"
        return record.replace(name=name, source=source, model=model, work=None, comparison=None)

    def _check(self, current: Entry, engine: LocalEngine, record: StoredEngine) -> Comparison:
        if why := why_unrelated(current.spec, record):
            return not_compared(current.name, record, why)
        try:
            before = fetch_entry(self.catalog, current)
        except EnginetuneError as error:
            return by_records(current.name, current.spec, record, f"its files cannot be used ({error.reason})")
        calls, probes = inputs_for(engine, self.samples)
        return compare(before, engine, calls, _SECONDS, probes=probes).replace(against=current.name)

    def _store(self, neighbour: Entry | None, origin: str, prefix: str) -> str:
        if isinstance(self.catalog, StoreCatalog):
            return self.catalog.stores()[0]
        place, scheme = origin.rstrip("/"), origin.partition("://")[0]
        in_place = place.removesuffix(f"/{prefix}") if scheme in CLOUD_SCHEMES and place.endswith(prefix) else None
        for uri in (self.into, in_place, neighbour and store_of(neighbour), *self.catalog.stores()):
            if uri:
                return uri.rstrip("/")
        raise BadInputError(
            argument("into") + ": name the store that is to hold the engine's files, such as s3://BUCKET."
        )

    def _write(self, store: Store, prefix: str, engine: LocalEngine, content: bytes) -> None:
        if store.get(f"{prefix}/{ENGINE_FILE}") not in (None, content):
            raise _name_taken(prefix, redact(store.uri))
        if not whole_engine(store, prefix):
            for name in engine.record.files:
                store.put(f"{prefix}/{name}", engine.folder / name)
            store.put(f"{prefix}/{ENGINE_FILE}", content)


def _name_taken(name: str, where: object) -> BadInputError:
    return BadInputError(f"Another engine is named {name} in {where}. Delete it, or import with --model-version.")
