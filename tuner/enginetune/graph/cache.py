"""A folder of rewritten models that several processes share, and that does not grow without end."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

_SMALLEST_LIMIT = 4 * 2**30
_COPIES = 8
# A build writes a copy of the weights for each phase, and a winner is then copied with its original.
_COPIES_OF_A_BUILD = 4
# A caller is given a path, and needs a moment to open it.
_GRACE_SECONDS = 30


class StepCache:
    """A cache of folders by key, which drops those that were unused for longest."""

    def __init__(self, folder: Path, model_bytes: int) -> None:
        self.folder = folder
        self._limit, self._room = max(_SMALLEST_LIMIT, _COPIES * model_bytes), _COPIES_OF_A_BUILD * model_bytes

    def get(self, key: str, write: Callable[[Path], None]) -> Path:
        """Returns the folder of this key. If there is none, `write` fills one, while others who want it wait."""
        self.folder.mkdir(parents=True, exist_ok=True)
        entry = self.folder / key
        with self._lock(key):
            if entry.exists():
                os.utime(entry)
                return entry
            draft = entry.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                write(draft)
                draft.rename(entry)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            os.utime(entry)
        self._trim(lambda total: total <= self._limit)
        return entry

    def make_room(self) -> None:
        """Drops entries while the disk lacks room for a build. Call it between builds, as one holds several entries."""
        if self.folder.exists() and not self._has_room():
            self._trim(lambda _: self._has_room())

    def _has_room(self) -> bool:
        return shutil.disk_usage(self.folder).free >= self._room

    def _lock(self, key: str) -> FileLock:
        return FileLock(self.folder / f"{key}.lock")

    def _trim(self, fits: Callable[[int], bool]) -> None:
        """Removes the entries unused for longest, and drafts that a killed process left, until the rest fits."""
        entries = []
        for entry in self.folder.iterdir():
            try:
                if entry.is_dir():
                    entries.append((entry.stat().st_mtime, sum(file.stat().st_size for file in entry.iterdir()), entry))
            except FileNotFoundError:
                continue
        total = sum(size for _, size, _ in entries)
        for _, size, entry in sorted(entries):
            if fits(total):
                return
            try:
                with self._lock(entry.stem).acquire(blocking=False):
                    if time.time() - entry.stat().st_mtime > _GRACE_SECONDS:
                        # Renamed first, so that a crash leaves no half of an entry under its own name.
                        shutil.rmtree(entry.replace(entry.with_suffix(".draft")))
                        total -= size
            except (Timeout, OSError):
                continue
