"""An object store, with errors that say what should happen next."""

import errno
import functools
import hashlib
import math
import os
import re
import secrets
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar

from obstore.exceptions import AlreadyExistsError, BaseError, GenericError
from obstore.store import ObjectStore
from pydantic import ValidationError

from enginetune.api.base import Record
from enginetune.api.errors import DiskFullError, StoreFullError, StoreUnreachableError, UnsuitableStoreError
from enginetune.api.messages import redact
from enginetune.store import layout
from enginetune.store.connect import advice_on_refusal, cause_of, connect, is_outage, local_path

R = TypeVar("R", bound=Record)
T = TypeVar("T")
MAX_PARTS = 10_000
"""The most parts that S3 and GCS take for one object."""
_PAUSE_SECONDS = 1
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 4
_CHUNK_BYTES = 2**20
_SMALLEST_PART_BYTES = 5 * 2**20
_PARTS_AT_ONCE = 8
_FOLDER_TRIES = 20
# SeaweedFS has no word for it but 500. MinIO answers 507, and Ceph names the quota.
_FULL = re.compile(r"status code: 50[07]|QuotaExceeded")
# This is how the bundled store's gateway says whose room has run out, and what to do.
_EXPLAINED_FULL = re.compile(r"QuotaExceeded: (.*`enginetune catalog prune`.*?\.)(?: |$)")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def folder_digests(folder: Path) -> dict[str, str]:
    """Returns the digest of every file in a folder and below, by its path there."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in files}


def bytes_digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Makes a folder and its missing parents, so that they outlast a power cut."""
    if not folder.is_dir():
        make_folder(folder.parent)
        try:
            folder.mkdir()
        except FileExistsError:
            # Another process has made the folder, and may even have removed it again.
            if folder.is_file() or (folder.is_symlink() and not folder.is_dir()):
                raise
        sync(folder.parent)


def durable_rename(source: Path, target: Path) -> None:
    """Renames a file or a folder. After a power cut, `target` is either what it was before or all of `source`."""
    sync(source)
    make_folder(target.parent)
    source.replace(target)
    sync(target.parent)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file for writing, which takes this name only once it is whole."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def part_bytes(size: int) -> int:
    """Returns the size of the parts in which an object is uploaded."""
    return max(_SMALLEST_PART_BYTES, math.ceil(size / MAX_PARTS))


@dataclass(frozen=True)
class Listed:
    """An object in a listing of a store."""

    key: str
    size: int
    modified: datetime


