"""Copies an engine into a folder: verified, whole or not at all, and continuing where an earlier try stopped."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from enginetune.api.engine import ENGINE_FILE, StoredEngine
from enginetune.api.errors import BadInputError, DiskFullError, InvalidEngineError
from enginetune.runtime.stored import LocalEngine, Origin, fetch
from enginetune.store.objects import Store, bytes_digest, durable_rename, file_digest, make_folder, sync

_STAGING = ".enginetune-pull"
# What the root of a fresh volume may hold.
_HARMLESS = {"lost+found"}


def pull(origin: Origin, digest: str | None, folder: Path) -> LocalEngine:
    """Copies an engine into a folder that is new, empty, or holds an engine. That stays until the new one is whole."""
    record, content = origin.read(digest)
    if not origin.store:
        origin = Origin(str(fetch(origin, digest).folder))  # A damaged folder fails before anything is written.
    folder = folder.resolve()
    with suppress(InvalidEngineError):
        return fetch(str(folder), bytes_digest(content))
    try:
        # An existing folder may be a mounted volume, which cannot be renamed, and whose parent may be read-only.
        staging = folder / _STAGING if folder.exists() else folder.with_name(f".{folder.name}{_STAGING}")
        _files_to_replace(folder)  # A wrong folder is refused before anything is written into it.
        with _exclusive(staging):
            with suppress(InvalidEngineError):  # The pull that this one waited for may have brought the engine.
                pulled = fetch(str(folder), bytes_digest(content))
                shutil.rmtree(staging)
                return pulled
            _download(origin, record, staging)
            (staging / ENGINE_FILE).write_bytes(content)
            for path in staging.rglob("*"):
                sync(path)
            if folder.exists():
                _swap(staging, folder, _files_to_replace(folder), record)
            else:
                durable_rename(staging, folder)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(f"The disk that holds {folder} is full. Free some space and pull again.") from None
        raise BadInputError(
            f"Cannot write {error.filename or folder}: {error.strerror}. Name another folder."
        ) from None
    return LocalEngine(folder, record, bytes_digest(content))


def _files_to_replace(folder: Path) -> list[str]:
    names = {path.name for path in folder.iterdir()} - _HARMLESS if folder.exists() else set()
    with suppress(InvalidEngineError):
        return list(Origin.at(str(folder)).read()[0].files)
    if names and _STAGING not in names:
        raise BadInputError(f"{folder} holds files that are not an engine's. Name a new or an empty folder.")
    return []


@contextmanager
def _exclusive(staging: Path) -> Iterator[None]:
    """Waits for another pull, as when replicas share a volume."""
    while True:
        make_folder(staging)
        try:
            descriptor = os.open(staging, os.O_RDONLY)
        except FileNotFoundError:
            continue  # Another pull has just finished with it.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            try:
                is_ours = os.path.samestat(staging.stat(), os.fstat(descriptor))
            except FileNotFoundError:
                continue
            if is_ours:
                yield
                return
        finally:
            os.close(descriptor)


def _download(origin: Origin, record: StoredEngine, staging: Path) -> None:
    for path in [path for path in staging.rglob("*") if path.is_file()]:
        if path.relative_to(staging).as_posix() not in record.files:
            path.unlink()  # From a pull of another engine.
    store = origin.store or Store(origin.uri)
    for name, expected in record.files.items():
        path = staging / name
        # What an earlier try left can be wrong, so that gets a second go from the start.
        for _ in range(2 if path.exists() else 1):
            if not store.resume(name, path):
                raise origin.missing(name)
            if file_digest(path) == expected:
                break
            path.unlink()
        else:
            raise origin.damaged(name)


def _swap(staging: Path, folder: Path, replaced: list[str], record: StoredEngine) -> None:
    """Replaces a folder's engine. engine.json leaves first and arrives last, so a folder that has it is whole."""
    (folder / ENGINE_FILE).unlink(missing_ok=True)
    sync(folder)
    for name in replaced:
        if (folder / name).parent.resolve().is_relative_to(folder):
            (folder / name).unlink(missing_ok=True)
    for name in (*record.files, ENGINE_FILE):
        durable_rename(staging / name, folder / name)
    shutil.rmtree(staging)
