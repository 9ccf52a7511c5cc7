"""Reads a stored engine, and refuses one that is not whole."""

import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from enginetune.api.engine import ENGINE_FILE, StoredEngine
from enginetune.api.errors import InvalidEngineError
from enginetune.api.redact import redact
from enginetune.store.connect import local_path
from enginetune.store.objects import Store, bytes_digest, file_digest


@dataclass(frozen=True)
class LocalEngine:
    """An engine on this machine, every file of which has the digest that its record gives."""

    folder: Path
    record: StoredEngine
    digest: str


def fetch(uri: str, digest: str | None = None) -> LocalEngine:
    """Verify an engine's folder, after downloading it into the cache if it is remote."""
    uri = uri.removesuffix(f"/{ENGINE_FILE}")
    folder, where = local_path(uri), redact(uri)
    store = None if folder else Store(uri, patience=30)
    content = store.get(ENGINE_FILE) if store else _read(folder)
    if content is None:
        raise InvalidEngineError(
            f"{where} has no {ENGINE_FILE}: it is not an engine, or publishing it was cut short. "
            "Use the URI that the job's status gives as best.uri."
        )
    found = bytes_digest(content)
    if digest and digest != found:
        raise InvalidEngineError(f"{where} has the digest {found}, not {digest}. It is another engine, or was changed.")
    record = parse_record(content, where)
    folder = folder or _cache() / found.removeprefix("sha256:")
    for name, expected in record.files.items():
        path = folder / name
        if path.is_file() and file_digest(path) == expected:
            continue
        if not (store.download(name, path) if store else path.is_file()):
            raise InvalidEngineError(f"{where} lacks its file {name}. Copy the whole folder again, or tune again.")
        if file_digest(path) != expected:
            raise InvalidEngineError(
                f"{name} in {where} does not have the digest that was tested. Copy it again, or tune again."
            )
    return LocalEngine(folder, record, found)


def parse_record(content: bytes, where: str) -> StoredEngine:
    try:
        document = json.loads(content)
        version = document.get("formatVersion") if isinstance(document, dict) else None
        if isinstance(version, int) and version > 1:
            raise InvalidEngineError(f"{where} has format version {version}, and this release reads 1. Upgrade it.")
        # Later releases may add fields within a format version.
        record = StoredEngine.model_validate(document, extra="ignore")
    except ValueError as error:
        problem = error.errors()[0] if isinstance(error, ValidationError) else None
        cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" if problem else error
        raise InvalidEngineError(f"{ENGINE_FILE} in {where} is damaged ({cause}). Copy it again.") from None
    for name in record.files:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or "\\" in name or not path.parts:
            raise InvalidEngineError(f"{ENGINE_FILE} in {where} names {name!r}, which is outside its folder.")
    return record


def _read(folder: Path | None) -> bytes | None:
    return (folder / ENGINE_FILE).read_bytes() if folder and (folder / ENGINE_FILE).is_file() else None


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "enginetune" / "engines"
