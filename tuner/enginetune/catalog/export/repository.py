"""Writes one model into a repository: NAME/config.pbtxt, and its files in NAME/1."""

import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from enginetune.api.base import Record
from enginetune.api.errors import BadInputError
from enginetune.catalog.export.config import HEADER
from enginetune.catalog.export.native import native_model
from enginetune.catalog.export.python import python_model
from enginetune.runtime.stored import LocalEngine

CONFIG_FILE = "config.pbtxt"


class Exported(Record):
    """The result of an export."""

    folder: Path
    runtime: str
    """What Triton's back end should have been built with, or its Python have installed."""
    server_flags: list[str]
    pool_bytes: int | None = None
    warnings: list[str]


def export(
    engines: list[LocalEngine], repository: Path, name: str | None = None, *, force: bool = False, python: bool = False
) -> Exported:
    """Exports an engine, or one model's plans for different GPUs. With `python`, Triton runs the engine itself."""
    first = engines[0].record
    name = name or re.sub(r"[^\w.-]+", "-", first.model.name, flags=re.ASCII).strip(".-")[:128] or "model"
    if not re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII):
        raise BadInputError(f"--name {name!r}: use letters, digits, dots, hyphens and underscores.")
    config, files = (python_model if python else native_model)(name, engines)
    _write(repository / name, config.text, files, force)
    return Exported(
        folder=repository / name,
        runtime=f"{first.backend} {first.runtime_version}",
        server_flags=[f"--model-repository={repository}", *config.server_flags],
        pool_bytes=config.pool_bytes,
        warnings=config.warnings,
    )


def _is_an_export(folder: Path) -> bool:
    config = folder / CONFIG_FILE
    is_ours = config.is_file() and config.read_bytes().startswith(HEADER.encode())
    return is_ours and {path.name for path in folder.iterdir()} <= {CONFIG_FILE, "1"}


def _write(folder: Path, config: str, files: Mapping[str, Path], force: bool) -> None:
    if folder.exists() and not _is_an_export(folder):
        raise BadInputError(f"{folder} exists, and holds files that no export wrote. Choose another --name.")
    if folder.exists() and not force:
        raise BadInputError(f"{folder} exists. Choose another --name, or replace an earlier export with --force.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as temporary:
            fresh = Path(temporary) / "new"
            for name, source in files.items():
                (fresh / "1" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, fresh / "1" / name)
            (fresh / CONFIG_FILE).write_text(config, encoding="utf-8")
            if folder.exists():
                folder.rename(Path(temporary) / "old")
            fresh.rename(folder)
    except OSError as error:
        raise BadInputError(f"Cannot write {folder}: {error.strerror}. Name another place.") from None
