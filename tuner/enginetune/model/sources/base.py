"""The interface of a source, and the limits that all sources keep."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Literal, TypeAlias

from enginetune.api.errors import BadInputError, SourceNotFoundError
from enginetune.api.units import format_bytes
from enginetune.model import limits

Role: TypeAlias = Literal["MODEL", "SAMPLES"]


class Source(ABC):
    """A tree of files, and the place in it that a URI names."""

    path: PurePosixPath
    registered: str | None = None
    """The URI of the very version, for a model from a registry."""

    @abstractmethod
    def get(self, path: PurePosixPath) -> Path | None:
        """Returns the file on this machine, or None if the source has no such file."""

    @abstractmethod
    def files(self, folder: PurePosixPath) -> list[PurePosixPath]:
        """Returns the files in a folder and below. There are none if the folder is absent or cannot be listed."""

    @abstractmethod
    def show(self, path: PurePosixPath) -> str:
        """Returns the name of a file for a message, without credentials."""

    def get_beside(self, model: PurePosixPath, location: PurePosixPath) -> Path | None:
        """Returns a file that the model refers to by a relative path without `..`."""
        return self.get(model.parent / location)


def credential(role: Role, variable: str) -> str | None:
    # A Secret made from a file usually ends in a newline, which no header may hold.
    return (os.environ.get(f"ENGINETUNE_{role}_{variable}") or os.environ.get(variable) or "").strip() or None


def check_download_size(size: int, shown: str) -> None:
    if size > limits.MAX_DOWNLOAD_BYTES:
        raise BadInputError(
            f"{shown} has {format_bytes(size)} or more, and the limit for a download is "
            f"{format_bytes(limits.MAX_DOWNLOAD_BYTES)}. Check that the URI names the right file."
        )


def save_download(chunks: Iterable[bytes], shown: str, downloads: Path) -> Path:
    """Saves a download under a new name, since the remote name is not to be trusted."""
    with tempfile.NamedTemporaryFile(dir=downloads, delete=False) as file:
        for chunk in chunks:
            check_download_size(file.tell() + len(chunk), shown)
            file.write(chunk)
    return Path(file.name)


def gather(source: Source, folder: PurePosixPath, names: Iterable[str], target: Path) -> list[str]:
    """Links those of these files that exist into `target`, for a library that reads a folder. Returns their names."""
    target.mkdir(parents=True, exist_ok=True)
    listed = []
    with suppress(SourceNotFoundError):  # Keys that may read a file need not be allowed to list its folder.
        listed = source.files(folder)
    # A mirror may refuse a file that it lacks, so only what is listed is asked for.
    paths = [folder / name for name in names if not listed or folder / name in listed]
    found = {path.name: file for path in paths if (file := source.get(path))}
    for name, file in found.items():
        (target / name).unlink(missing_ok=True)
        (target / name).symlink_to(file)
    return list(found)
