"""The way from a laptop to the store in a cluster, by `kubectl port-forward`.

An administrator forwards the store's own port, and has its own keys. A team has rights in its namespace alone, so it
forwards the port of a relay there, and has the namespace's keys, which only read.
"""

import base64
import re
import select
import shutil
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Self

from enginetune.api.errors import ClusterError, MissingDependencyError
from enginetune.catalog.kube import Api, Document, RefusedError, ignoring
from enginetune.store import tenant as tenants
from enginetune.store.tenant import KEY_ID, SECRET_KEY

BY_HAND = "Or forward the store's port yourself, and set AWS_ENDPOINT, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
CHART = "app.kubernetes.io/name=enginetune"
RELAY = "enginetune-relay"
_PORT = 8333
_START_SECONDS = 60
_RELAY_START_SECONDS = 300


def secret_data(secret: Document) -> dict[str, str]:
    return {name: base64.b64decode(value).decode() for name, value in secret.get("data", {}).items()}


class Tunnel:
    """A forwarded port, which closes with this object. `variables` hold keys, so they go to no log or child process."""

    def __init__(self, api: Api, namespace: str, target: str, keys: Mapping[str, str]) -> None:
        if not (kubectl := shutil.which("kubectl")):
            raise MissingDependencyError(f"Reaching the cluster's store needs kubectl. Install it. {BY_HAND}")
        command = [kubectl, "port-forward", "--address=127.0.0.1", f"--namespace={namespace}"]
        command += [f"--kubeconfig={api.login.kubeconfig}"] if api.login.kubeconfig else []
        command += [f"--context={api.login.context}"] if api.login.context else []
        with tempfile.TemporaryFile("w+") as log:
            process = subprocess.Popen([*command, target, f":{_PORT}"], stdout=subprocess.PIPE, stderr=log, text=True)
            self._process = process
            weakref.finalize(self, _end, process)
            assert process.stdout
            started = select.select([process.stdout], [], [], _START_SECONDS)[0]
            if not (address := re.search(r"127\.0\.0\.1:\d+", process.stdout.readline() if started else "")):
                log.seek(0)
                raise ClusterError(f"kubectl cannot forward the store's port: {log.read().strip()}. {BY_HAND}")
        threading.Thread(target=_drain, args=(process,), daemon=True).start()
        self.variables = {name: keys.get(name, "") for name in (KEY_ID, SECRET_KEY)}
        self.variables |= {"AWS_ENDPOINT": f"http://{address[0]}", "AWS_REGION": "us-east-1"}

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None


def _drain(process: subprocess.Popen[str]) -> None:
    """kubectl prints a line for every connection, and would stop at a full pipe."""
    assert process.stdout
    with process.stdout as lines:
        for _ in lines:
            pass


def _end(process: subprocess.Popen[str]) -> None:
    process.kill()
    process.wait()


@dataclass(frozen=True)
class BundledStore:
    """The object store that the chart installs."""

    namespace: str
    name: str
    """The name of both its Deployment and its Service."""
    secret: str

    @classmethod
    def find(cls, api: Api) -> Self | None:
        """Returns None if the cluster has none. Raises RefusedError without the right to list Deployments."""
        deployments = api.find("/apis/apps/v1/deployments", CHART)
        deployments.sort(key=lambda deployment: deployment["metadata"]["creationTimestamp"])
        stores = [
            cls(deployment["metadata"]["namespace"], deployment["metadata"]["name"], reference["name"])
            for deployment in deployments
            if deployment["spec"]["selector"].get("matchLabels", {}).get("app.kubernetes.io/component") == "store"
            for variable in deployment["spec"]["template"]["spec"]["containers"][0].get("env", [])
            if variable["name"] == KEY_ID and (reference := variable.get("valueFrom", {}).get("secretKeyRef"))
        ]
        try:
            installed = installations(api)
        except RefusedError:
            return stores[0] if stores else None  # A copy is younger than its original.
        stores = [store for store in stores if (store.namespace, store.name.removesuffix("-store")) in installed]
        if len(stores) > 1:
            places = " and ".join(f"{store.namespace}/{store.name}" for store in stores)
            raise ClusterError(f"The cluster has several installations with a bundled store: {places}. {BY_HAND}")
        return stores[0] if stores else None

    def tunnel(self, api: Api) -> Tunnel:
        secret = api.call("GET", f"/api/v1/namespaces/{self.namespace}/secrets/{self.secret}")
        return Tunnel(api, self.namespace, f"service/{self.name}", secret_data(secret))


