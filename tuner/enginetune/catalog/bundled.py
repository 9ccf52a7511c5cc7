"""Reaches the chart's own store from outside the cluster, through `kubectl port-forward`."""

import base64
import re
import select
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from enginetune.api.errors import ClusterError, MissingDependencyError
from enginetune.catalog.kube import Api, RefusedError

BUNDLED_URI = "s3://enginetune"
_CHART = "app.kubernetes.io/name=enginetune"
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_BY_HAND = "Or forward the store's port yourself, and set AWS_ENDPOINT, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
_START_SECONDS = 60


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
