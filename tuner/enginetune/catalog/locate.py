"""Finds the catalog, or the verified engine, that a user's words name."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from enginetune.api.catalog import Entry
from enginetune.api.engine import ENGINE_FILE
from enginetune.api.errors import BadInputError, EngineNotFoundError
from enginetune.api.messages import argument, joined
from enginetune.catalog.base import Catalog
from enginetune.catalog.cluster import ClusterCatalog
from enginetune.catalog.folder import StoreCatalog
from enginetune.catalog.kube import Api, Login
from enginetune.catalog.resolve import stand_for
from enginetune.catalog.rules.listing import Listing
from enginetune.runtime.loading import HERE
from enginetune.runtime.stored import RETRY_TIMEOUT_SECONDS, LocalEngine, Origin, catalog_spec, fetch
from enginetune.store import layout
from enginetune.store.connect import local_path
from enginetune.store.objects import Store, bytes_digest

DEFAULT_OUTPUT = "enginetune-output"


@dataclass(frozen=True)
class Place:
    """The choice of a catalog. With nothing set: that of ./enginetune-output if there is one, else the cluster's."""

    store: str | None = None
    cluster: bool = False
    kubeconfig: str | None = None
    context: str | None = None

    def open(self, *, create: bool = False) -> Catalog:
        """Opens the catalog. With `create`, a folder that is to get its first engine need not exist."""
        login = Login(self.kubeconfig, self.context)
        wants_cluster = self.cluster or self.kubeconfig or self.context
        if self.store and wants_cluster:
            cluster_arguments = (argument(name) for name in ("cluster", "kubeconfig", "context") if getattr(self, name))
            raise BadInputError(
                "Name one catalog: " + argument("store") + " does not go with " + joined(", ", cluster_arguments) + "."
            )
        if create and (self.store or not (wants_cluster or login.file or login.in_pod)):
            Store(self.store or DEFAULT_OUTPUT)
            return _store_catalog(self.store or DEFAULT_OUTPUT)
        if self.store or (not wants_cluster and Path(DEFAULT_OUTPUT, layout.ENGINE.listing()).is_dir()):
            return _store_catalog(self.store or DEFAULT_OUTPUT)
        if not (wants_cluster or login.file or login.in_pod):
            raise EngineNotFoundError(
                f"There is no catalog here: ./{DEFAULT_OUTPUT} has no engines, and there is no kubeconfig. "
                "Set " + argument("store") + " to the output of a job, or name a " + argument("kubeconfig") + "."
            )
        return ClusterCatalog(Api(login))


def entry_for(reference: str, listing: Listing) -> Entry:
    """Returns the engine of this name, or the one that a model's name stands for."""
    return listing.named(reference) or stand_for(listing.of_model(reference), HERE, versioned="@" in reference)


def is_location(reference: str) -> bool:
    """True for a path or a URI, which needs no catalog. A folder that is named after a model does not hide it."""
    return is_path(reference) or Path(reference[:255], ENGINE_FILE).is_file()


def is_path(reference: str) -> bool:
    """True if the text can be nothing but a path or a URI."""
    return "/" in reference or reference.startswith((".", "~")) or reference == ENGINE_FILE


def entry_at(uri: str) -> Entry:
    """Returns the entry of an engine outside any catalog. Only its record is read."""
    origin = Origin.at(uri)
    record, content = origin.read()
    return Entry(name=record.name, created=record.created, spec=catalog_spec(record, origin.uri, bytes_digest(content)))


def fetch_entry(catalog: Catalog, entry: Entry) -> LocalEngine:
    with origin_of(catalog, entry) as origin:
        return fetch(origin, entry.spec.digest)


@contextmanager
def origin_of(catalog: Catalog, entry: Entry) -> Iterator[Origin]:
    with catalog.connect(entry.spec.uri) as store:
        yield Origin(entry.spec.uri, None if store.folder else store)


def _store_catalog(uri: str) -> StoreCatalog:
    if (folder := local_path(uri)) and not folder.is_dir():
        raise BadInputError(f"There is no folder {folder}. Set " + argument("store") + " to the output of a job.")
    return StoreCatalog(Store(uri, retry_timeout=RETRY_TIMEOUT_SECONDS))
