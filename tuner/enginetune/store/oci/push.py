"""Writes an engine to a registry, as an ordinary image that a node can mount."""

import gzip
import hashlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import IO, Any

from enginetune.api.engine import ENGINE_FILE, StoredEngine
from enginetune.api.errors import BadInputError
from enginetune.api.messages import argument
from enginetune.store.objects import bytes_digest, file_digest
from enginetune.store.oci.image import ENGINE_DIGEST, FOLDER
from enginetune.store.oci.registry import MANIFEST, Registry

Document = dict[str, Any]

_LAYER = "application/vnd.oci.image.layer.v1.tar"
_CONFIG = "application/vnd.oci.image.config.v1+json"
_OCI = "org.opencontainers.image"
# With these, `oras pull` unpacks the layer into a folder.
_FOR_ORAS = {f"{_OCI}.title": FOLDER, "io.deis.oras.content.unpack": "true"}
# An image goes by the names that Go has for them, not those of `uname -m`.
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def push(folder: Path, record: StoredEngine, uri: str, base: str | None = None, architecture: str = "amd64") -> str:
    """Returns the reference by digest. Without a tag, the engine's name is the tag. An engine always gives one digest.

    The image has nothing but the engine, or is the image `base` with the engine on top.
    """
    registry = Registry(uri)
    if registry.digest:
        raise BadInputError(f"{uri} names a digest, which follows from the content. Give a tag, or none.")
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
