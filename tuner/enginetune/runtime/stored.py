"""Reads a stored engine, and refuses one that is not whole."""

import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from enginetune.api.engine import ENGINE_FILE, EngineDescription, EngineSpec, StoredEngine
from enginetune.api.errors import BackendUnavailableError, InvalidEngineError
from enginetune.api.labels import is_object_name
from enginetune.api.messages import redact
from enginetune.api.pipeline import ENCODER_FOLDER, PIPELINE_FILES
from enginetune.api.signature import interface_of
from enginetune.api.status import MAX_KEPT_NODES
from enginetune.backends.registry import backend, backend_names
from enginetune.runtime.programs import ORIGINAL_FOLDER, PROGRAMS_FILE, part_folder
from enginetune.runtime.refit.weight_map import REFIT_FILES
from enginetune.store.connect import is_in_another_container, local_path
from enginetune.store.objects import Store, bytes_digest, file_digest, replacing
from enginetune.store.oci import OCI_SCHEME

if TYPE_CHECKING:
    from enginetune.store.oci.image import EngineImage

RETRY_TIMEOUT_SECONDS = 30
TRIALS_FILE = "trials.jsonl"
REPORT_FILE = "report.html"
# Up to 0.2.0, a refit from weights alone kept the accuracy of the old weights, and stored only this note to say so.
_BORROWED_ACCURACY = "Its accuracy was measured with other weights."


@dataclass(frozen=True)
class LocalEngine:
    """An engine on this machine, every file of which has the digest that its record gives."""

    folder: Path
    record: StoredEngine
    digest: str

    @property
    def encoder(self) -> "LocalEngine | None":
        """The engine of its encoder. The outer record has the digests of its files too."""
        if not (digest := self.record.files.get(name := f"{ENCODER_FOLDER}/{ENGINE_FILE}")):
            return None
        record = parse_record((self.folder / name).read_bytes(), str(self.folder / ENCODER_FOLDER))
        return LocalEngine(self.folder / ENCODER_FOLDER, record, digest)


@dataclass(frozen=True)
class Origin:
    """The folder of an engine: on this machine, in a store, or in an image."""

    uri: str
    store: "Store | EngineImage | None" = None
    """The store that holds the folder, or None for a folder on this machine."""

    @classmethod
    def at(cls, uri: str) -> "Origin":
        uri = uri.removesuffix(ENGINE_FILE) or "." if Path(uri).name == ENGINE_FILE else uri
        if uri.startswith(OCI_SCHEME):
            from enginetune.store.oci.image import EngineImage

            return cls(uri, EngineImage(uri))
        return cls(uri, None if local_path(uri) else Store(uri, retry_timeout=RETRY_TIMEOUT_SECONDS))

    def __str__(self) -> str:
        return redact(self.uri)

    def read(self, digest: str | None = None) -> tuple[StoredEngine, bytes]:
        """The record, and engine.json as it is stored."""
        content = self._get(ENGINE_FILE)
        if content is None and (folder := local_path(self.uri)) and not folder.is_dir():
            raise InvalidEngineError(
                f"There is no folder {self}. Use the URI that `enginetune tune` printed, which is the job's best.uri."
            )
        if content is None:
            raise InvalidEngineError(
                f"{self} has no {ENGINE_FILE}: it is not an engine, or publishing it was cut short. "
                "Use the URI that the job's status gives as best.uri."
            )
        if digest and digest != (found := bytes_digest(content)):
            raise InvalidEngineError(
                f"{self} has the digest {found}, not {digest}. It is another engine, or was changed."
            )
        return parse_record(content, str(self)), content

    def read_file(self, record: StoredEngine, name: str) -> bytes:
        """Returns one small file of the engine, after checking it against its digest."""
        if (content := self._get(name)) is None:
            raise self.missing(name)
        if bytes_digest(content) != record.files.get(name):
            raise self.damaged(name)
        return content

    def download(self, name: str, path: Path) -> bool:
        """Copies a file of the engine. Returns False if there is none of that name."""
        if self.store:
            return self.store.download(name, path)
        if not ((folder := local_path(self.uri)) and (folder / name).is_file()):
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("rb") as source, replacing(path) as file:
            shutil.copyfileobj(source, file)
        return True

    def missing(self, name: str) -> InvalidEngineError:
        return InvalidEngineError(f"{self} lacks its file {name}. Copy the whole folder again, or tune again.")

    def damaged(self, name: str) -> InvalidEngineError:
        return InvalidEngineError(
            f"{name} in {self} does not have the digest that was tested. Copy it again, or tune again."
        )

    def _get(self, name: str) -> bytes | None:
        if self.store:
            return self.store.get(name)
        folder = local_path(self.uri)
        return (folder / name).read_bytes() if folder and (folder / name).is_file() else None


