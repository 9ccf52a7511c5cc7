"""Files on this machine, those of a mounted claim or ConfigMap included."""

import itertools
import os
from pathlib import Path, PurePosixPath

from enginetune.api.errors import InvalidModelError, SourceNotFoundError
from enginetune.api.protocol import VOLUME_FOLDERS
from enginetune.model.sources.base import Source

_MOST_FILES_LISTED = 50_000


class LocalSource(Source):
    """A source on this machine, or on a mounted volume."""

    def __init__(self, path: Path) -> None:
        self.path = PurePosixPath(path)

    def get(self, path: PurePosixPath) -> Path | None:
        try:
            if not Path(path).is_file():
                return None
            Path(path).open("rb").close()
        except OSError as error:
            raise SourceNotFoundError(
                f"Cannot read {path}: {error.strerror}. Check the path, and that user {os.getuid()} may read it."
            ) from None
        return Path(path)

    def files(self, folder: PurePosixPath) -> list[PurePosixPath]:
        found = (PurePosixPath(parent, name) for parent, _, names in os.walk(folder) for name in names)
        return sorted(itertools.islice(found, _MOST_FILES_LISTED))

    def show(self, path: PurePosixPath) -> str:
        return str(path)

    def get_beside(self, model: PurePosixPath, location: PurePosixPath) -> Path | None:
        file = self.get(model.parent / location)
        if file and not (file.resolve().is_relative_to(Path(model.parent).resolve()) or _same_blobs(Path(model), file)):
            raise InvalidModelError(
                f"The weight file {file} is a link that leaves the model's folder. Put the file itself in its place."
            )
        return file


def _same_blobs(model: Path, file: Path) -> bool:
    """Returns whether both are links into one `blobs` folder, as the files in the Hugging Face cache are."""
    if not (model.is_symlink() and file.is_symlink()):
        return False
    first, second = ((link.parent / link.readlink()).parent.resolve() for link in (model, file))
    return first == second == file.resolve().parent and first.name == "blobs"


def mounted_path(scheme: str, name_and_path: str) -> Path:
    """Returns the place of a file in a claim or a ConfigMap, which the operator has mounted."""
    name, _, path = name_and_path.partition("/")
    if not name or ".." in name_and_path.split("/"):
        raise ValueError(f"its form is {scheme}://{'CLAIM' if scheme == 'pvc' else 'NAME'}/PATH, without `..`")
    mount = Path(os.environ.get("ENGINETUNE_CLAIMS_DIR", VOLUME_FOLDERS[scheme]), name)
    if not mount.is_dir():
        kind = "claim" if scheme == "pvc" else "ConfigMap"
        raise SourceNotFoundError(
            f"The {kind} {name} is not mounted at {mount}. {scheme}:// works in a cluster; on one machine, give a path."
        )
    return mount / path.lstrip("/")
