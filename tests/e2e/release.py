"""The chart, installed on the test cluster."""

import base64
import json
import os
import uuid
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from enginetune.store.objects import Store
from tests.e2e.kube import PATIENCE, apply, get, helm, kubectl, manifest, port_forward, secret_data, until

CHART = Path(__file__).parents[2] / "charts" / "enginetune"
SYSTEM = "enginetune"
TUNER_IMAGE = "localhost/enginetune-tuner-cpu:e2e"
OPERATOR = "app.kubernetes.io/component=operator"
STORE = "app.kubernetes.io/component=store"
READER = "enginetune-store-read"
REGISTRY = "registry.enginetune.svc.cluster.local:5000"
DISK = {"image": "localhost/enginetune-store:e2e", "size": "2Gi", "storageClassName": "e2e-store"}
VALUES = {
    "image": {"tag": "e2e"},
    # As OpenShift would give one: no image knows it.
    "userId": 1000730000,
    "store": {"bundled": DISK | {"quota": "1Gi", "namespaceQuotas": {"greedy": "24Mi"}}},
    "monitoring": {"annotations": {"enabled": True}, "dashboard": {"enabled": True}},
    # The tests start these two by hand.
    "retention": {"schedule": "0 0 29 2 *"},
    "push": {
        "uri": f"oci://{REGISTRY}/engines",
        "existingSecret": "login",
        "plainHttp": True,
        "schedule": "0 0 29 2 *",
    },
    "test": {"device": "cpu"},
    "learnTraffic": {"window": "2s", "minCalls": 20, "pause": "1s"},
    "prices": {"*": 3.6},
    "upkeep": {"resources": {"requests": {"cpu": "20m", "memory": "64Mi"}}},
    # Many pods share two cores.
    "tuner": {"all": {"resources": {"requests": {"cpu": "20m", "memory": "64Mi"}}}},
}
NODE_FOLDER = "/var/lib/enginetune-e2e"


def restricted_namespace(name):
    """Every pod of the tests has to pass the restricted Pod Security level."""
    apply(manifest("Namespace", name, labels={"pod-security.kubernetes.io/enforce": "restricted"}))
    until(lambda: get("-n", name, "serviceaccounts"), "the default service account", 0.1)
    return name


def host_volume(name, file="marker", content=b""):
    """A PersistentVolume of the storage class `name` with one file in it, since the cluster provisions none."""
    folder = {"hostPath": {"path": f"{NODE_FOLDER}/{name}", "type": "DirectoryOrCreate"}}
    container = {
        "name": "fill",
        "image": TUNER_IMAGE,
        "command": ["sh", "-c", 'chmod 777 /volume && cat /source/content > "/volume/$0"', file.replace("$", "$$")],
        "securityContext": {"runAsUser": 0},
        "volumeMounts": [{"name": place, "mountPath": f"/{place}"} for place in ("source", "volume")],
    }
    volumes = [{"name": "source", "configMap": {"name": name}}, {"name": "volume"} | folder]
    volume = {"storageClassName": name, "capacity": {"storage": "2Gi"}, "accessModes": ["ReadWriteOnce"]}
    apply(
        manifest("ConfigMap", name, "default", binaryData={"content": base64.b64encode(content).decode()}),
        manifest(
            "Pod", name, "default", spec={"restartPolicy": "Never", "containers": [container], "volumes": volumes}
        ),
        manifest("PersistentVolume", name, spec=volume | folder),
    )
    until(lambda: get("-n", "default", "pod", name)["status"]["phase"] == "Succeeded", f"the volume {name}")


def upgrade(*options):
    command = ["upgrade", "--install", "enginetune", CHART, "-n", SYSTEM, "--values", "-", *options]
    helm(*command, stdin=json.dumps(VALUES))
    wait_for("operator")
    wait_for("store")


def wait_for(component):
    kubectl("-n", SYSTEM, "rollout", "status", f"deployment/enginetune-{component}", f"--timeout={PATIENCE}s")


def install():
    restricted_namespace(SYSTEM)
    host_volume("e2e-store")
    upgrade()


def run_cron_job(role, *flags):
    """Runs it once, now, with further flags. Returns its log."""
    template = get("-n", SYSTEM, "cronjob", f"enginetune-{role}")["spec"]["jobTemplate"]["spec"]
    template["template"]["spec"]["containers"][0]["args"] += flags
    name = f"{role}-{uuid.uuid4().hex[:6]}"
    apply(manifest("Job", name, SYSTEM, spec=template | {"backoffLimit": 0}) | {"apiVersion": "batch/v1"})
    ended = until(lambda: get("-n", SYSTEM, "job", name)["status"].get("conditions"), name)
    log = kubectl("-n", SYSTEM, "logs", f"job/{name}")
    kubectl("-n", SYSTEM, "delete", "job", name)
    assert "Fail" not in ended[0]["type"], log
    return log


def advertise_gpus(count):
    """Pods then queue for the slots, though no device stands behind them."""
    (node,) = get("nodes")
    name, slots = node["metadata"]["name"], {"nvidia.com/gpu": str(count)}
    kubectl("patch", "node", name, "--subresource=status", "-p", json.dumps({"status": {"capacity": slots}}))
    until(lambda: slots.items() <= get("node", name)["status"]["allocatable"].items(), "the node's GPU slots")


def root_of(namespace, *, by_secret=False):
    """What the keys of a namespace start with in the bundled store, by its uid or as its servers are told."""
    if by_secret:
        notes = get("-n", namespace, "secret", READER)["metadata"]["annotations"]
        return f"{notes['enginetune.dev/store']}/".removeprefix("s3://enginetune/")
    return f"tenants/{namespace}.{get('namespace', namespace)['metadata']['uid'].replace('-', '')[:12]}/"


def store_keys():
    return secret_data(SYSTEM, "enginetune-store")


@contextmanager
def bundled_store():
    """The store, through a port-forward. Meanwhile the AWS_* variables name it too, for enginetune.load."""
    with (
        port_forward(SYSTEM, "service/enginetune-store", 8333) as url,
        mock.patch.dict(os.environ, store_keys() | {"AWS_ENDPOINT": url}),
    ):
        yield Store("s3://enginetune")


def scale(component, selector, replicas):
    kubectl("-n", SYSTEM, "scale", f"deployment/enginetune-{component}", f"--replicas={replicas}")
    if replicas:
        wait_for(component)
    else:
        until(lambda: not get("-n", SYSTEM, "pods", "-l", selector), f"the {component} to stop")


def restart_operator():
    kubectl("-n", SYSTEM, "delete", "pod", "-l", OPERATOR, "--wait=false")
