"""The operator under 100 and under 1,000 TuningJobs whose pods stay unscheduled: make benchmark-operator

The API server, its controllers and the operator all share this machine's cores.
"""

import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.table import Table

from tests.e2e import release
from tests.e2e.jobs import team, tuning_job
from tests.e2e.kube import get, kubectl, try_kubectl, until
from tests.e2e.release import OPERATOR, SYSTEM

NOWHERE = {"nodeSelector": {"accelerator": "none-such"}}
QUIET_SECONDS = 60
COUNTER = "apiserver_request_total{"


def writes():
    """Calls that write what the operator writes, by anyone, from the API server's own counters; and its Events."""
    lines = [line for line in kubectl("get", "--raw", "/metrics").splitlines() if line.startswith(COUNTER)]
    samples = [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]
    calls = sum(int(sample.value) for sample in samples if is_operators_kind(**sample.labels))
    return calls + len(kubectl("get", "events", "-A", "--field-selector=source=enginetune", "-o", "name").split())


def is_operators_kind(verb, group, resource, **_):
    if verb not in ("POST", "PUT", "PATCH", "APPLY", "DELETE"):
        return False
    # The kubelet and the scheduler also write about pods, but never delete one.
    return group == "enginetune.dev" or resource in ("jobs", "secrets") or (resource, verb) == ("pods", "DELETE")


def peak_mib():
    status = kubectl("-n", SYSTEM, "exec", "deployment/enginetune-operator", "--", "cat", "/proc/1/status")
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


@contextmanager
def job_arrivals(namespace):
    """Gives a dictionary that fills with the time at which each Job is first seen."""
    arrivals = {}
    command = ["kubectl", "--kubeconfig", os.environ["E2E_KUBECONFIG"], "get", "--raw"]
    command.append(f"/apis/batch/v1/namespaces/{namespace}/jobs?watch=true")

    def follow(lines):
        for line in lines:
            if line.startswith('{"type":"ADDED"'):
                arrivals[json.loads(line)["object"]["metadata"]["name"]] = time.monotonic()

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        threading.Thread(target=follow, args=[watch.stdout], daemon=True).start()
        try:
            yield arrivals
        finally:
            watch.terminate()


def seconds_until_all_have_jobs(namespace, names, arrivals):
    """From the start of `kubectl create`, so the time to submit them is included."""
    items = [tuning_job(namespace, name, prepare=NOWHERE) for name in names]
    wanted, started = len(arrivals) + len(names), time.monotonic()
    kubectl(
        "create", "--validate=false", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    )
    until(lambda: len(arrivals) >= wanted, "the Jobs", 0.05)
    return max(arrivals.values()) - started


def wait_until_quiet(namespace):
    def settled():
        before = writes()
        time.sleep(10)
        reasons = kubectl("-n", namespace, "get", "tuningjobs", "--no-headers").split("\n")[:-1]
        return writes() == before and all("Unschedulable" in row for row in reasons)

    until(settled, "the cluster to come to rest")


def restart_operator():
    """By a signal: replacing its pod would add writes to the count."""

    def state():
        (pod,) = get("-n", SYSTEM, "pods", "-l", OPERATOR)
        return pod["status"]["containerStatuses"][0]

    restarts = state()["restartCount"]
    try_kubectl("-n", SYSTEM, "exec", "deployment/enginetune-operator", "--", "sh", "-c", "kill 1")
    until(lambda: (now := state())["restartCount"] > restarts and now["ready"], "the operator to restart")


def measure(count):
    namespace = team(f"load-{count}")
    names = [f"job-{index}" for index in range(count)]
    with job_arrivals(namespace) as arrivals:
        figures = {"All have their Job (s)": seconds_until_all_have_jobs(namespace, names, arrivals)}
        figures["One more, at once (s)"] = seconds_until_all_have_jobs(namespace, ["hurried"], arrivals)
        wait_until_quiet(namespace)
        figures["One more, at rest (s)"] = seconds_until_all_have_jobs(namespace, ["late"], arrivals)
    wait_until_quiet(namespace)
    figures["Peak memory (MiB)"] = peak_mib()

    # A restart makes it reconcile every job, which is when a needless write would show.
    before = writes()
    restart_operator()
    time.sleep(QUIET_SECONDS)
    figures["Writes while nothing changes"] = writes() - before
    figures["Peak memory after a restart (MiB)"] = peak_mib()
    return figures


def main():
    counts = [int(count) for count in sys.argv[1:]] or [100, 1000]
    release.install()
    release.upgrade("--set=policy.limits.runningJobs=null,policy.limits.gpus=null")  # Every job is to start at once.
    results = []
    for count in counts:
        results.append(measure(count))
        print(f"{count} jobs: {results[-1]}", file=sys.stderr)
        kubectl("delete", "namespace", f"load-{count}", f"--wait={count != counts[-1]}")
    table = Table("", *(f"{count:,} jobs" for count in counts), "Growth")
    for name, first in results[0].items():
        growth = f"{results[-1][name] / first:.1f}x" if first else ""
        table.add_row(name, *(f"{round(figures[name], 2):g}" for figures in results), growth)
    Console().print(table)


if __name__ == "__main__":
    main()
