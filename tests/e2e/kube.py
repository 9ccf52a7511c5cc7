"""Drives the test cluster with kubectl and helm, as its users would."""

import base64
import json
import os
import re
import subprocess
import time
from contextlib import contextmanager
from datetime import datetime

# Far beyond what any step takes, so that a slow machine does not fail a test.
PATIENCE = 300


def _run(program, *arguments, stdin=None, check=True):
    command = [program, "--kubeconfig", os.environ["E2E_KUBECONFIG"], *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert not check or done.returncode == 0, f"{' '.join(command)}\n{done.stderr}"
    return done


def kubectl(*arguments, stdin=None):
    return _run("kubectl", *arguments, stdin=stdin).stdout


def try_kubectl(*arguments, stdin=None):
    return _run("kubectl", *arguments, stdin=stdin, check=False)


def helm(*arguments, stdin=None, check=True):
    return _run("helm", *arguments, stdin=stdin, check=check)


def apply(*manifests):
    kubectl(
        "apply", "--server-side", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
    )


def get(*arguments):
    """An object, or a list of them."""
    found = json.loads(kubectl("get", *arguments, "-o", "json"))
    return found.get("items", found)


def manifest(kind, name, namespace=None, *, labels=None, **fields):
    metadata = {"name": name, "labels": labels or {}} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}


def secret_data(namespace, name):
    return {
        key: base64.b64decode(value).decode() for key, value in get("-n", namespace, "secret", name)["data"].items()
    }


def moment(text):
    return datetime.fromisoformat(text).timestamp()


def until(look, what, interval=0.5):
    """The first true value that `look` gives."""
    deadline = time.monotonic() + PATIENCE
    while not (value := look()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(interval)
    return value


@contextmanager
def port_forward(namespace, target, port):
    """Gives a URL on this machine's loopback."""
    command = ["kubectl", "--kubeconfig", os.environ["E2E_KUBECONFIG"], "-n", namespace, "port-forward"]
    command += ["--address", "127.0.0.1", target, f":{port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield "http://" + re.search(r"127\.0\.0\.1:\d+", process.stdout.readline())[0]
        finally:
            process.terminate()
