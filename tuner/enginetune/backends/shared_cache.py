"""Reads and writes the files that builds share through the store, such as compiled programs and kernel timings.

A file is named `KEY-DIGEST.SUFFIX`. So it never changes under its name, and a damaged one is a miss.
"""

import hashlib
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def read(folder: Path, key: str, suffix: str) -> dict[Path, bytes]:
    """Returns the content of each intact file of a key, in the order of their names, and removes the damaged ones."""
    intact = {}
    for path in sorted(folder.glob(f"{key}-*{suffix}")):
        with suppress(FileNotFoundError):  # Another build has just removed it.
            content = path.read_bytes()
            if path.name == _name(key, content, suffix):
                intact[path] = content
            else:
                path.unlink()
    return intact


def write(folder: Path, key: str, suffix: str, content: bytes, replaces: Iterable[Path] = ()) -> None:
    """Shares the content under a key, and then removes the files that it replaces."""
    target = folder / _name(key, content, suffix)
    folder.mkdir(parents=True, exist_ok=True)
    # Written beside the folder, so that no half of a file is ever shared.
    with tempfile.TemporaryDirectory(dir=folder.parent) as drafts:
        (draft := Path(drafts, target.name)).write_bytes(content)
        draft.replace(target)
    for path in set(replaces) - {target}:
        path.unlink(missing_ok=True)


def _name(key: str, content: bytes, suffix: str) -> str:
    return f"{key}-{hashlib.sha256(content).hexdigest()[:32]}{suffix}"
