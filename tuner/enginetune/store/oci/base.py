"""The interface of a remote place that holds one engine. It is all that loading and pulling need of a store."""

from pathlib import Path
from typing import Protocol

from enginetune.store.objects import Store

OCI_SCHEME = "oci://"


class Repository(Protocol):
    """Gives the files of one engine, by their names. The caller checks them against the engine's digests."""

    def get(self, key: str) -> bytes | None:
        """Returns the content of a small file, or None if there is no such file."""
        ...

    def download(self, key: str, path: Path) -> bool:
        """Copies a file, which appears only when it is whole. Returns False if there is no such file."""
        ...

    def resume(self, key: str, path: Path) -> bool:
        """Completes a copy that an earlier try may have begun. Returns False if there is no such file."""
        ...


def open_repository(uri: str, retry_timeout: float) -> Repository:
    if not uri.startswith(OCI_SCHEME):
        return Store(uri, retry_timeout=retry_timeout)
    from enginetune.store.oci.image import EngineImage

    return EngineImage(uri)
