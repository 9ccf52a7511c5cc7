"""Lets a server show that it runs an engine, so that no prune takes the engine's files.

In a folder the server holds a shared lock, which needs no right to write and ends with the process. In a bucket it
keeps renewing an empty object.
"""

import fcntl
import logging
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path

from enginetune.api.catalog import Entry
from enginetune.api.errors import EnginetuneError
from enginetune.catalog.files import prefix_of
from enginetune.store import layout
from enginetune.store.connect import local_path
from enginetune.store.objects import Store
from enginetune.store.variables import CLOUD_SCHEMES

Connect = Callable[[str], AbstractContextManager[Store]]

_RENEWAL_SECONDS = 300
# A server that was killed has this long to come back, and one that is cut off from the store to reach it again.
_LIFETIME = timedelta(hours=24)
_RELEASE_SECONDS = 1

logger = logging.getLogger(__name__)


def leased(uri: str, connect: Connect) -> AbstractContextManager[object]:
    """Holds a lease on the engine at a URI, if that is a place from which a prune could remove it."""
    if folder := local_path(uri):
        return _locked(folder, fcntl.LOCK_SH) if folder.is_dir() else nullcontext()
    found = layout.ENGINE.split(uri.rstrip("/"))
    if not found or uri.partition("://")[0] not in CLOUD_SCHEMES:
        return nullcontext()
    return _renewed(found[0], layout.LEASE(**found[1], server=uuid.uuid4().hex), connect)


def is_served(store: Store, entry: Entry) -> bool:
    if not store.folder:
        leases = store.listing(layout.LEASE.listing(namespace=entry.slot.namespace, name=entry.name))
        return any(datetime.now(UTC) - lease.modified < _LIFETIME for lease in leases)
    try:
        with _locked(store.folder / prefix_of(entry), fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _renewed(uri: str, key: str, connect: Connect) -> Iterator[None]:
    """Renews a lease in a thread, so that an outage of the store holds up neither serving nor stopping."""
    ended = threading.Event()

    def keep() -> None:
        write(lambda store: store.put(key, b""))
        while not ended.wait(_RENEWAL_SECONDS):
            write(lambda store: store.put(key, b""))
        write(lambda store: store.delete(key))

    def write(request: Callable[[Store], None]) -> None:
        try:
            with connect(uri) as store:
                request(store)
        except EnginetuneError as error:
            logger.warning("Cannot write the lease %s, which keeps a prune from removing the engine. %s", key, error)

    thread = threading.Thread(target=keep, name="lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_RELEASE_SECONDS)
