"""The objects that serve a TunedModel."""

import math
import re

from enginetune.api import labels
from enginetune.api.base import GROUP, fingerprint
from enginetune.api.serving import GRPC_PORT, HTTP_PORT, LEAVING_SECONDS
from enginetune.api.spec import DeviceKind
from enginetune.api.tunedmodel import Serving
from enginetune.api.units import SIZE_PATTERN, to_bytes
from enginetune_operator.kube.client import Manifest
from enginetune_operator.settings import Settings
from enginetune_operator.tunedmodel.jobs import owner_reference
from enginetune_operator.tuningjob.manifests import confined_pod
from enginetune_operator.tuningjob.observed import TUNER
from enginetune_operator.tuningjob.stages import Stage
from enginetune_operator.tuningjob.templates import merge

KINDS = {
    "configmaps": ("v1", "ConfigMap"),
    "deployments": ("apps/v1", "Deployment"),
    "services": ("v1", "Service"),
    "poddisruptionbudgets": ("policy/v1", "PodDisruptionBudget"),
}
APPLIED = f"{GROUP}/applied"
"""An annotation with the digest of what the operator last applied."""
SERVER = "server"

_PLANS, _KEYS = "/etc/enginetune/plans", "/etc/enginetune/keys"
# What a server's processes take besides their engines, with room for requests. CUDA's libraries take the most.
_BASE_BYTES = {DeviceKind.CPU: 600 * 2**20, DeviceKind.CUDA: 4 * 2**30}
_DRAIN_SECONDS = 30
_LOADING_SECONDS = 1800


def name_of(plural: str, owner: Manifest) -> str:
    return f"{owner['name']}-engines" if plural == "configmaps" else str(owner["name"])


def selector_of(owner: Manifest) -> dict[str, str]:
    return {labels.SERVER: owner["name"], labels.TUNED_MODEL_UID: owner["uid"]}


def selector_text(owner: Manifest) -> str:
    return ",".join(f"{key}={value}" for key, value in selector_of(owner).items())


def plan_key(image: str) -> str:
    """Each image has its own plan, so that no server is told of an engine that it cannot load."""
    return f"{fingerprint(image)}.json"


def owned(plural: str, owner: Manifest, content: Manifest) -> Manifest:
    api_version, kind = KINDS[plural]
    metadata = _metadata(name_of(plural, owner), owner) | {"annotations": {APPLIED: fingerprint(content)}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata} | content


def store_secret(stage: Stage, owner: Manifest, settings: Settings) -> Manifest | None:
    """Returns the Secret for the default store, without its keys. New keys give a new name, and so new pods."""
    if settings.storage_of(stage.job) or not (settings.gateway or settings.store_credentials):
        return None
    key = fingerprint(owner["uid"], settings.keys_digest, settings.tenant.id)
    metadata = _metadata(f"{owner['name']}-{key[:10]}-store", owner)
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": True}


def service(owner: Manifest) -> Manifest:
    ports = [
        {"name": "http", "port": HTTP_PORT, "targetPort": "http"},
        {"name": "grpc", "port": GRPC_PORT, "targetPort": "grpc", "appProtocol": "kubernetes.io/h2c"},
    ]
    return owned("services", owner, {"spec": {"selector": selector_of(owner), "ports": ports}})


