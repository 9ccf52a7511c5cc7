"""The operator and the catalog under 10,000 finished TuningJobs with an Engine each: make benchmark-fleet

They belong to 1,000 models in 20 namespaces. No pod tunes: each status and Engine is what the reconciler makes of a
made-up result, and their batch Jobs and pods are gone. Everything shares this machine's cores.
"""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import httpx
import yaml
from rich.console import Console
from rich.table import Table

from benchmarks.operator_scale import QUIET_SECONDS, peak_mib, restart_operator, writes
from enginetune.api.catalog import CURRENT, REVISION
from enginetune.store.tenant import Tenant
from enginetune_operator.settings import Settings
from tests.e2e import release
from tests.e2e.jobs import team, tuning_job
from tests.e2e.kube import get, kubectl
from tests.e2e.release import OPERATOR, SYSTEM
from tests.unit.operator import builders, world

TEAMS, ENGINES_OF_A_MODEL, SCRAPES = 20, 10, 5
ROOT = "/apis/enginetune.dev/v1alpha1"


@contextmanager
def api():
    command = ["kubectl", "--kubeconfig", os.environ["E2E_KUBECONFIG"], "proxy", "--address=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as proxy:
        address = re.search(r"127\.0\.0\.1:\d+", proxy.stdout.readline())[0]
        try:
            with httpx.Client(base_url=f"http://{address}{ROOT}", trust_env=False, timeout=120) as client:
                yield client
        finally:
            proxy.terminate()


def finished(document, settings, model, revision):
    """The status of the job, and its Engine."""
    name = f"{document['metadata']['name']}-cpu"
    identity = {"name": model, "digest": builders.PREPARED.model.digest}
    cluster = world.World(document)
    cluster.settings = settings
    with mock.patch.object(world, "tuned", return_value=builders.tuned(name, model=identity)):
        cluster.settle()
    (engine,) = cluster.engines.values()
    engine["metadata"]["labels"] |= {REVISION: str(revision)} | settings.tenant.labels
    return cluster.document["status"], engine


def populate(client, count):
    settings = Settings.model_validate(
        yaml.safe_load(get("-n", SYSTEM, "configmap", "enginetune")["data"]["settings.yaml"])
    )
    teams = [team(f"team-{number}") for number in range(TEAMS)]
    own = {name: settings.for_tenant(Tenant.of_namespace(get("namespace", name)["metadata"], {})) for name in teams}

    def send(method, path, body):
        return client.request(method, path, json=body).raise_for_status().json()

    def create(number):
        namespace = teams[number // ENGINES_OF_A_MODEL % TEAMS]
        return send("POST", f"/namespaces/{namespace}/tuningjobs", tuning_job(namespace, f"job-{number}"))

    with ThreadPoolExecutor(4) as pool:
        sent = []
        for number, job in enumerate(pool.map(create, range(count))):
            model, earlier = divmod(number, ENGINES_OF_A_MODEL)
            status, engine = finished(dict(job), own[job["metadata"]["namespace"]], f"model-{model}", earlier + 1)
            path = f"/namespaces/{job['metadata']['namespace']}/tuningjobs/job-{number}/status"
            sent += [
                pool.submit(send, "PUT", path, job | {"status": status}),
                pool.submit(send, "POST", "/engines", engine),
            ]
        for each in sent:
            each.result()


def operators_cpu_seconds():
    fields = kubectl("-n", SYSTEM, "exec", "deployment/enginetune-operator", "--", "cat", "/proc/1/stat").split()
    return (int(fields[13]) + int(fields[14])) / 100


def wait_until_idle():
    """Returns when the operator last had work."""
    while True:
        moment, before = time.time(), operators_cpu_seconds()
        time.sleep(3)
        if operators_cpu_seconds() - before < 0.1:
            return moment


def measure(client, count):
    release.scale("operator", OPERATOR, 0)
    populate(client, count)
    release.scale("operator", OPERATOR, 1)
    wait_until_idle()
    assert len(get("engines", "-l", f"{CURRENT}=true")) == count // ENGINES_OF_A_MODEL

    before, started = writes(), time.time()
    restart_operator()
    figures = {"From a restart until it has looked at everything (s)": wait_until_idle() - started}
    time.sleep(QUIET_SECONDS)
    figures["Writes since the restart"] = writes() - before
    (pod,) = get("-n", SYSTEM, "pods", "-l", OPERATOR)
    for _ in range(SCRAPES):
        kubectl("get", "--raw", f"/api/v1/namespaces/{SYSTEM}/pods/{pod['metadata']['name']}:8080/proxy/metrics")
    figures[f"Peak memory, after {SCRAPES} scrapes (MiB)"] = peak_mib()
    command = [
        sys.executable,
        "-m",
        "enginetune",
        "catalog",
        "list",
        "model-7",
        "--kubeconfig",
        os.environ["E2E_KUBECONFIG"],
    ]
    seconds = []
    for _ in range(5):
        started = time.monotonic()
        table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        seconds.append(time.monotonic() - started)
    assert len(table.splitlines()) == 1 + ENGINES_OF_A_MODEL, table
    return figures | {"catalog list MODEL, median of 5 (s)": sorted(seconds)[2]}


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    release.install()
    with api() as client:
        figures = measure(client, count)
    table = Table("", f"{count:,} jobs and Engines")
    for name, figure in figures.items():
        table.add_row(name, f"{round(figure, 1):g}")
    Console().print(table)


if __name__ == "__main__":
    main()
