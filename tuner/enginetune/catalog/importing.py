"""Takes an engine from elsewhere into a catalog, through the regression check."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import ValidationError

from enginetune.api.base import fingerprint
from enginetune.api.catalog import Entry, Slot
from enginetune.api.engine import ENGINE_FILE, Comparison, StoredEngine
from enginetune.api.errors import BadInputError, EnginetuneError
from enginetune.api.messages import argument, redact
from enginetune.api.spec import DNS_LABEL, ModelSource, Promotion
from enginetune.catalog.base import CatalogBackend
from enginetune.catalog.cluster import is_bundled
from enginetune.catalog.files import is_whole, store_of
from enginetune.catalog.folder import StoreCatalog
from enginetune.catalog.locate import fetch_entry
from enginetune.catalog.rules.admission import Arrival, decide
from enginetune.catalog.rules.regression import by_records, not_compared, why_unrelated
from enginetune.runtime.stored import LocalEngine, catalog_spec
from enginetune.store import layout
from enginetune.store.objects import bytes_digest
from enginetune.store.variables import CLOUD_SCHEMES

_NAME_LENGTH = 54


@dataclass(frozen=True)
class Import:
    """One import, with its settings. Where a name is absent, the engine keeps its own."""

    catalog: CatalogBackend
    compare: Callable[[LocalEngine, LocalEngine], Comparison]
    """Measures the current engine against the new one."""
    namespace: str | None = None
    target: str | None = None
    model_name: str | None = None
    model_version: str | None = None
    promote: bool = True
    into: str | None = None
    """The store that gets the files. By default that of the current engine, or else the catalog's own."""

    def run(self, engine: LocalEngine, origin: str) -> Entry:
        """Imports an engine, and is safe to repeat. Files that are in place, as after a restore, are not copied."""
        record = self._renamed(engine.record)
        content = record.to_json(indent=1).encode()
        if record == engine.record:
            content = (engine.folder / ENGINE_FILE).read_bytes()
        slot, digest = Slot(record.source.namespace, record.model.name, record.source.target), bytes_digest(content)
        listing = self.catalog.read(slot.namespace)
        current, taken = listing.current(slot), listing.named(record.name)
        if taken and taken.spec.digest != digest:
            raise _name_taken(record.name, self.catalog)
        found = self._check(current, engine, record) if current and not (taken and taken.state.is_admitted) else None
        prefix = layout.ENGINE(namespace=slot.namespace, name=record.name)
        # The check takes a while. The lock keeps a prune from the new files, and the state is read anew under it.
        with (
            self.catalog.locked(),
            self.catalog.connect(self._store(taken or current, origin, prefix, slot.namespace)) as store,
        ):
            spec = catalog_spec(record, store.uri_of(prefix), digest).replace(comparison=found)
            entry = Entry(name=record.name, created=record.created, spec=spec)
            if store.get(layout.ENGINE_RECORD.within(prefix)) not in (None, content):
                raise _name_taken(prefix, redact(store.uri))
            listing = self.catalog.read(slot.namespace)
            admitted = next((e for e in listing.of_slot(slot) if e.name == entry.name and e.state.is_admitted), None)
            if not admitted:
                self.catalog.announce(entry)
            if not is_whole(store, prefix):
                for name in engine.record.files:
                    store.put(f"{prefix}/{name}", engine.folder / name)
                store.put(layout.ENGINE_RECORD.within(prefix), content)
            if admitted:
                return admitted
            # A cluster has no lock, and its current engine may have changed during the copy.
            listing = self.catalog.read(slot.namespace)
            entry = decide(listing, Arrival(entry, Promotion.AUTO if self.promote else Promotion.MANUAL))
            if entry != listing.named(entry.name):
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
        return record.replace(name=name, source=source, model=model, reuse_key=None, comparison=None)

    def _check(self, current: Entry, engine: LocalEngine, record: StoredEngine) -> Comparison:
        if why := why_unrelated(current.spec, record):
            return not_compared(current.name, record, why)
        try:
            before = fetch_entry(self.catalog, current)
        except EnginetuneError as error:
            return by_records(current.name, current.spec, record, f"its files cannot be used ({error.reason})")
        return self.compare(before, engine).replace(against=current.name)

    def _store(self, neighbour: Entry | None, origin: str, prefix: str, namespace: str) -> str:
        if isinstance(self.catalog, StoreCatalog):
            return self.catalog.stores()[0]
        place, scheme = origin.rstrip("/"), origin.partition("://")[0]
        in_place = place.removesuffix(f"/{prefix}") if scheme in CLOUD_SCHEMES and place.endswith(prefix) else None
        # A place in the bundled store may be an earlier tenant's, which this one cannot read.
        if in_place and is_bundled(in_place):
            in_place = next(iter(self.catalog.stores(namespace)), in_place)
        if uri := self.into or in_place or (neighbour and store_of(neighbour)):
            return uri.rstrip("/")
        if own := self.catalog.stores(namespace):
            return own[0]
        raise BadInputError(
            argument("into") + ": name the store that is to hold the engine's files, such as s3://BUCKET."
        )


def _name_taken(name: str, where: object) -> BadInputError:
    return BadInputError(
        f"Another engine is named {name} in {where}. Delete it, or import with " + argument("model_version") + "."
    )
