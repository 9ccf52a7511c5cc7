"""The catalog of a cluster: its Engine objects, and the stores of its tenants."""

import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from http import HTTPStatus
from urllib.parse import quote

from enginetune.api import labels
from enginetune.api.base import API_VERSION
from enginetune.api.catalog import REVISION, UNKNOWN, Entry
from enginetune.api.errors import ClusterError, InvalidEngineError, UnsuitableStoreError
from enginetune.api.messages import argument, redact
from enginetune.catalog.base import CatalogBackend
from enginetune.catalog.kube import Api, Document, RefusedError, ignoring
from enginetune.catalog.ownership import tenants_in
from enginetune.catalog.rules.listing import Damage, Listing
from enginetune.catalog.rules.succession import Changes, by_slot
from enginetune.catalog.tunnel import BY_HAND, BundledStore, TeamStore, Tunnel, installations
from enginetune.runtime.stored import RETRY_TIMEOUT_SECONDS, catalog_spec, parse_record
from enginetune.store import layout
from enginetune.store.connect import local_path
from enginetune.store.objects import Store, bytes_digest
from enginetune.store.tenant import KEY_ID, TABLE, Tenant

BUNDLED_URI = "s3://enginetune"
ENGINES = f"/apis/{API_VERSION}/engines"
_CURATE = "Ask for a binding to the chart's ClusterRole whose name ends in -curate."
_READ = "Name your team's " + argument("namespace") + ", or ask to be added to the chart's rbac.catalogReaders."
_AS_A_TEAM = "To read a team's own data, name its " + argument("namespace") + ", in which you need the role edit."
_ROLES = ("ENGINETUNE_STORE_", "")
_READERS = 8


def is_bundled(uri: str) -> bool:
    return _is_within(uri, BUNDLED_URI)


def with_tenants(catalog: CatalogBackend, uri: str, namespace: str | None = None) -> list[str]:
    """Returns the URI of a store, and those of the tenants' stores within it."""
    with catalog.connect(uri) as store:
        return [uri, *(tenant.root(uri) for tenant in tenants_in(store, namespace))]


