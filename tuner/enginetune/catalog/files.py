"""Finds the files of engines in a store, and checks them against their digests."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from enginetune.api.catalog import Entry
from enginetune.api.engine import ENGINE_FILE, StoredEngine
from enginetune.api.errors import InvalidEngineError
from enginetune.api.status import StoreCheck
from enginetune.api.units import timestamp
from enginetune.runtime.stored import Origin, parse_record
from enginetune.store import layout
from enginetune.store.objects import Store, bytes_digest

# They travel in a pod's termination message. An older engine of the same weights is tuned again, not reused.
_MOST_LISTED = 64
_READERS = 16


def prefix_of(entry: Entry) -> str:
    return layout.ENGINE(namespace=entry.slot.namespace, name=entry.name)


def store_of(entry: Entry) -> str | None:
    """Returns the store of an engine. Its URI is a pod's word, so it must be the place of its namespace and name."""
    suffix = f"/{prefix_of(entry)}"
    return entry.spec.uri.removesuffix(suffix) if entry.spec.uri.endswith(suffix) else None


def verified(store: Store, prefix: str, digest: str | None = None) -> tuple[StoredEngine, bytes]:
    """Returns the record in a folder, also as it is stored. Raises InvalidEngineError unless every file is whole."""
    origin = Origin(store.uri_of(prefix))
    content = store.get(f"{prefix}/{ENGINE_FILE}")
    if content is None:
        raise origin.missing(ENGINE_FILE)
    if digest and digest != bytes_digest(content):
        raise origin.damaged(ENGINE_FILE)
    record = parse_record(content, str(origin))
    for name, expected in record.files.items():
        if (found := store.digest(f"{prefix}/{name}")) != expected:
            raise origin.damaged(name) if found else origin.missing(name)
    return record, content


def is_whole(store: Store, prefix: str, digest: str | None = None) -> bool:
    try:
        verified(store, prefix, digest)
    except InvalidEngineError:
        return False
    return True


def check_store(store: Store, namespace: str, model_digest: str) -> StoreCheck:
    """Lists the whole engines of some weights for the operator, which decides on reuse and cannot read a store."""
    time = timestamp()

    def look(key: str) -> tuple[str, str] | None:
        prefix, content = key.rpartition("/")[0], store.get(key) or b""
        with suppress(InvalidEngineError):
            record = parse_record(content, prefix)
            if record.model.digest == model_digest and is_whole(store, prefix, digest := bytes_digest(content)):
                return record.created, digest
        return None

    keys = filter(layout.ENGINE_RECORD.parse, store.sizes(layout.ENGINE.listing(namespace=namespace)))
    with ThreadPoolExecutor(_READERS) as pool:
        engines = sorted(filter(None, pool.map(look, keys)))
    return StoreCheck(time=time, whole=[StoreCheck.short(digest) for _, digest in engines[-_MOST_LISTED:]])