def fetch(source: str | Origin, digest: str | None = None, cache: Path | None = None) -> LocalEngine:
    """Verify an engine's folder, after downloading it into the cache if it is remote."""
    origin = Origin.at(source) if isinstance(source, str) else source
    here = local_path(origin.uri)
    # Runtimes resolve links by their text, and so would not find the files of another container.
    own = None if not here or is_in_another_container(here) else here
    try:
        record, content = origin.read(digest)
        found = bytes_digest(content)
        folder = own or (cache or _cache()) / found.removeprefix("sha256:")
        for name, expected in record.files.items():
            path = folder / name
            if path.is_file() and file_digest(path) == expected:
                continue
            if own or not origin.download(name, path):
                raise origin.damaged(name) if path.is_file() else origin.missing(name)
            if file_digest(path) != expected:
                raise origin.damaged(name)
        if strays := [
            name for name in _loaded_by_name(record) if name not in record.files and (folder / name).exists()
        ]:
            raise InvalidEngineError(f"{strays[0]} in {origin} has no digest in {ENGINE_FILE}. Copy the engine again.")
        if not own and not (folder / ENGINE_FILE).exists():
            with replacing(folder / ENGINE_FILE) as file:  # Other processes share the cache.
                file.write(content)
    except OSError as error:
        advice = "" if own else " Set XDG_CACHE_HOME to a folder with room that you may write."
        raise InvalidEngineError(f"Cannot use {error.filename or origin}: {error.strerror}.{advice}") from None
    return LocalEngine(folder, record, found)


def is_engine_file(path: str) -> bool:
    """True for a path that a file of an engine can have in its folder, other than that of its record."""
    if (inner := path.removeprefix(f"{ENCODER_FOLDER}/")) != path:
        return inner == ENGINE_FILE or is_engine_file(inner)
    name = re.sub(f"^({ORIGINAL_FOLDER}|{part_folder('[0-9]+')})/", "", path)
    own = (*REFIT_FILES, PROGRAMS_FILE, TRIALS_FILE, REPORT_FILE, *PIPELINE_FILES)
    return name in own or any(name in backend(each).files for each in backend_names())


def _loaded_by_name(record: StoredEngine) -> list[str]:
    """Returns the files that loading finds by their names, each of which must be one that was tested."""
    try:
        names = [*backend(record.backend).files, *REFIT_FILES, PROGRAMS_FILE, *PIPELINE_FILES]
    except BackendUnavailableError:  # It can be copied here, but not loaded.
        return []
    return [*names, *(f"{ENCODER_FOLDER}/{name}" for name in names)]


def parse_record(content: bytes, where: str) -> StoredEngine:
    try:
        document = json.loads(content)
        version = document.get("formatVersion") if isinstance(document, dict) else None
        if isinstance(version, int) and version > 2:
            raise InvalidEngineError(
                f"{where} has format version {version}, and this release reads up to 2. Upgrade it."
            )
        # Later releases may add fields within a format version.
        record = StoredEngine.model_validate(document, extra="ignore")
        if not is_object_name(record.name):
            raise ValueError(f"name: {record.name[:80]!r} is not the name of an engine")
        if not record.files:
            raise ValueError("files: it lists none")
    except (ValueError, RecursionError) as error:
        problem = error.errors()[0] if isinstance(error, ValidationError) else None
        cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" if problem else error
        raise InvalidEngineError(f"{ENGINE_FILE} in {where} is damaged ({cause}). Copy it again.") from None
    for name in record.files:
        if {"", ".", ".."} & set(name.split("/")) or "\\" in name or not name.isprintable():
            raise InvalidEngineError(
                f"{ENGINE_FILE} in {where} names {name!r}, which is outside its folder. Do not use this engine."
            )
    if any(note.startswith(_BORROWED_ACCURACY) for note in record.notes):
        return record.replace(accuracy=None, output_accuracy=[])
    return record


def catalog_spec(record: StoredEngine, uri: str, digest: str) -> EngineSpec:
    """The part of a record that a catalog holds."""
    description = {field: getattr(record, field) for field in EngineDescription.model_fields}
    description["kept_nodes"] = record.kept_nodes[:MAX_KEPT_NODES]
    return EngineSpec(uri=uri, digest=digest, interface=interface_of(record.signature), **description)


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "enginetune" / "engines"
