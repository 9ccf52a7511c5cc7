"""A real Prometheus watches three real jobs: one that searches on and on, one that succeeds and one that fails."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
import yaml

from tests.e2e import release
from tests.e2e.jobs import ONE_GPU_SLOT, cpu, source, submit
from tests.e2e.kube import get, helm, kubectl, port_forward, until
from tests.e2e.release import CHART, OPERATOR, STORE, SYSTEM
from tests.prometheus import promtool, running_prometheus, samples


@pytest.fixture(scope="module")
def jobs(namespace):
    # So many sizes to try that its worker is still there, however late the scrapes come.
    search = {"batchSizes": list(range(1, 33)), "concurrency": list(range(1, 17))}
    return {
        "short": submit(namespace, "short"),
        "broken": submit(namespace, "broken", model=source("s3://enginetune/sources/none-such.onnx")),
        "long": submit(
            namespace,
            "long",
            search=search,
            objective={"goal": "throughput"},
            budget={"trials": 1000, "time": "1h"},
            targets=[cpu(resources=ONE_GPU_SLOT)],
        ),
    }


@pytest.fixture(scope="module")
def worker(jobs):
    jobs["long"].wait(lambda status: status["summary"]["trials"], "a trial")
    (pod,) = until(lambda: jobs["long"].workers("Running"), "the worker")
    return pod


@pytest.fixture(scope="module")
def prometheus(worker, tmp_path_factory):
    """It scrapes the three pods as their annotations say, with the labels that the usual discovery adds."""
    with ExitStack() as stack:
        scrapes = []
        for metadata in (pod["metadata"] for pod in (operator_pod(), worker, *get("-n", SYSTEM, "pods", "-l", STORE))):
            namespace, name, annotations = metadata["namespace"], metadata["name"], metadata["annotations"]
            assert annotations["prometheus.io/scrape"] == "true"
            url = stack.enter_context(port_forward(namespace, name, annotations["prometheus.io/port"]))
            target = {"targets": [url.removeprefix("http://")], "labels": {"namespace": namespace, "pod": name}}
            scrapes.append({"job_name": name, "honor_labels": namespace == SYSTEM, "static_configs": [target]})
        folder = tmp_path_factory.mktemp("prometheus")
        server = stack.enter_context(running_prometheus(folder, scrapes, CHART / "files/alerts.yaml"))
        until(lambda: server.now("count(up == 1) == 3"), "a scrape of all pods")
        yield server


def operator_pod():
    (pod,) = (pod for pod in get("-n", SYSTEM, "pods", "-l", OPERATOR) if "deletionTimestamp" not in pod["metadata"])
    return pod


def scrape(pod):
    metadata = pod["metadata"]
    address = f"{metadata['name']}:{metadata['annotations']['prometheus.io/port']}"
    return kubectl("get", "--raw", f"/api/v1/namespaces/{metadata['namespace']}/pods/{address}/proxy/metrics")


def log_of(pod):
    text = kubectl("-n", pod["metadata"]["namespace"], "logs", pod["metadata"]["name"])
    return [json.loads(line) for line in text.splitlines()]


def test_promtool_accepts_what_the_pods_serve(worker):
    for pod, name in ((operator_pod(), "enginetune_jobs"), (worker, "enginetune_worker_trials_total")):
        text = scrape(pod)
        assert sum(samples(text, name)) > 0
        promtool("check", "metrics", stdin=text)


def test_the_monitors_select_those_pods_and_their_ports(worker):
    values = ",".join(f"monitoring.{name}.enabled=true" for name in ("serviceMonitor", "podMonitor"))
    text = helm(
        "template", "enginetune", CHART, "-n", SYSTEM, "--set", values, "-s", "templates/monitoring.yaml"
    ).stdout
    objects = {each["kind"]: each for each in yaml.safe_load_all(text) if "servers" not in each["metadata"]["name"]}
    service, of_service, of_pods = objects["Service"], objects["ServiceMonitor"], objects["PodMonitor"]
    kubectl("apply", "--dry-run=server", "-f", "-", stdin=json.dumps(service))

    def ports(pod):
        return {port["name"]: str(port["containerPort"]) for port in pod["spec"]["containers"][0]["ports"]}

    operator, (port,) = operator_pod(), service["spec"]["ports"]
    assert of_service["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"].items() <= operator["metadata"]["labels"].items()
    assert of_service["spec"]["endpoints"][0]["port"] == port["name"]
    assert ports(operator)[port["targetPort"]] == operator["metadata"]["annotations"]["prometheus.io/port"]
    assert of_pods["spec"]["selector"]["matchExpressions"][0]["key"] in worker["metadata"]["labels"]
    port_name = of_pods["spec"]["podMetricsEndpoints"][0]["port"]
    assert ports(worker)[port_name] == worker["metadata"]["annotations"]["prometheus.io/port"]


def test_logs_are_json_with_the_job_the_target_and_the_trial(worker, namespace):
    first = next(line for line in log_of(worker) if "trial" in line)
    expected = {"namespace": namespace, "job": "long", "target": "cpu", "trial": 0, "outcome": "completed"}
    assert expected.items() <= first.items()
    assert any((line.get("namespace"), line.get("job")) == (namespace, "long") for line in log_of(operator_pod()))


def test_every_query_of_the_dashboard_returns_data(jobs, prometheus, namespace):
    for metric in ("worker_trials_total", "job_gpu_seconds_total"):
        rising = f'increase(enginetune_{metric}{{namespace="{namespace}", tuning_job="long"}}[5m]) > 0'
        until(lambda query=rising: prometheus.now(query), rising)
    jobs["long"].patch(suspend=True)
    best = jobs["short"].wait_for_phase("Succeeded")["targets"][0]["best"]
    latency = f'enginetune_engine_latency_seconds{{namespace="{namespace}", percentile="50"}}'
    (series,) = until(lambda: prometheus.now(latency), "the engine's series")
    assert float(series["value"][1]) == pytest.approx(best["latencyMs"]["p50"] / 1000)

    dashboard = json.loads(get("-n", SYSTEM, "configmap", "enginetune-dashboard")["data"]["enginetune.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    for variable in dashboard["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append(f'count({selector.removesuffix("}")}, {label}="${variable["name"]}"}})')
    values = {"namespace": namespace, "tuning_job": "long", "__rate_interval": "1m", "__range": "1h"}
    assert len(queries) > 20
    for query in (query for query in queries if "enginetune_serve_" not in query):
        filled = re.sub(r"\$(\w+)", lambda found: values[found[1]], query)
        # The only reconciliation since the first scrape may be that of the suspension, which the next scrape brings.
        assert until(lambda filled=filled: prometheus.has_had(filled), query)


def test_a_failed_job_fires_an_alert_and_has_a_report(jobs, prometheus, namespace):
    jobs["broken"].wait_for_phase("Failed")
    firing = f'ALERTS{{alertstate="firing", namespace="{namespace}"}}'
    (alert,) = until(lambda: prometheus.now(firing), "the alert")
    assert (alert["metric"]["alertname"], alert["metric"]["tuning_job"]) == ("EnginetuneJobFailed", "broken")

    jobs["short"].wait_for_phase("Succeeded")
    command = [sys.executable, "-m", "enginetune", "report", "--kubeconfig", os.environ["E2E_KUBECONFIG"], "-o", "-"]
    for name, words in (("broken", "SourceNotFound"), ("short", "enginetune.load(&#34;s3://enginetune/tenants/")):
        done = subprocess.run([*command, "-n", namespace, name], capture_output=True, text=True)
        assert words in done.stdout, done.stderr


def test_series_go_with_their_job_and_outlast_the_operator(jobs, namespace):
    def lasting():
        lines = scrape(operator_pod()).splitlines()
        return [line for line in lines if f'namespace="{namespace}"' in line and "activity" not in line]

    def settled():
        text = "\n".join(lines := lasting())
        done = samples(text, "enginetune_jobs") == [0, 0, 0, 0, 1, 1] and samples(text, "enginetune_engine_info")
        return done and lines

    jobs["long"].delete()
    before = until(settled, "the series of the two finished jobs alone")
    assert not any('"long"' in line for line in before)
    kubectl("-n", SYSTEM, "delete", "pods", "-l", OPERATOR)
    release.wait_for("operator")
    assert until(lasting, "the new operator's first list") == before
