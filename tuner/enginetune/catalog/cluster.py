"""The catalog of a cluster: its Engine objects, and the way to the chart's own store by `kubectl port-forward`."""

import base64
import functools
import os
import re
import select
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import quote

from enginetune.api import labels
from enginetune.api.base import API_VERSION
from enginetune.api.catalog import REVISION, Entry
from enginetune.api.errors import ClusterError, InvalidEngineError, MissingDependencyError, UnsuitableStoreError
from enginetune.api.messages import argument, redact
from enginetune.catalog.kube import Api, Document, RefusedError
from enginetune.catalog.rules.listing import Damage, Listing
from enginetune.catalog.rules.succession import Changes
from enginetune.runtime.stored import RETRY_TIMEOUT_SECONDS
from enginetune.store import layout
from enginetune.store.connect import local_path
from enginetune.store.objects import Store

BUNDLED_URI = "s3://enginetune"
_CHART = "app.kubernetes.io/name=enginetune"
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_BY_HAND = "Or forward the store's port yourself, and set AWS_ENDPOINT, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
_START_SECONDS = 60
_ENGINES = f"/apis/{API_VERSION}/engines"
_CURATE = "Ask for a binding to the chart's ClusterRole whose name ends in -curate."
_READ = "Ask to be added to the chart's rbac.catalogReaders, or name a TunedModel's " + argument("namespace") + "."
_ROLES = ("", "ENGINETUNE_STORE_")


@dataclass(frozen=True)
class BundledStore:
    """The object store that the chart installs."""

    namespace: str
    name: str
    """The name of both its Deployment and its Service."""
    secret: str


def find_bundled(api: Api) -> BundledStore | None:
    try:
        deployments = api.find("/apis/apps/v1/deployments", _CHART)
    except RefusedError as error:
        raise ClusterError(f"{error} Finding the bundled store takes that right. {_BY_HAND}") from None
    deployments.sort(key=lambda deployment: deployment["metadata"]["creationTimestamp"])
    stores = [
        BundledStore(deployment["metadata"]["namespace"], deployment["metadata"]["name"], reference["name"])
        for deployment in deployments
        if deployment["spec"]["selector"].get("matchLabels", {}).get("app.kubernetes.io/component") == "store"
        for variable in deployment["spec"]["template"]["spec"]["containers"][0].get("env", [])
        if variable["name"] == _KEYS[0] and (reference := variable.get("valueFrom", {}).get("secretKeyRef"))
    ]
    # Anybody can copy the Deployment into a namespace of their own, but only an administrator can bind a cluster role.
    try:
        bindings = api.find("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", _CHART)
    except RefusedError:
        return stores[0] if stores else None  # A copy is younger than its original.
    operators = {
        (each.get("namespace"), each["name"]) for binding in bindings for each in binding.get("subjects") or ()
    }
    stores = [s for s in stores if (s.namespace, f"{s.name.removesuffix('-store')}-operator") in operators]
    if len(stores) > 1:
        places = " and ".join(f"{store.namespace}/{store.name}" for store in stores)
        raise ClusterError(f"The cluster has several installations with a bundled store: {places}. {_BY_HAND}")
    return stores[0] if stores else None