class ClusterCatalog:
    """The catalog that a cluster's Engine objects make up."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self._namespace: str | None = None
        """The namespace that was last asked about. Its keys serve a user who has none to the whole store."""
        self._is_team_view = False
        self._tunnels: dict[str | None, Tunnel] = {}
        """The open tunnels, by the namespace whose keys they have. That of None has the store's own."""

    def __str__(self) -> str:
        return f"the cluster at {self.api.server}"

    def read(self, namespace: str | None = None, model: str | None = None) -> Listing:
        """Lists the Engines. One model's come from a cache; whatever changes the catalog lists all, and so afresh."""
        wanted = {labels.NAMESPACE: namespace, labels.MODEL: model and labels.label_value(model)}
        selector = ",".join(f"{key}={value}" for key, value in wanted.items() if value)
        self._namespace = namespace or self._namespace
        with _advice(_READ):
            try:
                objects = self.api.find(ENGINES, selector, cached=bool(model))
            except RefusedError as error:
                if error.code != HTTPStatus.FORBIDDEN or not namespace:
                    raise
                self._is_team_view = True
                return self._team_view(namespace, model)
        return Listing.of_objects(objects, str(self))

    def announce(self, entry: Entry) -> None:
        """Does nothing. An Engine arrives in one write with its state, and its files do not count before that."""

    def add(self, entry: Entry) -> None:
        with _advice(_CURATE):
            owned = entry.replace(tenant=self._tenant_of(entry.slot.namespace).id)
            self.api.call("POST", ENGINES, owned.to_object(job_uid=None))

    def locked(self) -> AbstractContextManager[object]:
        return nullcontext()  # A removal names the version that it saw.

    def change(self, changes: Changes) -> None:
        """Writes the states. The operator then moves the label that marks the current engine."""
        for entry, state in changes:
            # A prune changes only the annotation, and must not write back labels that a promotion has just moved.
            marks = state.to_labels() if state.to_labels() != entry.state.to_labels() else {}
            notes = state.to_annotations() if state.retired != entry.state.retired else {}
            self._write("PATCH", entry.name, {"metadata": {"labels": marks, "annotations": notes}})

    def remove(self, entry: Entry) -> None:
        self._write("DELETE", entry.name, {"preconditions": {"resourceVersion": entry.resource_version}})

    def discard(self, damage: Damage) -> None:
        self._write("DELETE", damage.name, {})

    @contextmanager
    def connect(self, uri: str) -> Iterator[Store]:
        if local_path(uri):
            raise InvalidEngineError(f"An Engine of {self} names {redact(uri)}, which is not in a store.")
        if is_bundled(uri) and self.api.login.in_pod and not _variable("AWS_"):
            raise UnsuitableStoreError(
                f"This pod has no keys to {BUNDLED_URI}. Name the Secret enginetune-store-read in its envFrom. "
                "A namespace gets that with its first TuningJob."
            )
        tunnel = self._tunnel_to(uri)
        yield Store(uri, retry_timeout=RETRY_TIMEOUT_SECONDS, variables=tunnel.variables if tunnel else None)

    def stores(self, namespace: str | None = None) -> list[str]:
        self._namespace = namespace or self._namespace
        if self.api.login.in_pod:
            return []
        try:
            if self._bundled and namespace:
                return [self._tenant_of(namespace).root(BUNDLED_URI)]
            return with_tenants(self, BUNDLED_URI) if self._bundled else []
        except RefusedError as error:
            if namespace and (own := self._own_store(namespace)):
                return [own]
            if not _variable("AWS_ENDPOINT"):
                raise ClusterError(f"{error} " + _AS_A_TEAM + f" {BY_HAND}") from None
        with _advice(_CURATE):
            return [self._tenant_of(namespace).root(BUNDLED_URI)] if namespace else with_tenants(self, BUNDLED_URI)

    def needs_study(self, namespace: str, job: str, uid: str) -> bool:
        return uid == layout.LOCAL_UID or uid in self._jobs

    def is_running(self, namespace: str, job: str, uid: str) -> bool:
        found = self._jobs.get(uid)
        status = found.get("status", {}) if found else {}
        is_over = (
            found and "completionTime" in status and status["observedGeneration"] == found["metadata"]["generation"]
        )
        return self.needs_study(namespace, job, uid) and not is_over

    def wanted_engines(self) -> set[str]:
        targets = (target for job in self._jobs.values() for target in job.get("status", {}).get("targets", []))
        return {target["best"]["engine"] for target in targets if "best" in target}

    def kept_by_models(self, namespace: str | None) -> dict[tuple[str, str], int]:
        """Returns how many earlier engines the TunedModels ask for, by namespace and model."""
        return {
            (each["metadata"]["namespace"], each["status"]["model"]): each["spec"]["keep"]
            for each in self._tuned_models(namespace)
            if "model" in each["status"]
        }

    def _team_view(self, namespace: str, model: str | None) -> Listing:
        """Returns what a team can know without the Engines: its TunedModels' current engines, and its store's."""
        shown = Listing.of_objects(self._as_tuned_models_show(namespace), str(self))
        if self.api.login.in_pod or (model and shown.matching(model)) or not (uri := self._own_store(namespace)):
            return shown
        known, slots = {entry.name for entry in shown.entries}, by_slot(shown.entries)
        with self.connect(uri) as store:
            stored = [entry for entry in _stored_engines(store, namespace) if entry.name not in known]
        damage = []
        for slot, group in by_slot(entry for entry in stored if entry.slot not in slots).items():
            newest = max(group, key=lambda entry: entry.created).name
            message = (
                f"Only a TunedModel, or the chart's rbac.catalogReaders, can tell which engine of {slot} is current. "
                f"Name an engine. The newest is {newest}."
            )
            damage.append(Damage(namespace, newest, slot.model, slot.target, message))
        return Listing([*shown.entries, *stored], [*shown.damage, *damage], str(self))

    def _as_tuned_models_show(self, namespace: str) -> list[Document]:
        """Returns the current engines of a namespace's TunedModels, in the form of Engines."""
        return [
            {
                "metadata": {
                    "name": target["current"],
                    "creationTimestamp": each["metadata"]["creationTimestamp"],
                    "labels": {REVISION: "1"},
                },
                "spec": target["engine"],
            }
            for each in self._tuned_models(namespace)
            for target in each["status"].get("targets", [])
            if "engine" in target
        ]

    def _tuned_models(self, namespace: str | None) -> list[Document]:
        return self.api.find(f"/apis/{API_VERSION}/{f'namespaces/{quote(namespace)}/' if namespace else ''}tunedmodels")

    @functools.cached_property
    def _bundled(self) -> BundledStore | None:
        return BundledStore.find(self.api)

    def _tunnel_to(self, uri: str) -> Tunnel | None:
        """Returns the way to a place in the default store, or None if the environment's variables lead there."""
        if self.api.login.in_pod or _variable("AWS_ENDPOINT" if is_bundled(uri) else "AWS_"):
            return None
        namespace = found[1]["namespace"] if (found := layout.ENGINE.split(uri)) else self._namespace
        self._tunnels = {owner: tunnel for owner, tunnel in self._tunnels.items() if tunnel.is_open}
        refusal = None
        if is_bundled(uri):
            try:
                if None not in self._tunnels and self._bundled:
                    self._tunnels[None] = self._bundled.tunnel(self.api)
                return self._tunnels.get(None)
            except RefusedError as error:
                refusal = error
        if (refusal or self._is_team_view) and (team := self._team_store(namespace, uri)):
            self._tunnels[namespace] = self._tunnels.get(namespace) or team.tunnel(self.api)
            return self._tunnels[namespace]
        if refusal:
            raise ClusterError(f"{refusal} " + _AS_A_TEAM + f" {BY_HAND}")
        return None

    def _team_store(self, namespace: str | None, uri: str) -> TeamStore | None:
        team = TeamStore.find(self.api, namespace) if namespace else None
        return team if team and _is_within(uri, team.uri) else None

    def _own_store(self, namespace: str) -> str | None:
        """Returns a team's store, going by its keys: those in the environment, or else those in its namespace."""
        tenant = Tenant.named((_variable(KEY_ID) or "").rpartition(".")[0])
        if team := TeamStore.find(self.api, namespace):
            return team.uri
        return tenant.root(BUNDLED_URI) if tenant and tenant.namespace == namespace else None

    def _tenant_of(self, namespace: str) -> Tenant:
        metadata = None
        with ignoring(HTTPStatus.NOT_FOUND):
            metadata = self.api.call("GET", f"/api/v1/namespaces/{namespace}")["metadata"]
        if not metadata:
            return Tenant(namespace)
        tables = self.api.call("GET", "/api/v1/configmaps", fieldSelector=f"metadata.name={TABLE}")["items"] or []
        tenants = {
            each["metadata"]["namespace"]: Tenant.of_namespace(metadata, each.get("data", {})) for each in tables
        }
        if len(set(tenants.values())) > 1:
            installed = {place for place, _ in installations(self.api)}
            tenants = {place: tenant for place, tenant in tenants.items() if place in installed}
        if len(set(tenants.values())) > 1:
            raise ClusterError(f"The installations in {' and '.join(tenants)} differ on which tenant {namespace} is.")
        return next(iter(tenants.values()), Tenant(namespace))

    @functools.cached_property
    def _jobs(self) -> dict[str, Document]:
        with _advice("Only the TuningJobs tell which studies are abandoned."):
            return {job["metadata"]["uid"]: job for job in self.api.find(f"/apis/{API_VERSION}/tuningjobs")}

    def _write(self, method: str, name: str, body: Document) -> None:
        with _advice(_CURATE):
            self.api.call(method, f"{ENGINES}/{name}", body)