def disruption_budget(owner: Manifest) -> Manifest:
    # A budget that allows nothing would keep the node of a single replica from ever being drained.
    spec = {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return owned("poddisruptionbudgets", owner, {"spec": spec | {"selector": {"matchLabels": selector_of(owner)}}})


def deployment(stage: Stage, serving: Serving, engine_bytes: int, owner: Manifest, settings: Settings) -> Manifest:
    """Returns the Deployment without its replicas, which are not the operator's alone. `stage` has the image."""
    template = merge(confined_pod(stage, settings), _server(stage, serving, owner, settings))
    pod, notes = template["spec"], template["metadata"].get("annotations", {})
    pod.pop("priorityClassName", None)  # That of tuning is usually one that other work may preempt.
    notes |= {"prometheus.io/port": str(HTTP_PORT)} if "prometheus.io/port" in notes else {}
    (container,) = pod["containers"]
    container["name"] = SERVER
    if not serving.resources:
        assert stage.target
        # Two engines are loaded during a swap. In steps of two, so that few releases replace the pods.
        needed = 2 ** math.ceil(math.log2(_BASE_BYTES[stage.target.device] + 2 * engine_bytes))
        container["resources"] = _with_memory(container.get("resources", {}), needed)
    spec = {
        "selector": {"matchLabels": selector_of(owner)},
        "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
        "progressDeadlineSeconds": _LOADING_SECONDS,
        "revisionHistoryLimit": 1,
        "template": template,
    }
    return owned("deployments", owner, {"spec": spec})


def _metadata(name: str, owner: Manifest) -> Manifest:
    marks = selector_of(owner) | {"app.kubernetes.io/managed-by": "enginetune"}
    return {"name": name, "namespace": owner["namespace"], "labels": marks, "ownerReferences": [owner_reference(owner)]}


def _server(stage: Stage, serving: Serving, owner: Manifest, settings: Settings) -> Manifest:
    storage, secret = settings.storage_of(stage.job), store_secret(stage, owner, settings)
    keys = secret["metadata"]["name"] if secret else storage and storage.secret_ref and storage.secret_ref.name
    command = ["enginetune", "pod", "serve", f"{_PLANS}/{plan_key(stage.image)}", f"--name={owner['name']}"]
    mounts = {"scratch": "/scratch", "tmp": "/tmp", "plans": _PLANS}
    volumes: list[Manifest] = [{"name": "plans", "configMap": {"name": name_of("configmaps", owner)}}]
    if serving.api_key_secret_ref:
        command.append(f"--api-key-file={_KEYS}/keys")
        mounts["api-keys"] = _KEYS
        volumes.append({"name": "api-keys", "secret": {"secretName": serving.api_key_secret_ref.name}})
    container = {
        "name": TUNER,
        "command": command,
        "env": [{"name": "HOME", "value": "/tmp"}, {"name": "XDG_CACHE_HOME", "value": mounts["scratch"]}],
        "envFrom": [{"prefix": "ENGINETUNE_STORE_", "secretRef": {"name": keys}}] if keys else [],
        "ports": [{"name": "http", "containerPort": HTTP_PORT}, {"name": "grpc", "containerPort": GRPC_PORT}],
        "startupProbe": _probe("ready") | {"periodSeconds": 1, "failureThreshold": _LOADING_SECONDS},
        "readinessProbe": _probe("ready") | {"periodSeconds": 2},
        "livenessProbe": _probe("live") | {"failureThreshold": 6},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
    }
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    pod = {
        "terminationGracePeriodSeconds": LEAVING_SECONDS + _DRAIN_SECONDS,
        "topologySpreadConstraints": [spread | {"labelSelector": {"matchLabels": selector_of(owner)}}],
        "containers": [container],
        "volumes": volumes,
    }
    return {"metadata": {"labels": selector_of(owner)}, "spec": pod}


def _probe(question: str) -> Manifest:
    return {"httpGet": {"path": f"/v2/health/{question}", "port": "http"}, "timeoutSeconds": 5}


def _with_memory(resources: Manifest, needed: int) -> Manifest:
    """Asks for that much. A limit is set only where tuning has one, as a quota may demand."""
    memory = {"memory": f"{needed // 2**20}Mi"}
    resources = resources | {"requests": resources.get("requests", {}) | memory}
    limit = str(resources.get("limits", {}).get("memory", ""))
    is_too_low = limit and not (re.fullmatch(SIZE_PATTERN, limit) and to_bytes(limit) >= needed)
    return resources | ({"limits": resources["limits"] | memory} if is_too_low else {})
