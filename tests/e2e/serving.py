"""Servers, and a registry for them, on the test cluster."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np

from tests import registry
from tests.classifier import WIDTH
from tests.e2e.kube import apply, get, kubectl, manifest, port_forward, try_kubectl, until
from tests.e2e.release import READER, REGISTRY, SYSTEM, TUNER_IMAGE
from tests.serving import as_json

_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "runAsUser": 65532,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def start_pod(namespace, name, secret, container, *, token=False):
    """It has no API token unless it asks. The Secret's keys are files in /secret, and /tmp can be written."""
    mounts = [{"name": place, "mountPath": f"/{place}"} for place in ("secret", "tmp")]
    spec = {
        "automountServiceAccountToken": token,
        "enableServiceLinks": False,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "containers": [{"name": name, "securityContext": _RESTRICTED, "volumeMounts": mounts} | container],
        "volumes": [{"name": "secret", "secret": {"secretName": name}}, {"name": "tmp", "emptyDir": {}}],
    }
    access = {"enginetune.dev/store-access": "true"} if token else {}
    apply(
        manifest("Secret", name, namespace, stringData=secret),
        manifest("Pod", name, namespace, labels={"app": name} | access, spec=spec),
    )


def wait_until_ready(namespace, name):
    def ready():
        status = get("-n", namespace, "pod", name)["status"]
        assert status["phase"] != "Failed", status
        return any(each["type"] == "Ready" and each["status"] == "True" for each in status.get("conditions", []))

    until(ready, f"the pod {name}")


def start_registry():
    """It asks for a password, which the chart's push gets."""
    files = {"passwords": registry.password_file(), "settings": registry.settings(":5000", "/tmp", "/secret/passwords")}
    container = {
        "image": "localhost/enginetune-registry:e2e",
        "command": ["docker-registry", "serve", "/secret/settings"],
        "readinessProbe": {"tcpSocket": {"port": 5000}, "periodSeconds": 1},
    }
    start_pod(SYSTEM, "registry", files, container)
    login = {
        "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": registry.docker_config(REGISTRY)},
    }
    apply(
        manifest("Service", "registry", SYSTEM, spec={"selector": {"app": "registry"}, "ports": [{"port": 5000}]}),
        manifest("Secret", "login", SYSTEM, **login),
    )
    wait_until_ready(SYSTEM, "registry")


def start_keyless_server(namespace, uri):
    """All that it holds is the registry's password."""
    container = {
        "image": TUNER_IMAGE,
        "args": ["serve", uri, "--name=served", "--follow", "--poll-interval=1s", "--host=0.0.0.0"],
        "env": [{"name": "DOCKER_CONFIG", "value": "/secret"}, {"name": "ENGINETUNE_PLAIN_HTTP", "value": REGISTRY}],
        "readinessProbe": {"httpGet": {"path": "/v2/health/ready", "port": 8000}, "periodSeconds": 1},
    }
    start_pod(namespace, "keyless", {"config.json": registry.docker_config(REGISTRY)}, container)
    wait_until_ready(namespace, "keyless")


def start_teams_server(namespace, model, image=TUNER_IMAGE):
    """It holds what a team is given: the keys that read, and the right to list its own TunedModels."""
    kubectl("-n", namespace, "create", "role", "follow", "--verb=list", "--resource=tunedmodels")
    kubectl(
        "-n", namespace, "create", "rolebinding", "follow", "--role=follow", f"--serviceaccount={namespace}:default"
    )
    container = {
        "image": image,
        "args": ["serve", model, f"--namespace={namespace}", "--follow", "--poll-interval=1s", "--host=0.0.0.0"],
        "envFrom": [{"secretRef": {"name": READER}}],
        "readinessProbe": {"httpGet": {"path": "/v2/health/ready", "port": 8000}, "periodSeconds": 1},
    }
    start_pod(namespace, "server", {}, container, token=True)
    wait_until_ready(namespace, "server")


def ask(namespace, target, port, model, inputs):
    """The first output, flat, and the server's metrics."""
    with port_forward(namespace, target, port) as url, httpx.Client(trust_env=False, timeout=60) as client:
        answer = client.post(f"{url}/v2/models/{model}/infer", json=as_json(inputs)).raise_for_status()
        return np.array(answer.json()["outputs"][0]["data"]), client.get(f"{url}/metrics").text


@contextmanager
def traffic(namespace):
    """Gives a function that tells whether an engine serves. No request may fail meanwhile."""
    done, request = threading.Event(), as_json({"x": np.ones((1, WIDTH), np.float32)})
    with (
        port_forward(namespace, "server", 8000) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):

        def send():
            statuses = []
            while not done.wait(0.05):
                statuses.append(client.post("/v2/models/ranker/infer", json=request).status_code)
            return statuses

        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(send)
            try:
                yield lambda engine: f'engine="{engine}"' in client.get("/metrics").text
            finally:
                done.set()
            assert set(sending.result()) == {200}


@dataclass(frozen=True)
class Load:
    namespace: str
    pod: str

    def send(self, request):
        """None ends the load."""
        script, body = 'printf %s "$0" > /tmp/next && mv /tmp/next /tmp/body', json.dumps(request) if request else ""
        done = try_kubectl("-n", self.namespace, "exec", self.pod, "--", "sh", "-c", script, body)
        assert not (request and done.returncode), done.stderr  # The end of the pod can cut the command off.

    @property
    def answers(self):
        answers = kubectl("-n", self.namespace, "logs", self.pod).splitlines()
        assert not (failures := [each for each in answers if not each.startswith("{")]), failures
        return answers

    @property
    def last(self):
        return json.loads(until(lambda: self.answers, "an answer", 0.1)[-1])


@contextmanager
def steady_load(namespace, url, request):
    """Sends a request again and again from a pod, through the Service. None may fail."""
    load, code = Load(namespace, f"client-{uuid.uuid4().hex[:6]}"), Path(__file__).with_name("client.py").read_text()
    command = ["python", "/secret/client.py", url, json.dumps(request)]
    start_pod(namespace, load.pod, {"client.py": code}, {"image": TUNER_IMAGE, "command": command})
    wait_until_ready(namespace, load.pod)
    assert load.last
    try:
        yield load
    finally:
        load.send(None)
    until(lambda: get("-n", namespace, "pod", load.pod)["status"]["phase"] != "Running", "the load to end")
    assert load.last