def _stored_engines(store: Store, namespace: str) -> list[Entry]:
    """Returns the engines of a namespace that a store has. Their states are not there."""

    def read(key: str) -> Entry | None:
        prefix, content = key.rpartition("/")[0], store.get(key) or b""
        with suppress(InvalidEngineError):
            record = parse_record(content, prefix)
            spec = catalog_spec(record, store.uri_of(prefix), bytes_digest(content))
            return Entry(name=record.name, created=record.created, spec=spec, state=UNKNOWN)
        return None

    keys = filter(layout.ENGINE_RECORD.parse, store.sizes(layout.ENGINE.listing(namespace=namespace)))
    with ThreadPoolExecutor(_READERS) as pool:
        return list(filter(None, pool.map(read, keys)))


def _is_within(uri: str, root: str) -> bool:
    return f"{uri}/".startswith(f"{root}/")


def _variable(start: str) -> str | None:
    """Returns the value of a variable of the store whose name starts like this, if there is one."""
    return next((value for role in _ROLES for name, value in os.environ.items() if name.startswith(role + start)), None)


@contextmanager
def _advice(when_forbidden: str) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        advice: dict[int, str] = {
            HTTPStatus.UNAUTHORIZED: "Log in again.",
            HTTPStatus.FORBIDDEN: when_forbidden,
            HTTPStatus.NOT_FOUND: "Is enginetune's chart installed there?",
            HTTPStatus.CONFLICT: "The Engine has just changed: run the command again.",
        }
        raise ClusterError(f"{error} " + advice[error.code] if error.code in advice else str(error)) from None
