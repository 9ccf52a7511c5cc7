"""The interface that a cluster's catalog and a store's share."""

from contextlib import AbstractContextManager
from typing import Protocol

from enginetune.api.catalog import Entry
from enginetune.catalog.rules.listing import Damage, Listing
from enginetune.catalog.rules.succession import Changes
from enginetune.store.objects import Store


class CatalogBackend(Protocol):
    """Reads and writes the entries of a folder, a bucket or a cluster. The rules that decide are in `rules`."""

    def read(self, namespace: str | None = None, model: str | None = None) -> Listing:
        """Lists the engines. Given a model's exact name, it may leave out those of other models."""

    def locked(self) -> AbstractContextManager[object]:
        """Keeps others on this machine from changing the catalog between a read and a change."""

    def announce(self, entry: Entry) -> None:
        """Records that an engine is not admitted yet. This comes before any of its files is stored."""

    def add(self, entry: Entry) -> None:
        """Takes in an engine, with its promotion state."""

    def change(self, changes: Changes) -> None:
        """Gives engines of one slot a new promotion state, in order."""

    def remove(self, entry: Entry) -> None:
        """Takes an engine out of the catalog. The caller deletes its files."""

    def discard(self, damage: Damage) -> None:
        """Takes out an engine whose record cannot be read."""

    def connect(self, uri: str) -> AbstractContextManager[Store]:
        """Returns a client for a place in one of the stores that hold this catalog's engines."""

    def stores(self, namespace: str | None = None) -> list[str]:
        """Returns the URIs of the stores that a namespace, or any, uses even when it has no engine there."""

    def needs_study(self, namespace: str, job: str, uid: str) -> bool:
        """True if a job may still need its study."""

    def is_running(self, namespace: str, job: str, uid: str) -> bool:
        """True if a job may still need its prepared model. A job that starts again prepares it anew."""

    def wanted_engines(self) -> set[str]:
        """Returns the names of the engines that existing jobs have as their result."""
