"""Hands the data of a namespace's earlier tenant to the namespace of today, or removes it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from enginetune.api import labels
from enginetune.api.catalog import Entry
from enginetune.api.errors import BadInputError
from enginetune.api.messages import argument, redact
from enginetune.catalog import ownership
from enginetune.catalog.admin.installation import Installation
from enginetune.catalog.base import CatalogBackend
from enginetune.catalog.cluster import BUNDLED_URI, ENGINES
from enginetune.catalog.folder import StoreCatalog
from enginetune.catalog.kube import Document, ignoring
from enginetune.catalog.prune import Removal
from enginetune.catalog.rules.listing import Listing
from enginetune.store import layout
from enginetune.store.objects import Listed, Store
from enginetune.store.tenant import Tenant


@dataclass(frozen=True)
class Purge:
    """What a purge would remove, and the steps that remove just that."""

    removals: list[Removal]
    steps: list[Callable[[], object]]

    def run(self) -> None:
        for step in self.steps:
            step()


def adopt(installation: Installation, namespace: str, earlier: str | None) -> Tenant:
    """Makes a namespace an earlier tenant of its name. What it has stored itself is set aside, and can be adopted."""
    live = {tenant.namespace: (uid, tenant) for uid, tenant in installation.tenants().items()}
    if namespace not in live:
        raise BadInputError(f"There is no namespace {namespace}. Create it first.")
    uid, current = live[namespace]
    others = {str(tenant): tenant for tenant in _holdings(installation, namespace) if tenant != current}
    if earlier == str(current):
        chosen = current  # The last try may have ended before the operator's restart.
    elif earlier in others or (not earlier and len(others) == 1):
        chosen = others[earlier or next(iter(others))]
    elif others:
        raise BadInputError(
            f"The earlier tenants of {namespace} are {', '.join(sorted(others))}. Choose one with "
            + argument("from")
            + f". `enginetune catalog purge {namespace} --dry-run` shows what each has."
        )
    else:
        raise BadInputError(f"No earlier namespace named {namespace} has left anything.")
    installation.assign({uid: chosen})
    return chosen


def purge_of(catalog: CatalogBackend, namespace: str, installation: str | None, *, force: bool) -> Purge:
    """Plans to remove the tenants of a name. In a cluster, the one that has the name now goes only with `force`."""
    if isinstance(catalog, StoreCatalog):
        return _purge_of_folder(catalog, namespace)
    installed = Installation.of(catalog, installation)
    holdings, living = _holdings(installed, namespace), set(installed.tenants().values())
    leaving = [purge for tenant, purge in sorted(holdings.items()) if force or tenant not in living]
    if holdings and not leaving:
        raise BadInputError(
            f"The namespace {namespace} exists, and all that is stored under its name is its own. Delete it first, "
            "or use " + argument("force") + "."
        )
    return Purge(
        [each for part in leaving for each in part.removals], [step for part in leaving for step in part.steps]
    )


def _holdings(installation: Installation, namespace: str) -> dict[Tenant, Purge]:
    """Returns all that each tenant of a name has, in the catalog and in the stores that the chart names."""
    if (served := installation.settings["namespaces"]) and namespace not in served:
        raise BadInputError(f"{namespace} is not in the chart's watchNamespaces, so it may be another installation's.")
    engines: defaultdict[Tenant, list[Document]] = defaultdict(list)
    holdings: defaultdict[Tenant, Purge] = defaultdict(lambda: Purge([], []))
    for label in (labels.NAMESPACE, labels.FORMER_NAMESPACE):
        for engine in installation.api.find(ENGINES, f"{label}={namespace}"):
            tenant, name = Tenant.of_engine(engine["metadata"]["labels"]), engine["metadata"]["name"]
            engines[tenant].append(engine | {"metadata": engine["metadata"] | {"labels": {}}})
            holdings[tenant].removals.append(
                Removal(kind="engine", name=name, uri=redact(engine["spec"]["uri"]), bytes=0)
            )
            holdings[tenant].steps.append(partial(_delete_engine, installation, name))
    for uri in installation.stores_of(namespace):
        with installation.catalog.connect(uri) as store:
            for tenant in (Tenant(namespace), *ownership.tenants_in(store, namespace)):
                # Only at the top of a user's bucket can a folder hold files that are not ours.
                is_mixed = not tenant.id and uri != BUNDLED_URI
                files = [
                    file for folder in ([tenant.home] if is_mixed else tenant.folders) for file in store.listing(folder)
                ]
                files += _our_files(store, namespace, Listing.of_objects(engines[tenant]).entries) if is_mixed else []
                if files:
                    holdings[tenant].removals.extend(_by_folder(store, files))
                    holdings[tenant].steps.append(partial(_delete_files, installation.catalog, uri, files))
    return dict(holdings)


def _purge_of_folder(catalog: StoreCatalog, namespace: str) -> Purge:
    listing, (uri,) = catalog.read(namespace), catalog.stores()
    with catalog.connect(uri) as store:
        files = _our_files(store, namespace, listing.entries)
    names = {entry.name for entry in listing.entries}
    damaged = [each for each in listing.damage if each.name not in names]
    removals = [
        Removal(kind="engine", name=name, uri=uri, bytes=0) for name in sorted(names | {d.name for d in damaged})
    ]

    def take_out() -> None:
        with catalog.locked():
            for damage in damaged:
                catalog.discard(damage)
            # The current ones go last, so that none of the others is current in between.
            for entry in sorted(listing.entries, key=lambda entry: entry.name in listing.currents):
                catalog.remove(entry)
            _delete_files(catalog, uri, files)

    return Purge([*removals, *_by_folder(store, files)], [take_out])


def _our_files(store: Store, namespace: str, entries: Sequence[Entry]) -> list[Listed]:
    jobs = ownership.job_folders(store, namespace)
    folders = (jobs, ownership.shared_models(store, namespace), ownership.unfinished_engines(store, namespace, jobs))
    files = [file for each in folders for files in each.values() for file in files]
    files += [file for entry in entries for file in ownership.engine_files(store, entry)]
    for form in (layout.LEASE, layout.PREPARE_FAILURE, layout.TARGET_FAILURE):
        files += [file for file in store.listing(form.listing(namespace=namespace)) if form.parse(file.key)]
    return files


def _by_folder(store: Store, files: list[Listed]) -> Iterator[Removal]:
    sizes: defaultdict[str, int] = defaultdict(int)
    for file in files:
        parts = file.key.split("/")
        sizes["/".join(parts[: 3 if layout.TENANT.folder_of(file.key) else 2])] += file.size
    for folder, size in sorted(sizes.items()):
        yield Removal(kind="folder", name=folder, uri=redact(store.uri_of(folder)), bytes=size)


def _delete_engine(installation: Installation, name: str) -> None:
    with ignoring(HTTPStatus.NOT_FOUND):
        installation.api.call("DELETE", f"{ENGINES}/{name}")


def _delete_files(catalog: CatalogBackend, uri: str, files: list[Listed]) -> None:
    with catalog.connect(uri) as store:
        store.delete(*sorted((file.key for file in files), key=ownership.deletion_order))