def installations(api: Api) -> set[tuple[str, str]]:
    """Returns the namespace and the name of each installation of the chart.

    Anybody can copy its objects into a namespace of their own, but only an administrator can bind a cluster role.
    """
    return {
        (subject.get("namespace", ""), subject["name"].removesuffix("-operator"))
        for binding in api.find("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", CHART)
        for subject in binding.get("subjects") or ()
        if subject["name"].endswith("-operator")
    }


@dataclass(frozen=True)
class TeamStore:
    """A namespace's part of the default store, as the Secret with its keys describes it."""

    namespace: str
    secret: Document

    @classmethod
    def find(cls, api: Api, namespace: str) -> Self | None:
        """Returns None if the namespace has run no job yet, or if the user may not read its Secrets."""
        with ignoring(HTTPStatus.FORBIDDEN):
            for secret in api.find(f"/api/v1/namespaces/{namespace}/secrets", tenants.READER_LABEL):
                if tenants.READER_STORE in secret["metadata"].get("annotations", {}):
                    return cls(namespace, secret)
        return None

    @property
    def uri(self) -> str:
        uri: str = self.secret["metadata"]["annotations"][tenants.READER_STORE]
        return uri.rstrip("/")

    def tunnel(self, api: Api) -> Tunnel:
        try:
            self._start_relay(api)
        except RefusedError as error:
            raise ClusterError(
                f"{error} The way to the store is a pod in {self.namespace}, which takes the role edit there."
            ) from None
        return Tunnel(api, self.namespace, f"pod/{RELAY}", secret_data(self.secret))

    def _start_relay(self, api: Api) -> None:
        """Waits until the relay runs. One serves the whole team, and ends by itself when nobody uses it."""
        pods, deadline = f"/api/v1/namespaces/{self.namespace}/pods", time.monotonic() + _RELAY_START_SECONDS
        is_new = False
        while True:
            with ignoring(HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):  # Another command is doing the same.
                pod = next(iter(api.find(pods, f"app.kubernetes.io/name={RELAY}")), None)
                status = pod["status"] if pod else {}
                if any((each["type"], each["status"]) == ("Ready", "True") for each in status.get("conditions", [])):
                    return
                if time.monotonic() > deadline or (is_new and status.get("phase") == "Failed"):
                    break
                if not pod:
                    api.call("POST", pods, self._relay())
                    is_new = True
                elif status["phase"] in ("Succeeded", "Failed"):
                    api.call("DELETE", f"{pods}/{RELAY}", {"preconditions": {"uid": pod["metadata"]["uid"]}})
            time.sleep(0.5)
        raise ClusterError(
            f"The pod that leads to the store has not started. See `kubectl -n {self.namespace} describe pod {RELAY}`, "
            "and then delete it."
        )

    def _relay(self) -> Document:
        notes, size = self.secret["metadata"]["annotations"], {"cpu": "500m", "memory": "256Mi"}
        container = {
            "name": "relay",
            "image": notes[tenants.READER_IMAGE],
            "command": ["enginetune", "pod", "relay", secret_data(self.secret)["AWS_ENDPOINT"], f"--port={_PORT}"],
            "startupProbe": {"tcpSocket": {"port": _PORT}, "periodSeconds": 1, "failureThreshold": 120},
            "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": size},
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": True,
                "runAsNonRoot": True,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }
        spec = {
            "automountServiceAccountToken": False,
            "containers": [container],
            "enableServiceLinks": False,
            "imagePullSecrets": [{"name": name} for name in notes.get(tenants.READER_PULL_SECRETS, "").split()],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
        }
        marks = {"app.kubernetes.io/name": RELAY, tenants.ACCESS_LABEL: "true"}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": RELAY, "labels": marks}, "spec": spec}
