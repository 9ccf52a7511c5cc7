"""Writes and reads an engine as an ordinary OCI image, whose last layer holds its files under /models."""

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
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from enginetune.api.engine import ENGINE_FILE, StoredEngine
from enginetune.api.errors import BadInputError, InvalidEngineError
from enginetune.api.messages import argument
from enginetune.store.objects import bytes_digest, file_digest, replacing
from enginetune.store.oci.registry import MANIFEST, Registry

FOLDER = "models"
ENGINE_DIGEST = "dev.enginetune.digest"
"""The annotation of a manifest that holds the digest of engine.json, and so ties each file to the image's digest."""

_LARGEST_RECORD = 2**26
_CHUNK_BYTES = 2**20
Document = dict[str, Any]

_LAYER = "application/vnd.oci.image.layer.v1.tar"
_CONFIG = "application/vnd.oci.image.config.v1+json"
_OCI = "org.opencontainers.image"
# With these, `oras pull` unpacks the layer into a folder.
_FOR_ORAS = {f"{_OCI}.title": FOLDER, "io.deis.oras.content.unpack": "true"}
# An image goes by the names that Go has for them, not those of `uname -m`.
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass
class _Known:
    """What has been read of an image, and its digests."""

    manifest: str
    layer: str
    record_digest: str
    record: bytes | None = None


_KNOWN: dict[str, _Known] = {}
"""The last image at each URI. A server that follows a tag then only asks whether it has moved."""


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
        if self._known.record is None:
            self._known.record = self._read_record()
        return self._known.record

    def _read_record(self) -> bytes:
        layer, digest = self._known.layer, self._known.record_digest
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
    def _known(self) -> _Known:
        if (known := _KNOWN.get(self._uri)) and self._registry.current_digest() == known.manifest:
            return known
        if (content := self._registry.manifest()) is None:
            raise InvalidEngineError(f"There is no image {self._uri}. Check its tag, or push the engine.")
        try:
            manifest = json.loads(content)
            layer, record = manifest["layers"][-1]["digest"], manifest["annotations"][ENGINE_DIGEST]
            if re.fullmatch("sha256:[0-9a-f]{64}", layer):
                _KNOWN[self._uri] = known = _Known(bytes_digest(content), layer, record)
                return known
        except (ValueError, LookupError, TypeError):
            pass
        raise InvalidEngineError(f"{self._uri} is not an engine. Name an image that `enginetune catalog push` made.")

    def _archive(self, folder: Path) -> tarfile.TarFile:
        """Returns the checked layer. It is kept in a nameless file beside the first download, where there is room."""
        folder.mkdir(parents=True, exist_ok=True)
        if not self._opened:
            layer, file = self._known.layer, tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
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


def push(folder: Path, record: StoredEngine, uri: str, base: str | None = None, architecture: str | None = None) -> str:
    """Returns the reference by digest. Without a tag, the engine's name is the tag. An engine always gives one digest.

    The image has nothing but the engine, or is the image `base` with the engine on top.
    """
    registry = Registry(uri, pushes=True)
    if registry.digest:
        raise BadInputError(f"{uri} names a digest, which follows from the content. Give a tag, or none.")
    architecture = architecture or record.architecture or "amd64"
    architecture = _ARCHITECTURES.get(architecture, architecture)
    config, layers = _copy_base(Registry(base), registry, architecture) if base else ({}, [])
    with tempfile.TemporaryFile() as file:
        unpacked = _write_layer(folder, record, file)
        layers.append(_upload(registry, file, f"{_LAYER}+gzip") | {"annotations": _FOR_ORAS})
    earlier = config.get("rootfs", {}).get("diff_ids", [])
    config = {"architecture": architecture, "os": "linux", "config": config.get("config", {})}
    with tempfile.TemporaryFile() as file:
        file.write(_encoded(config | {"rootfs": {"type": "layers", "diff_ids": [*earlier, unpacked]}}))
        settings = _upload(registry, file, _CONFIG)
    annotations = {
        ENGINE_DIGEST: file_digest(folder / ENGINE_FILE),
        f"{_OCI}.created": record.created,
        f"{_OCI}.description": f"{record.name}: {record.model.name} with {record.backend} on {record.device.name}",
    } | ({f"{_OCI}.version": record.model.version} if record.model.version else {})
    manifest = _encoded(
        {"schemaVersion": 2, "mediaType": MANIFEST, "config": settings, "layers": layers, "annotations": annotations}
    )
    registry.put_manifest(registry.tag or record.name, manifest)
    return f"{registry.repository}@{bytes_digest(manifest)}"


def pushed_manifest(registry: Registry, tag: str, digest: str) -> bytes | None:
    """Returns the manifest under a tag, if it is that of the engine with this digest."""
    content = registry.manifest(tag)
    return content if content and json.loads(content).get("annotations", {}).get(ENGINE_DIGEST) == digest else None


def _write_layer(folder: Path, record: StoredEngine, file: IO[bytes]) -> str:
    """Returns the digest of the archive inside. Weights hardly shrink, so gzip only wraps it."""
    with gzip.GzipFile("", "wb", 0, file, mtime=0) as wrapped, tarfile.open(fileobj=wrapped, mode="w|") as archive:
        names = [f"{FOLDER}/{name}" for name in (ENGINE_FILE, *sorted(record.files))]
        for parent in sorted({str(parent) for name in names for parent in Path(name).parents[:-1]}):
            entry = tarfile.TarInfo(parent)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(entry)
        for name in names:
            entry, path = tarfile.TarInfo(name), folder / name.removeprefix(f"{FOLDER}/")
            entry.size = path.stat().st_size
            with path.open("rb") as source:
                archive.addfile(entry, source)
    file.seek(0)
    with gzip.GzipFile(fileobj=file, mode="rb") as unpacked:
        return f"sha256:{hashlib.file_digest(unpacked, 'sha256').hexdigest()}"


def _upload(registry: Registry, file: Any, media_type: str) -> Document:
    file.seek(0)
    digest, size = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}", file.tell()
    if not registry.has_blob(digest):
        file.seek(0)
        registry.put_blob(digest, file)
    return {"mediaType": media_type, "digest": digest, "size": size}


def _copy_base(base: Registry, registry: Registry, architecture: str) -> tuple[Document, list[Document]]:
    """Copies a base image's layers into `registry`. Returns the image's configuration and its layers."""
    manifest = json.loads(base.manifest() or "{}")
    for each in manifest.get("manifests", []):
        if {"os": "linux", "architecture": architecture}.items() <= each.get("platform", {}).items():
            manifest = json.loads(base.manifest(each["digest"]) or "{}")
    if "layers" not in manifest:
        raise BadInputError(
            argument("base") + f": {base.repository} has no image of that tag for linux/{architecture}."
        )
    layers = []
    for layer in manifest["layers"]:
        if not registry.has_blob(layer["digest"]):
            with base.blob(layer["digest"]) as stream, tempfile.TemporaryFile() as file:
                shutil.copyfileobj(stream, file)
                file.seek(0)
                registry.put_blob(layer["digest"], file)
        kind = f"{_LAYER}+gzip" if layer["mediaType"].endswith(".gzip") else layer["mediaType"]
        layers.append({"mediaType": kind, "digest": layer["digest"], "size": layer["size"]})
    with base.blob(manifest["config"]["digest"]) as stream:
        return json.load(stream), layers


def _encoded(document: Document) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()