@contextmanager
def forwarded(api: Api, store: BundledStore) -> Iterator[dict[str, str]]:
    """Gives the variables that reach the store. They hold its keys, so they go to no log and no child process."""
    try:
        data = api.call("GET", f"/api/v1/namespaces/{store.namespace}/secrets/{store.secret}")["data"]
    except RefusedError as error:
        raise ClusterError(f"{error} That Secret has the keys to the bundled store. {_BY_HAND}") from None
    keys = {name: base64.b64decode(data.get(name, "")).decode() for name in _KEYS}
    if not (kubectl := shutil.which("kubectl")):
        raise MissingDependencyError(f"Reaching the bundled store needs kubectl. Install it. {_BY_HAND}")
    command = [kubectl, "port-forward", "--address=127.0.0.1", f"--namespace={store.namespace}"]
    command += [f"--kubeconfig={api.login.kubeconfig}"] if api.login.kubeconfig else []
    command += [f"--context={api.login.context}"] if api.login.context else []
    command += [f"service/{store.name}", ":s3"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        assert process.stdout
        try:
            started = select.select([process.stdout], [], [], _START_SECONDS)[0]
            if not (address := re.search(r"127\.0\.0\.1:\d+", process.stdout.readline() if started else "")):
                log.seek(0)
                raise ClusterError(f"kubectl cannot forward the bundled store's port: {log.read().strip()}. {_BY_HAND}")
            # It prints a line for every connection, and would stop at a full pipe.
            threading.Thread(target=process.stdout.read, daemon=True).start()
            yield keys | {"AWS_ENDPOINT": f"http://{address[0]}", "AWS_REGION": "us-east-1"}
        finally:
            process.kill()


class ClusterCatalog:
    """The catalog that a cluster's Engine objects make up."""

    def __init__(self, api: Api) -> None:
        self._api = api

    def __str__(self) -> str:
        return f"the cluster at {self._api.server}"

    def read(self, namespace: str | None = None, model: str | None = None) -> Listing:
        """Lists the Engines. One model's come from a cache; whatever changes the catalog lists all, and so afresh."""
        wanted = {labels.NAMESPACE: namespace, labels.MODEL: model and labels.label_value(model)}
        selector = ",".join(f"{key}={value}" for key, value in wanted.items() if value)
        with _advice(_READ):
            try:
                objects = self._api.find(_ENGINES, selector, cached=bool(model))
            except RefusedError as error:
                if error.code != HTTPStatus.FORBIDDEN or not namespace:
                    raise
                objects = self._as_tuned_models_show(namespace)
        return Listing.of_objects(objects, str(self))

    def announce(self, entry: Entry) -> None:
        """Does nothing. An Engine arrives in one write with its state, and its files do not count before that."""

    def add(self, entry: Entry) -> None:
        with _advice(_CURATE):
            self._api.call("POST", _ENGINES, entry.to_object(job_uid=None))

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
        is_bundled = f"{uri}/".startswith(f"{BUNDLED_URI}/")
        if is_bundled and self._api.login.in_pod and not _is_set("AWS_"):
            raise UnsuitableStoreError(
                f"This pod has no keys to {BUNDLED_URI}. Name the Secret enginetune-store-read in its envFrom. "
                "A namespace gets that with its first TuningJob."
            )
        if is_bundled and not (self._api.login.in_pod or _is_set("AWS_ENDPOINT")) and self._bundled:
            with forwarded(self._api, self._bundled) as variables:
                yield Store(uri, retry_timeout=RETRY_TIMEOUT_SECONDS, variables=variables)
        else:
            yield Store(uri, retry_timeout=RETRY_TIMEOUT_SECONDS)

    def stores(self) -> list[str]:
        return [BUNDLED_URI] if not self._api.login.in_pod and self._bundled else []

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

    def _as_tuned_models_show(self, namespace: str) -> list[Document]:
        """Returns a team's view: the current engines of its TunedModels, in the form of Engines."""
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
        return self._api.find(
            f"/apis/{API_VERSION}/{f'namespaces/{quote(namespace)}/' if namespace else ''}tunedmodels"
        )

    @functools.cached_property
    def _bundled(self) -> BundledStore | None:
        return find_bundled(self._api)

    @functools.cached_property
    def _jobs(self) -> dict[str, Document]:
        with _advice("Only the TuningJobs tell which studies are abandoned."):
            return {job["metadata"]["uid"]: job for job in self._api.find(f"/apis/{API_VERSION}/tuningjobs")}

    def _write(self, method: str, name: str, body: Document) -> None:
        with _advice(_CURATE):
            self._api.call(method, f"{_ENGINES}/{name}", body)


def _is_set(start: str) -> bool:
    return any(name.startswith(role + start) for name in os.environ for role in _ROLES)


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
