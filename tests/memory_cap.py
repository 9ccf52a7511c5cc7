"""A real cap on memory: a cgroup below that of the tests, so that their own limits still apply."""

import os
import re
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.builders import eventually


@dataclass(frozen=True)
class Cap:
    folder: Path

    @property
    def prefix(self):
        """Goes before a command that is to run under the cap."""
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', self.folder / "cgroup.procs"]

    @property
    def kills(self):
        return int(re.search(r"oom_kill (\d+)", (self.folder / "memory.oom_control").read_text())[1])


@contextmanager
def memory_cap(size):
    """It takes root and cgroup v1. Without those a test is skipped, but in CI it fails."""
    own = re.search(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())
    if not own or not os.access(parent := Path("/sys/fs/cgroup/memory", own[1]), os.W_OK):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("a cap on memory takes root and cgroup v1")
    (folder := parent / f"enginetune-test-{uuid.uuid4().hex}").mkdir()
    try:
        for name in ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes"):
            if (folder / name).exists():
                (folder / name).write_text(str(size))
        yield Cap(folder)
    finally:
        eventually(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()
