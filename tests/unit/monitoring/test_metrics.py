import asyncio
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from enginetune.api.status import Leader
from enginetune.cli.pod.progress import WorkerMetrics
from enginetune.serve.board import Board
from enginetune.serve.metrics import Metrics
from enginetune_operator.handlers import Controllers
from enginetune_operator.kube.client import ApiError
from enginetune_operator.kube.controller import Key
from enginetune_operator.kube.health import Health
from enginetune_operator.metrics import exporter
from enginetune_operator.metrics.exporter import Stopwatch
from enginetune_operator.metrics.fleet import JobFacts
from enginetune_operator.store.keeper import Keeper
from enginetune_operator.store.quotas import Quotas
from enginetune_operator.tenants import Tenants
from tests import engines
from tests.prometheus import promtool, samples
from tests.unit.operator import builders
from tests.unit.report.stories import published

ROOT = Path(__file__).parents[3]
FILES = ROOT / "charts/enginetune/files"
ODD = 'a "model"\\\nup 1'


def job(name, phase, reason=None, stalled=False, **status):
    def condition(kind, holds):
        return {"type": kind, "status": str(holds), "reason": reason or phase, "lastTransitionTime": "1970-01-01"}

    metadata = {"name": name, "namespace": "team", "uid": name, "creationTimestamp": "1970-01-01T00:01:00Z"}
    conditions = [condition("Ready", phase == "Succeeded"), condition("Stalled", stalled)]
    return {"metadata": metadata, "status": {"phase": phase, "conditions": conditions, **status}}


def engine(name, minute, mark=None, value="true", **changes):
    labels = {f"enginetune.dev/{mark}": value} if mark else {}
    metadata = {"name": name, "labels": labels, "creationTimestamp": f"1970-01-01T00:0{minute}:00Z"}
    return {"metadata": metadata, "spec": builders.engine(model={"name": ODD, "digest": "x"}, **changes).to_wire()}


class Pages:
    """An API server that lists two objects at a time, and can be taken down. The end-to-end tests use a real one."""

    def __init__(self):
        trials = [{"name": "gpu", "trials": {"completed": 4, "failed": 1}}]
        self.down = False
        self.objects = {
            "tuningjobs": [
                job("busy", "Tuning", targets=trials, gpuSeconds=90),
                job("stuck", "Tuning", "ImagePullBackOff", stalled=True),
                job("bad", "Failed", "InvalidModel", stalled=True, completionTime="1970-01-01T00:02:00Z"),
                job("garbled", "NoSuchPhase"),
            ],
            "tunedmodels": [
                job("held", "Failed", "HeldBack", stalled=True, url="http://held", replicas=2, readyReplicas=1),
                {"metadata": {"name": "new", "namespace": "team"}},
            ],
            "engines": [
                engine("first", 1, "revision", "1"),
                engine("third", 3, "current", latencyMs={"p50": 1.0, "p99": 1.5}),
                engine("second", 2, "current"),
                engine("slower", 4, "regressed"),
                engine("unclear", 5, "held", "inconclusive"),
                engine("refitted", 7, "held", "unchecked"),
                engine("waiting", 6, "held", "manual"),
                engine("unreadable", 5) | {"spec": {}},
                engine("foreign", 6, "current", source={"namespace": "other", "job": "j", "target": "t"}),
            ],
        }

    async def call(self, _method, path, _body=None, **query):
        if self.down:
            raise ApiError(500, "etcd is down")
        objects, start = self.objects[path.rpartition("/")[2]], int(query.get("continue", 0))
        more = {"continue": str(start + 2)} if start + 2 < len(objects) else {}
        return {"items": objects[start : start + 2], "metadata": more}


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr(exporter, "_FRESH_SECONDS", -1)
    return Pages()


@pytest.fixture
def scrape(api):
    """The operator's metrics, after one reconciliation that the API server failed."""
    registry, health = CollectorRegistry(), Health(["/api/v1/pods"], {})
    serving = exporter.Exporter(api, ["team"], health, registry)

    async def reconcile():
        running = Controllers(api, builders.settings(), Tenants(api, builders.settings(), {}), registry)
        api.down = True
        await running.jobs._attempt(Key("team", "busy"))
        api.down = False
        await running.observer.close()

    asyncio.run(reconcile())
    return lambda: asyncio.run(serving.answer(None)).body.decode()


@pytest.fixture
def worker():
    best = Leader(backend="b", precision="p", batch_size=1, latency_ms={"p50": 2, "p99": 3}, throughput=500)
    metrics = WorkerMetrics("bert", "h100", lambda: best)
    for trial in published().trials:
        metrics.count(trial.replace(evaluation=trial.evaluation and trial.evaluation.replace(build_seconds=2)))
    return generate_latest(metrics.registry).decode()


