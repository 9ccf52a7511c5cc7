"""From a finished job to a serving pod. The tests of this module are chapters, and run in order."""

import json
import os
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml

import enginetune
from tests import engines
from tests.builders import original
from tests.e2e.jobs import condition, source, submit
from tests.e2e.kube import apply, get, kubectl, manifest, port_forward, try_kubectl, until
from tests.e2e.release import SYSTEM, TUNER_IMAGE, bundled_store, restricted_namespace, store_keys
from tests.models import write_model

EXAMPLE = Path(__file__).parents[2] / "examples/serving/deployment.yaml"
IDS = np.array([[5, 17, 99], [42, 7, 3]])
INPUTS = {"input_ids": IDS, "token_type_ids": IDS % 2, "attention_mask": np.ones_like(IDS)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write_model("token_ids", tmp_path_factory.mktemp("model"))
    with bundled_store() as store:
        store.put("sources/token_ids/model.onnx", path)
    return path


def with_batch(namespace, name, size):
    """A call to this model is nearly all overhead, so a sample costs many times more in a smaller batch."""
    return submit(
        namespace,
        name,
        model=source("s3://enginetune/sources/token_ids/model.onnx"),
        inputs={"dims": {"seq": {"min": 2, "opt": 3, "max": 4}}},
        objective={"goal": "throughput"},
        search={"batchSizes": [size], "concurrency": [1], "precisions": ["fp32"]},
        budget={"trials": 1, "time": "15s"},
    )


@pytest.fixture(scope="module")
def first(namespace, model):
    """The name of an engine whose job is gone."""
    job = with_batch(namespace, "first", 256)
    (target,) = job.wait_for_phase("Succeeded")["targets"]
    job.delete()
    return target["best"]["engine"]


@pytest.fixture(scope="module")
def later(namespace, first):
    return {"repeat": with_batch(namespace, "repeat", 256), "narrow": with_batch(namespace, "narrow", 1)}


def catalog(namespace, *arguments):
    """As on a laptop that has a kubeconfig, and no keys to the store."""
    flags = ["--kubeconfig", os.environ["E2E_KUBECONFIG"], "--namespace", namespace, "--json"]
    answer = engines.enginetune("catalog", *arguments, *flags)
    assert answer.status == 0, answer.err
    return answer.json


def labelled(namespace, label):
    selector = f"enginetune.dev/namespace={namespace},enginetune.dev/{label}=true"
    return [engine["metadata"]["name"] for engine in get("engines", "-l", selector)]


def wait_until_current(namespace, name):
    until(lambda: labelled(namespace, "current") == [name], f"{name} to be current", 0.2)


def test_a_pod_in_another_namespace_serves_the_engine_of_a_deleted_job(namespace, model, later):
    restricted_namespace("serving")
    apply(manifest("Secret", "enginetune-store", "serving", stringData=store_keys()))
    text = EXAMPLE.read_text().replace("localhost/enginetune-tuner-cpu:0.1.0", TUNER_IMAGE)
    text = text.replace("all-MiniLM-L6-v2", "token_ids").replace("--namespace=default", f"--namespace={namespace}")
    apply(*yaml.safe_load_all(text))

    def ready():
        for pod in get("-n", "serving", "pods"):
            for container in pod["status"].get("initContainerStatuses", []):
                assert not container["restartCount"], container["lastState"]
        return get("-n", "serving", "deployment", "minilm")["status"].get("readyReplicas")

    until(ready, "the server")
    with port_forward("serving", "service/minilm", 80) as url:
        body = {name: array.tolist() for name, array in INPUTS.items()}
        answer = httpx.post(url, json=body, trust_env=False, timeout=60)
    np.testing.assert_allclose(answer.json()["y"], original(model, INPUTS)["y"], atol=1e-4)
    kubectl("delete", "namespace", "serving", "--wait=false")


def test_a_repeated_job_starts_no_tuning_pod(first, later):
    job = later["repeat"]
    (target,) = job.wait_for_phase("Succeeded")["targets"]
    assert (target["best"]["engine"], target["reusedFrom"]) == (first, "first")
    assert [each["metadata"]["labels"]["enginetune.dev/stage"] for each in job.owned("jobs,pods")] == ["prepare"] * 2


def test_a_slower_engine_is_held_back(namespace, first, later):
    job = later["narrow"]
    status = job.wait_for_phase("Succeeded")
    (target,) = status["targets"]
    assert (target["comparison"]["against"], target["comparison"]["method"]) == (first, "side-by-side")
    assert condition(status, "Regressed")["status"] == "True"
    until(lambda: [event for event in job.events() if event["reason"] == "Regressed"], "the Event")
    assert (labelled(namespace, "current"), labelled(namespace, "regressed")) == ([first], [target["best"]["engine"]])
    assert kubectl("get", "engine", first, "--no-headers").split()[:3] == [first, "true", "token_ids"]


def test_promoting_and_rolling_back_move_the_label(namespace, first):
    (slower,) = labelled(namespace, "regressed")
    catalog(namespace, "promote", slower)
    wait_until_current(namespace, slower)
    assert catalog(namespace, "resolve", "token_ids")["name"] == slower
    catalog(namespace, "promote", "token_ids", "--rollback")
    wait_until_current(namespace, first)
    assert (labelled(namespace, "pinned"), labelled(namespace, "regressed")) == ([first], [])


def test_only_the_curate_role_may_promote(namespace):
    def may_promote(user):
        return try_kubectl("auth", "can-i", "--as", user, "patch", "engines").stdout.startswith("yes")

    for role in ("edit", "curate"):
        flags = [f"--clusterrole=enginetune-{SYSTEM}-{role}", f"--user=may-{role}", "--dry-run=client", "-o=json"]
        apply(json.loads(kubectl("create", "clusterrolebinding", f"may-{role}", *flags)))
    until(lambda: may_promote("may-curate"), "the binding to count", 0.2)
    assert not may_promote("may-edit")


def test_a_laptop_pulls_from_the_bundled_store_and_prunes_it(namespace, model, first, tmp_path):
    (slower,) = {entry["name"] for entry in catalog(namespace, "list")} - {first}
    removed = catalog(namespace, "prune", "--idle", "0s")["removed"]
    assert [(each["kind"], each["name"]) for each in removed] == [("engine", slower), ("study", f"{namespace}/first")]
    assert [entry["name"] for entry in catalog(namespace, "list")] == [first]
    with bundled_store() as store:
        left = {key.split("/")[2] for top in ("engines", "jobs") for key in store.sizes(f"{top}/{namespace}")}
    assert left == {first, "repeat", "narrow"}

    assert catalog(namespace, "pull", "token_ids", tmp_path / "engine")["name"] == first
    outputs = enginetune.load(tmp_path / "engine").run(INPUTS)
    np.testing.assert_allclose(outputs["y"], original(model, INPUTS)["y"], atol=1e-4)
