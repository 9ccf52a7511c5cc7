"""What a server is given: its settings, the source of its engines, and folders to download them into."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import filelock

from enginetune.api.errors import BadInputError
from enginetune.api.serving import GRPC_PORT, HTTP_PORT
from enginetune.runtime.stored import LocalEngine

_LOCK = "enginetune-serve.lock"


@dataclass(frozen=True)
class ServerSettings:
    """The settings of a server: where it listens, what it accepts, and how it batches."""

    host: str = "127.0.0.1"
    http_port: int = HTTP_PORT
    grpc_port: int = GRPC_PORT
    name: str | None = None
    """The model's name in requests. By default that of the tuned model."""
    batching: bool = True
    batch_delay_seconds: float = 0
    """How long a batch that is not full may wait for more requests."""
    max_queue: int | None = None
    """The most requests that wait for the engine. `limits.py` has the defaults for this and the next four."""
    max_request_bytes: int | None = None
    max_rows: int | None = None
    memory_bytes: int | None = None
    """The memory for all requests and answers in flight."""
    workers: int | None = None
    """The number of fronts."""
    poll_seconds: float | None = None
    """The time between two looks for another engine. Without it the first engine stays."""
    proves: bool = True
    """Whether a new engine must first do as well as the one that serves, on live calls."""
    leaving_seconds: float = 0
    """How long it still takes requests after SIGTERM, while it asks its clients to connect anew."""
    drain_seconds: float = 25
    idle_seconds: float = 75
    """How long a connection stays open between requests. Most proxies keep theirs for 60 s, and should close first."""
    key_file: Path | None = None
    tls_files: tuple[Path, Path] | None = None
    """The certificate and its private key."""


class ServedSource(Protocol):
    """Says which engine should serve, and gets its files. Its methods may block, and are called one at a time."""

    def current(self) -> str:
        """The digest of the engine that should serve now."""

    def is_asked_for(self) -> bool:
        """True if a person has asked for the engine that `current` last named. It then need not prove itself."""

    def fetch(self, digest: str) -> AbstractContextManager[LocalEngine]:
        """Leases and verifies the engine that `current` last named. Leaving the block removes any download."""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields the path for a download, which is removed afterwards. Also removes the downloads of killed servers."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "enginetune" / "serve"
    folder = root / uuid.uuid4().hex
    with ExitStack() as stack:
        try:
            root.mkdir(parents=True, exist_ok=True)
            # Servers share the root, and none may sweep it while another has a folder that is not yet locked.
            with filelock.FileLock(root / _LOCK):
                _remove_abandoned(root)
                folder.mkdir()
                stack.enter_context(filelock.FileLock(folder / _LOCK, thread_local=False))
        except OSError as error:
            raise BadInputError(
                f"Cannot write {root}: {error.strerror}. Set XDG_CACHE_HOME to a folder with room that you may write."
            ) from None
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder / "engine"


def _remove_abandoned(root: Path) -> None:
    for lock in root.glob(f"*/{_LOCK}"):
        with suppress(OSError), filelock.FileLock(lock, timeout=0):  # A timeout is an OSError.
            shutil.rmtree(lock.parent)