def test_jobs(scrape):
    text = scrape()
    assert samples(text, "enginetune_jobs", namespace="team") == [1, 0, 2, 0, 0, 1]
    assert samples(text, "enginetune_job_stalled") == [0, 1, 0, 0]
    assert samples(text, "enginetune_job_status", tuning_job="stuck", reason="ImagePullBackOff") == [1]
    assert samples(text, "enginetune_job_trials", tuning_job="busy", target="gpu") == [4, 0, 1]
    assert samples(text, "enginetune_job_gpu_seconds_total") == [90, 0, 0, 0]
    assert samples(text, "enginetune_job_completion_timestamp_seconds", phase="Failed") == [120]


def test_models(scrape):
    text = scrape()
    assert [samples(text, f"enginetune_model_{kind}") for kind in ("ready", "stalled")] == [[0, 0], [1, 0]]
    assert samples(text, "enginetune_model_status", tuned_model="held", reason="HeldBack") == [1]
    assert samples(text, "enginetune_model_servers") == [2, 1]


def test_a_slot_has_one_current_engine_in_base_units(scrape):
    text = scrape()
    assert samples(text, "enginetune_engine_latency_seconds") == [0.001, 0.0015]
    assert samples(text, "enginetune_engine_info", model=ODD, engine="third") == [1]
    assert samples(text, "enginetune_engines") == [2, 1, 1, 3]
    assert samples(text, "enginetune_engine_regression_timestamp_seconds") == [240]
    assert samples(text, "enginetune_engine_unchecked_timestamp_seconds") == [420]
    assert samples(text, "enginetune_engine_state_unknown", model=ODD) == [1]


def test_series_outlast_an_outage_but_not_their_objects(scrape, api):
    listed = samples(scrape(), "enginetune_list_timestamp_seconds")
    api.down, api.objects = True, {"tuningjobs": [], "tunedmodels": [], "engines": []}
    assert samples(text := scrape(), "enginetune_job_status", tuning_job="busy") == [1]
    assert samples(text, "enginetune_list_timestamp_seconds") == listed
    api.down = False
    assert 'namespace="team"' not in scrape()


def test_the_operator_shows_its_own_troubles(scrape):
    text = scrape()
    assert samples(text, "enginetune_watch_up", resource="pods") == [0]
    assert samples(text, "enginetune_reconcile_duration_seconds_count") == [1]
    assert samples(text, "enginetune_reconcile_errors_total", cause="api") == [1]


def test_time_queued_and_tuning():
    def seconds(now):
        return {sample.labels["activity"]: sample.value for sample in watch.series(now).samples}

    watch = Stopwatch()
    for now, state in {0: ["Preparing"], 5: ["Tuning", "Unschedulable"], 25: ["Tuning"]}.items():
        watch.see(JobFacts.of(job("a", *state)), now)
    assert seconds(30) == {"preparing": 5, "queued": 20, "tuning": 5}
    watch.see(JobFacts.of(job("a", "Succeeded")), 40)
    watch.see(JobFacts.of(job("vanishes", "Tuning")), 40)
    watch.keep_only({"a"}, 50)
    assert seconds(1000) == {"preparing": 5, "queued": 20, "tuning": 25}
    watch.forget("a", 1000)
    assert seconds(1001) == {}


def test_a_worker(worker):
    assert samples(worker, "enginetune_worker_trials_total", tuning_job="bert", target="h100") == [3, 2, 1]
    assert samples(worker, "enginetune_worker_build_duration_seconds_sum") == [10]
    assert samples(worker, "enginetune_worker_best_latency_seconds") == [0.002]


def test_promtool_accepts_the_metrics_and_the_rules(scrape, worker):
    for text in (scrape(), worker):
        promtool("check", "metrics", stdin=text)
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yaml"))


def test_the_manual_the_alerts_and_the_dashboard_name_the_metrics_that_exist(scrape, worker, tmp_path):
    def names(text):
        return {re.sub("_(bucket|count|sum|total)$", "", name) for name in re.findall(r"enginetune_\w+", text)}

    server = Metrics("m", Board(1), engines.record).registry
    others = [
        generate_latest(each).decode() for each in (server, Quotas(None, Keeper(tmp_path, "", "", None), "40%", {}))
    ]
    families = [family.name for text in (scrape(), worker, *others) for family in text_string_to_metric_families(text)]
    served = names(" ".join(name for name in families if not name.endswith("_created")))
    manual, alerts = (ROOT / "docs/monitoring.md").read_text(), (FILES / "alerts.yaml").read_text()
    assert names(manual) == served
    assert names(alerts + (FILES / "dashboard.json").read_text()) <= served
    defined = {rule["alert"] for rule in yaml.safe_load(alerts)["groups"][0]["rules"]}
    assert set(re.findall(r"Enginetune\w+", manual)) == defined
    assert set(re.findall(r"Enginetune\w+", Path(__file__).with_name("alerts_test.yaml").read_text())) == defined
