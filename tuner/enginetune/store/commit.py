"""Writes a folder of several files to a store as one whole, however many writers race or die on the way.

Each writer stages its files in a place of its own. One create-if-absent then chooses among them. From there on any
writer can copy the chosen files into place, and all who do so write the same bytes.
"""

import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from enginetune.api.base import Record
from enginetune.store import layout
from enginetune.store.objects import Store, file_digest


class _Choice(Record):
    attempt: str
    digests: dict[str, str]
    """The digest of each file by its name, in the order of writing. The last file marks the folder as whole."""


@dataclass(frozen=True)
class FolderCommit:
    """The writing of the folder `prefix`, whose file `last` marks it as whole. `staging` is the writers' own prefix."""

    store: Store
    prefix: str
    last: str
    staging: str

    def write(self, folder: Path, files: Sequence[str]) -> None:
        """Offers these local files and `last`. On return the folder is whole, with them or with a rival's."""
        ours = _Choice(
            attempt=uuid.uuid4().hex, digests={name: file_digest(folder / name) for name in (*files, self.last)}
        )
        while not self.finish():
            for name in ours.digests:
                self.store.put(self._staged(ours, name), folder / name)
            # A choice is removed once it has been carried out, so a slow writer can win after the folder is whole.
            if self.store.create(self._choice_key, ours.to_json().encode()) and not self._is_whole():
                for name in ours.digests:
                    self.store.put(f"{self.prefix}/{name}", folder / name)

    def finish(self) -> bool:
        """Carries out a choice that has been made, if any. Returns whether the folder is whole."""
        if (
            not self._is_whole()
            and (content := self.store.get(self._choice_key)) is not None
            and not self._copy(content)
        ):
            # Either another writer has finished and cleaned up, or something is damaged and the choice is void.
            self.store.delete(self._choice_key)
        if whole := self._is_whole():
            self.store.delete(*self.store.sizes(self.staging))
        return whole

    def _copy(self, choice: bytes) -> bool:
        """Copies the chosen files into place. Returns False if one of them cannot be shown to be intact."""
        try:
            chosen = _Choice.model_validate_json(choice)
        except ValidationError:
            return False
        if not {self._staged(chosen, name) for name in chosen.digests} <= self.store.sizes(self.staging).keys():
            return False
        with tempfile.TemporaryDirectory() as temporary:
            file = Path(temporary, "file")
            for name, digest in chosen.digests.items():
                if not self.store.download(self._staged(chosen, name), file) or file_digest(file) != digest:
                    return False
                self.store.put(f"{self.prefix}/{name}", file)
        return True

    def _is_whole(self) -> bool:
        return self.store.get(f"{self.prefix}/{self.last}") is not None

    def _staged(self, choice: _Choice, name: str) -> str:
        return layout.STAGED_FILE.within(self.staging, attempt=choice.attempt, path=name)

    @property
    def _choice_key(self) -> str:
        return layout.STAGING_CHOICE.within(self.staging)
