"""Files on this machine, those of a mounted volume claim included."""

import itertools
import os
from pathlib import Path, PurePosixPath

from enginetune.api.errors import InvalidModelError, SourceNotFoundError
from enginetune.model.sources.base import Source

_MOST_FILES_LISTED = 50_000


class LocalSource(Source):
    """A source on this machine, or on a mounted volume claim."""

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


def claim_path(claim_and_path: str) -> Path:
    claim, _, path = claim_and_path.partition("/")
    if not claim or ".." in claim_and_path.split("/"):
        raise ValueError("its form is pvc://CLAIM/PATH, without `..`")
    mount = Path(os.environ.get("ENGINETUNE_CLAIMS_DIR", "/mnt/claims"), claim)
    if not mount.is_dir():
        raise SourceNotFoundError(
            f"The claim {claim} is not mounted at {mount}. pvc:// works in a cluster; on one machine, give a path."
        )
    return mount / path.lstrip("/")
