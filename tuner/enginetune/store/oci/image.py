"""Reads an engine from an OCI image, whose last layer holds its files under /models."""

import functools
import gzip
import hashlib
import json
import re
import shutil
import tarfile
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from enginetune.api.engine import ENGINE_FILE
from enginetune.api.errors import InvalidEngineError
from enginetune.store.objects import bytes_digest, replacing
from enginetune.store.oci.registry import Registry

FOLDER = "models"
ENGINE_DIGEST = "dev.enginetune.digest"
"""The annotation of a manifest that holds the digest of engine.json, and so ties each file to the image's digest."""

_LARGEST_RECORD = 2**26
_CHUNK_BYTES = 2**20


class EngineImage:
    """The repository of an engine in a registry. A tag is looked up once, so every file is of the same image."""

    def __init__(self, uri: str) -> None:
        self._uri, self._registry = uri, Registry(uri)
        self._opened: tarfile.TarFile | None = None

    def get(self, key: str) -> bytes | None:
        """Returns a small file. The record is the layer's first file, so reading it downloads no other."""
        if key != ENGINE_FILE:
            with tempfile.TemporaryDirectory() as folder:
                return path.read_bytes() if self.download(key, path := Path(folder, "file")) else None
        layer, digest = self._digests
        with self._registry.blob(layer) as stream, self._intact(), tarfile.open(fileobj=stream, mode="r|gz") as archive:
            file = next((archive.extractfile(member) for member in archive if member.isfile()), None)
            content = file.read(_LARGEST_RECORD) if file else b""
        if bytes_digest(content) != digest:
            raise self._changed()
        return content

    def download(self, key: str, path: Path) -> bool:
        archive = self._archive(path.parent)
        with self._intact():
            member = next((m for m in archive if m.name == f"{FOLDER}/{key}" and m.isfile()), None)
            if not (member and (source := archive.extractfile(member))):
                return False
            with replacing(path) as file:
                shutil.copyfileobj(source, file, _CHUNK_BYTES)
        return True

    def resume(self, key: str, path: Path) -> bool:
        """Downloads a file from its start, since a layer has one digest for all its files."""
        return self.download(key, path)

    @functools.cached_property
    def _digests(self) -> tuple[str, str]:
        """The digests of the layer and of the record in it."""
        if (content := self._registry.manifest()) is None:
            raise InvalidEngineError(f"There is no image {self._uri}. Check its tag, or push the engine.")
        try:
            manifest = json.loads(content)
            layer, record = manifest["layers"][-1]["digest"], manifest["annotations"][ENGINE_DIGEST]
            if re.fullmatch("sha256:[0-9a-f]{64}", layer):
                return layer, record
        except (ValueError, LookupError, TypeError):
            pass
        raise InvalidEngineError(f"{self._uri} is not an engine. Name an image that `enginetune catalog push` made.")

    def _archive(self, folder: Path) -> tarfile.TarFile:
        """Returns the checked layer. It is kept in a nameless file beside the first download, where there is room."""
        folder.mkdir(parents=True, exist_ok=True)
        if not self._opened:
            layer, file = self._digests[0], tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, file.close)
            with self._registry.blob(layer) as stream:
                shutil.copyfileobj(stream, file, _CHUNK_BYTES)
            file.seek(0)
            if f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}" != layer:
                raise self._changed()
            file.seek(0)
            with self._intact():
                self._opened = tarfile.TarFile.gzopen(None, fileobj=file)
        return self._opened

    @contextmanager
    def _intact(self) -> Iterator[None]:
        try:
            yield
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError):
            raise self._changed() from None

    def _changed(self) -> InvalidEngineError:
        return InvalidEngineError(
            f"The layer of {self._uri} does not have the digest that was pushed. Push the engine again."
        )
