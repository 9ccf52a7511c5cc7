"""Tells whether the files of engines are still in a store, by their names alone."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from enginetune.api.catalog import Entry
from enginetune.api.engine import ENGINE_FILE, StoredEngine
from enginetune.api.errors import InvalidEngineError
from enginetune.api.messages import redact
from enginetune.api.status import StoreCheck
from enginetune.catalog.base import engine_prefix
from enginetune.runtime.stored import parse_record
from enginetune.store.objects import Store, bytes_digest

# They travel in a pod's termination message. An older engine of the same weights is tuned again, not reused.
_MOST_LISTED = 64
_READERS = 16


def store_of(entry: Entry) -> str | None:
    """An Engine's URI is its pod's word. It counts only if it is the place of that namespace and that name."""
    suffix = f"/{engine_prefix(entry.slot.namespace, entry.name)}"
    return entry.spec.uri.removesuffix(suffix) if entry.spec.uri.endswith(suffix) else None


def is_whole(store: Store, entry: Entry) -> bool:
    found = whole_engine(store, engine_prefix(entry.slot.namespace, entry.name))
    return found is not None and bytes_digest(found[1]) == entry.spec.digest


def check_whole(store: Store, entry: Entry) -> None:
    if not is_whole(store, entry):
        raise InvalidEngineError(
            f"{entry.name} has lost some of its files at {redact(entry.spec.uri)}. Tune or import it again."
        )


def whole_engine(store: Store, prefix: str, keys: Collection[str] | None = None) -> tuple[StoredEngine, bytes] | None:
    """The record in a folder, also as it is stored, if every file that it lists is there. `keys` saves a listing."""
    if (content := store.get(f"{prefix}/{ENGINE_FILE}")) is None:
        return None
    try:
        record = parse_record(content, prefix)
    except InvalidEngineError:
        return None
    keys = store.sizes(prefix) if keys is None else keys
    return (record, content) if all(f"{prefix}/{name}" in keys for name in record.files) else None


def check_store(store: Store, namespace: str, model_digest: str) -> StoreCheck:
    """For the operator, which decides on reuse and cannot look into a store itself."""
    time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    keys = store.sizes(f"engines/{namespace}")
    prefixes = [key.removesuffix(f"/{ENGINE_FILE}") for key in keys if key.endswith(f"/{ENGINE_FILE}")]

    def look(prefix: str) -> tuple[str, str] | None:
        found = whole_engine(store, prefix, keys)
        return (found[0].created, bytes_digest(found[1])) if found and found[0].model.digest == model_digest else None

    with ThreadPoolExecutor(_READERS) as pool:
        engines = sorted(filter(None, pool.map(look, prefixes)))
    return StoreCheck(time=time, whole=[StoreCheck.short(digest) for _, digest in engines[-_MOST_LISTED:]])