class Store:
    """The objects below one URI.

    Every write is atomic, so a reader sees all of an object or none of it. A write is on the disk when it returns.
    """

    def __init__(
        self, uri: str, *, role: str = "STORE", retry_timeout: float = 120, variables: Mapping[str, str] | None = None
    ) -> None:
        self.folder = local_path(uri)
        """Where the objects are, if the store is a folder on this machine."""
        self.uri = self.folder.as_uri() if self.folder else uri.rstrip("/")
        if self.folder:
            try:
                make_folder(self.folder)
            except OSError as error:
                raise UnsuitableStoreError(
                    f"Cannot use {self.folder} as a folder: {error.strerror}. Name another place."
                ) from None
        self._retry_timeout = retry_timeout
        self._connect = functools.partial(connect, self.uri, role, variables=variables)
        self._client = self._connect(0)

    @functools.cached_property
    def _downloader(self) -> ObjectStore:
        """A client that retries by itself, and so goes on where a stream broke off."""
        return self._connect(self._retry_timeout)

    def uri_of(self, key: str) -> str:
        return (self.folder / key).as_uri() if self.folder else f"{self.uri}/{key}"

    def get(self, key: str) -> bytes | None:
        with self._errors():
            try:
                return self._request(lambda: bytes(self._client.get(key).bytes()))
            except FileNotFoundError:
                return None

    def digest(self, key: str) -> str | None:
        """Returns the digest of an object, or None if there is none. The object is streamed, so it may be large."""
        found = hashlib.sha256()
        with self._errors():
            try:
                answer = self._downloader.get(key)
            except FileNotFoundError:
                return None
            for chunk in answer.stream(_CHUNK_BYTES):
                found.update(chunk)
        return f"sha256:{found.hexdigest()}"

    def get_record(self, key: str, kind: type[R]) -> R | None:
        content = self.get(key)
        return None if content is None else kind.model_validate_json(content)

    def get_readable(self, key: str, kind: type[R]) -> R | None:
        """Returns a record that can be made again, or None if it is missing, damaged or from a later release."""
        with suppress(ValidationError):
            return self.get_record(key, kind)
        return None

    def put(self, key: str, content: bytes | Path) -> None:
        with self._write_errors():
            self._put(key, content, "overwrite")

    def move(self, key: str, file: Path) -> None:
        """Moves a local file into the store. That copies nothing if the store is a folder on the same disk."""
        with self._write_errors():
            try:
                if self.folder:
                    durable_rename(file, self._path(key))
                    return
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
            self._put(key, file, "overwrite")
        file.unlink()

    def put_record(self, key: str, record: Record) -> None:
        self.put(key, record.to_json(indent=1).encode())

    def create(self, key: str, content: bytes) -> bool:
        """Writes an object unless it exists. Of several writers with different content, exactly one gets True."""
        deadline = time.monotonic() + self._retry_timeout
        while True:
            try:
                return self._create_once(key, content)
            except StoreUnreachableError:
                # After a conflict, or a large write whose connection broke, another try is safe.
                if time.monotonic() > deadline:
                    raise
            time.sleep(_PAUSE_SECONDS)

    def sizes(self, prefix: str = "") -> dict[str, int]:
        """Returns the size of each object in the folder `prefix` and below, by key."""
        return {item.key: item.size for item in self.listing(prefix)}

    def listing(self, prefix: str = "") -> list[Listed]:
        with self._errors():
            found = self._request(lambda: self._client.list(prefix or None).collect())
        return [Listed(meta["path"], meta["size"], meta["last_modified"]) for meta in found]

    def folders(self, prefix: str) -> list[str]:
        """Returns the prefixes of the folders that lie directly in the folder `prefix`."""
        with self._errors():
            return list(self._request(lambda: self._client.list_with_delimiter(prefix))["common_prefixes"])

    def delete(self, *keys: str) -> None:
        with self._errors():
            for key in keys:
                try:
                    self._request(functools.partial(self._client.delete, key))
                except FileNotFoundError:
                    continue
                # The client also removes the folders that became empty, so the deepest that is left has changed.
                for folder in self._path(key).parents if self.folder else ():
                    with suppress(FileNotFoundError):
                        sync(folder)
                        break

    def download(self, key: str, path: Path) -> bool:
        """Copies an object to a file, which appears only when it is whole. Returns False if there is no such object."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._errors():
            try:
                answer = self._downloader.get(key)
            except FileNotFoundError:
                return False
            with replacing(path) as file:
                file.writelines(answer.stream())
        return True

    def resume(self, key: str, path: Path) -> bool:
        """Adds to a file what it lacks of an object. Returns False if there is no such object."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._errors():
            try:
                size = self._downloader.head(key)["size"]
            except FileNotFoundError:
                return False
            with path.open("ab") as file:
                if (start := file.tell()) < size:
                    for chunk in self._downloader.get(key, options={"range": (start, size)}).stream(_CHUNK_BYTES):
                        file.write(chunk)
        return True

    def check(self) -> None:
        """Refuses a store that would let two workers overwrite each other's trials."""
        key = layout.PROBE(name=uuid.uuid4().hex)
        self.create(key, b"first")
        overwritten = self.create(key, b"second")
        self.delete(key)
        if overwritten:
            raise UnsuitableStoreError(
                f"The store {redact(self.uri)} does not honour create-if-absent (If-None-Match: *), "
                "so workers would lose trials. Upgrade it or use another store."
            )

    def _put(self, key: str, content: bytes | Path, mode: Literal["create", "overwrite"]) -> None:
        if self.folder:
            self._put_file(self._path(key), content, mode)
            return
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        if size <= _CHUNK_BYTES:
            self._request(lambda: self._client.put(key, content, mode=mode))
            return
        # This client retries by itself, since it can repeat one part alone. A conditional write has no parts.
        part = part_bytes(size)
        sending = size if mode == "create" else min(size, part * _PARTS_AT_ONCE)
        client = self._connect(self._retry_timeout, sending=sending)
        client.put(key, content, mode=mode, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)

    def _put_file(self, path: Path, content: bytes | Path, mode: Literal["create", "overwrite"]) -> None:
        """Writes an object of a folder store. obstore would not sync it."""
        # obstore's listings leave out a name that ends like this, so a draft that a kill leaves behind is no object.
        draft = path.with_name(f"{path.name}#{secrets.randbits(63)}")
        for _ in range(_FOLDER_TRIES):
            with suppress(FileNotFoundError):  # Another process's deletion may remove the folder while it is empty.
                make_folder(path.parent)
                draft.touch()
                break
        try:
            if isinstance(content, Path):
                shutil.copyfile(content, draft)
            else:
                draft.write_bytes(content)
            sync(draft)
            (os.link if mode == "create" else os.replace)(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        with suppress(FileNotFoundError):  # Another process has already deleted the object, and its folder with it.
            sync(path.parent)

    def _path(self, key: str) -> Path:
        assert self.folder
        if {"", ".", ".."} & set(key.split("/")):
            raise ValueError(f"{key!r} is not a key below a store's folder")
        return self.folder / key

    def _request(self, send: Callable[[], T]) -> T:
        """Repeats a small request during an outage. obstore would also repeat one that is refused with 501."""
        deadline, pause = time.monotonic() + self._retry_timeout, _FIRST_PAUSE_SECONDS
        while True:
            try:
                return send()
            except GenericError as error:
                if not is_outage(error) or time.monotonic() > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _create_once(self, key: str, content: bytes) -> bool:
        with self._write_errors():
            try:
                self._put(key, content, "create")
                return True
            except (AlreadyExistsError, FileExistsError):
                stored = self.get(key)
        if stored is None:
            # S3 answers 409 while another write of the key is in flight, which may yet fail.
            raise StoreUnreachableError(f"The store {redact(self.uri)} keeps reporting a conflict on {key}. Try again.")
        # When the answer to a write is lost, its retry collides with the write itself.
        return stored == content

    @contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            with self._errors():
                yield
        except (StoreUnreachableError, UnsuitableStoreError) as error:
            if not _FULL.search(str(error)):
                raise
            if explained := _EXPLAINED_FULL.search(str(error)):
                raise StoreFullError(f"The store takes no more data. {explained[1]} The study then resumes.") from None
            self.get(layout.PROBE(name="reachable"))  # A store that fails this too is not just full.
            raise StoreFullError(
                f"The store {redact(self.uri)} answers, but takes no more data: it is most likely full. "
                "Run `enginetune catalog prune`, or give it more room. The study then resumes."
            ) from None

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            where, cause = redact(self.uri), cause_of(error)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFullError(
                    f"The disk filled up while using {where}. Free some space and run again: the study resumes."
                ) from None
            advice = "Check that it exists, and the right to use it." if self.folder else advice_on_refusal(error)
            if advice:
                raise UnsuitableStoreError(f"The store {where} refused a request: {cause}. {advice}") from None
            raise StoreUnreachableError(
                f"Cannot reach the store {where}: {cause}. Check its endpoint, and that it is running."
            ) from None
