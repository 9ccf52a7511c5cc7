"""Saves an installation's Engines, tenants, jobs and default store in a folder or a bucket, and puts them back."""

import json
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import ValidationError

from enginetune.api.base import API_VERSION, Record
from enginetune.api.catalog import CURRENT
from enginetune.api.engine import ENGINE_FILE
from enginetune.api.errors import BadInputError, DamagedStateError
from enginetune.api.messages import redact
from enginetune.catalog.admin.installation import Installation
from enginetune.catalog.cluster import ENGINES
from enginetune.catalog.kube import Document, ignoring
from enginetune.store import layout
from enginetune.store.connect import local_path
from enginetune.store.objects import Store, file_digest
from enginetune.store.tenant import Tenant

T = TypeVar("T")
INDEX_FILE = "backup.json"
JOBS_FILE = "jobs.json"
_AT_ONCE = 4


class Index(Record):
    """Says what a backup holds. It is written last, so a backup without it is not whole."""

    format_version: Literal[1] = 1
    store: str
    engines: list[Document]
    tenants: dict[str, str]
    """The tenant of each namespace, by its uid."""
    files: dict[str, str]
    """The digest of each object, by its key. The backup has each content once, under its digest."""


@dataclass(frozen=True)
class Summary:
    """What a backup or a restore has copied, and what is left for a person to do."""

    engines: int
    files: int
    notes: list[str]


def back_up(installation: Installation, destination: str) -> Summary:
    """Jobs may run meanwhile. Each Engine is read before the store, so that its files are there."""
    backup, api = Store(destination, role="BACKUP"), installation.api
    if backup.get(INDEX_FILE) is not None:
        raise BadInputError(f"{redact(destination)} holds a backup. Name a new place, so that the old one stays whole.")
    jobs = [
        _manifest(kind, each)
        for kind in ("TunedModel", "TuningJob")
        for each in api.find(f"/apis/{API_VERSION}/{kind.lower()}s")
        if not any(owner["kind"] == "TunedModel" for owner in each["metadata"].get("ownerReferences", []))
    ]
    engines = [_manifest("Engine", each) for each in api.find(ENGINES)]
    tenants = {uid: str(tenant) for uid, tenant in installation.tenants().items()}
    with installation.catalog.connect(installation.store_uri) as store:

        def save(key: str) -> str | None:
            with tempfile.TemporaryDirectory() as folder:
                if not store.download(key, file := Path(folder, "file")):
                    return None  # A job has removed it since the listing.
                backup.move(_content_key(digest := file_digest(file)), file)
            return digest

        keys = [key for key in store.sizes() if not layout.LEASE.split(key)]
        files = {key: digest for key, digest in zip(keys, _each(save, keys), strict=True) if digest}
    index = Index(store=installation.store_uri, engines=engines, tenants=tenants, files=files)
    backup.put(JOBS_FILE, json.dumps({"apiVersion": "v1", "kind": "List", "items": jobs}, indent=1).encode())
    backup.put(INDEX_FILE, index.model_dump_json(indent=1).encode())
    lacking = [each for each in engines if _digest_of_record(index, each) != each["spec"]["digest"]]
    notes = [
        f"The files of {e['metadata']['name']} are not in it. Its URI: {redact(e['spec']['uri'])}" for e in lacking
    ]
    return Summary(len(engines), len(files), notes)


def restore(installation: Installation, source: str) -> Summary:
    """Adds what the cluster lacks, and replaces nothing. So it is safe to repeat."""
    backup, index = _opened(source)
    if index.store != installation.store_uri:
        raise BadInputError(
            f"The backup is of {redact(index.store)}, which its Engines name, but this installation has "
            f"{redact(installation.store_uri)}. Install the chart with the same store."
        )
    with installation.catalog.connect(index.store) as store:

        def put_back(key: str) -> None:
            with tempfile.TemporaryDirectory() as folder:
                file, name = Path(folder, "file"), _content_key(index.files[key])
                if not backup.download(name, file) or file_digest(file) != index.files[key]:
                    raise DamagedStateError(
                        f"{redact(backup.uri_of(name))}, the backup of {key}, is missing or damaged."
                    )
                store.put(key, file)

        store.check()  # On a new disk, only a write is sure to make the bucket.
        missing = sorted(index.files.keys() - store.sizes().keys())
        # A record says that its folder is whole, so it comes after the other files.
        _each(put_back, (key for key in missing if not _is_record(key)))
        _each(put_back, filter(_is_record, missing))

    live = installation.tenants()
    saved = {uid: tenant for uid, name in index.tenants.items() if (tenant := Tenant.named(name))}
    if changed := {uid: tenant for uid, tenant in saved.items() if live.get(uid, tenant) != tenant}:
        installation.assign(changed)  # The same namespaces, whose table was lost with the installation.
    added = 0
    # The current ones come first, so that no server follows another in between.
    for engine in sorted(index.engines, key=lambda engine: CURRENT not in engine["metadata"]["labels"]):
        with ignoring(HTTPStatus.CONFLICT):
            installation.api.call("POST", ENGINES, engine)
            added += 1
    with_data = {*map(Tenant.of_key, index.files), *(Tenant.of_engine(e["metadata"]["labels"]) for e in index.engines)}
    notes = [
        f"If {tenant.namespace} is the same team's again: enginetune catalog adopt {tenant.namespace} --from {tenant}"
        for tenant in sorted({*saved.values()} - {*(live | changed).values()})
        if tenant in with_data
    ]
    return Summary(added, len(missing), notes)


def _opened(source: str) -> tuple[Store, Index]:
    folder = local_path(source)
    backup = Store(source, role="BACKUP") if not folder or folder.is_dir() else None
    try:
        index = backup.get_record(INDEX_FILE, Index) if backup else None
    except ValidationError:
        raise DamagedStateError(f"{INDEX_FILE} in {redact(source)} is damaged, or is from a later release.") from None
    if not (backup and index):
        raise BadInputError(f"{redact(source)} has no {INDEX_FILE}: it is not a backup, or that was cut short.")
    return backup, index


def _manifest(kind: str, document: Document) -> Document:
    """Returns an object without what its cluster has added."""
    kept = ("name", "namespace", "labels", "annotations")
    metadata: Document = {"labels": {}} | {name: value for name, value in document["metadata"].items() if name in kept}
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": document["spec"]}


def _digest_of_record(index: Index, engine: Document) -> str | None:
    return index.files.get(f"{engine['spec']['uri'].removeprefix(f'{index.store}/')}/{ENGINE_FILE}")


def _is_record(key: str) -> bool:
    return any(form.split(key) for form in (layout.ENGINE_RECORD, layout.MODEL_MARK, layout.RUN))


def _content_key(digest: str) -> str:
    return f"files/{digest.removeprefix('sha256:')}"


def _each(copy: Callable[[str], T], keys: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(copy, keys))
