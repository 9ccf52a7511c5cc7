"""From a finished job to a serving pod. The tests of this module are chapters, and run in order."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import enginetune
from enginetune.api.errors import InvalidEngineError
from tests import engines
from tests.builders import original
from tests.e2e import serving
from tests.e2e.jobs import condition, editor_of, source, submit
from tests.e2e.kube import apply, get, kubectl, manifest, secret_data, try_kubectl, until
from tests.e2e.release import (
    OPERATOR,
    READER,
    REGISTRY,
    SYSTEM,
    TUNER_IMAGE,
    bundled_store,
    restricted_namespace,
    root_of,
    run_cron_job,
    scale,
)
from tests.engines import FORMAT_1
from tests.models import write_model
from tests.registry import PASSWORD, USER
from tests.s3 import upload_folder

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
        rerun=0,
        search={"batchSizes": [size], "concurrency": [1], "precisions": ["fp32"]},
        budget={"trials": 1, "time": "15s"},
    )


@pytest.fixture(scope="module")
def first(namespace, model):
    """The name of an engine whose job is gone, as is an identical one that ran beside it."""
    job = with_batch(namespace, "first", 256)
    job.wait_for_phase("Tuning")
    twin = with_batch(namespace, "twin", 256)
    (target,), (same,) = (each.wait_for_phase("Succeeded")["targets"] for each in (job, twin))
    assert (same["best"]["engine"], twin.workers()) == (target["best"]["engine"], [])
    job.delete()
    twin.delete()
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


def test_the_example_deployment_serves_the_engine_of_a_deleted_job(namespace, model, first, later):
    restricted_namespace("serving")
    apply(manifest("Secret", READER, "serving", stringData=secret_data(namespace, READER)))
    text = re.sub(r"localhost/enginetune-tuner-cpu:\S+", TUNER_IMAGE, EXAMPLE.read_text())
    text = text.replace("ENGINE_URI", get("engine", first)["spec"]["uri"]).replace("500m", "20m")
    kubectl(editor_of("serving"), "-n", "serving", "apply", "-f", "-", stdin=text)

    def ready():
        for pod in get("-n", "serving", "pods"):
            for container in pod["status"].get("containerStatuses", []):
                assert not container["restartCount"], container["lastState"]
        return get("-n", "serving", "deployment", "minilm")["status"].get("readyReplicas")

    until(ready, "the server")
    answer, _ = serving.ask("serving", "service/minilm", 80, "minilm", INPUTS)
    np.testing.assert_allclose(answer, original(model, INPUTS)["y"].ravel(), atol=1e-4)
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


def test_a_pod_without_store_keys_serves_what_is_promoted_from_a_registry(namespace, model, first):
    (slower,), image = labelled(namespace, "regressed"), f"{REGISTRY}/engines/{namespace}/token-ids"

    def serves(engine):
        answer, metrics = serving.ask(namespace, "keyless", 8000, "served", INPUTS)
        np.testing.assert_allclose(answer, original(model, INPUTS)["y"].ravel(), atol=1e-4)
        return f'engine="{engine}"' in metrics

    serving.start_registry()
    assert slower not in run_cron_job("push", f"--namespace={namespace}")
    serving.start_keyless_server(namespace, f"oci://{image}:cpu")
    assert serves(first)
    catalog(namespace, "promote", slower)
    run_cron_job("push", f"--namespace={namespace}")
    until(lambda: serves(slower), "the server to follow the tag")
    kubectl("-n", namespace, "delete", "pod", "keyless", "--wait=false")


@pytest.mark.skipif(not shutil.which("ctr"), reason="needs the node's containerd")
def test_containerd_mounts_the_image_as_it_would_an_image_volume(namespace, model, tmp_path):
    image = f"{REGISTRY}/engines/{namespace}/token-ids:cpu"
    subprocess.run(["ctr", "images", "pull", "--plain-http", f"--user={USER}:{PASSWORD}", image], check=True)
    subprocess.run(["ctr", "images", "mount", image, tmp_path], check=True)
    try:
        with enginetune.load(tmp_path / "models") as engine:
            np.testing.assert_allclose(engine.run(INPUTS)["y"], original(model, INPUTS)["y"], atol=1e-4)
    finally:
        subprocess.run(["ctr", "images", "unmount", "--rm", tmp_path], check=True)


def test_promoting_and_rolling_back_move_the_label(namespace, first):
    (slower,) = labelled(namespace, "pinned")
    wait_until_current(namespace, slower)
    assert catalog(namespace, "resolve", "token_ids")["name"] == slower
    for _ in range(2):
        assert catalog(namespace, "promote", "token_ids", "--rollback")["name"] == first
    wait_until_current(namespace, first)
    assert (labelled(namespace, "pinned"), labelled(namespace, "regressed")) == ([first], [])


def test_a_label_that_was_removed_while_the_operator_was_down_is_put_back(namespace, first):
    scale("operator", OPERATOR, 0)
    kubectl("label", "engine", first, "enginetune.dev/current-")
    assert labelled(namespace, "current") == []
    scale("operator", OPERATOR, 1)
    wait_until_current(namespace, first)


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
    copy = get("-n", SYSTEM, "deployment", "enginetune-store")
    metadata = {"name": "enginetune-store", "namespace": namespace, "labels": copy["metadata"]["labels"]}
    apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": copy["spec"] | {"replicas": 0}})
    removed = catalog(namespace, "prune", "--idle", "0s")["removed"]
    assert sorted(each["kind"] for each in removed) == ["engine", "model", "prepared", "prepared", "study", "study"]
    assert get("engine", first)["metadata"]["annotations"]["enginetune.dev/retired"]
    assert removed[0]["name"] == slower
    assert [entry["name"] for entry in catalog(namespace, "list")] == [first]
    with bundled_store() as store:
        left = {key.split("/")[4] for top in ("engines", "jobs") for key in store.sizes(root_of(namespace) + top)}
    assert left == {first, "repeat", "narrow"}

    assert catalog(namespace, "pull", "token_ids", tmp_path / "engine")["name"] == first
    outputs = enginetune.load(tmp_path / "engine").run(INPUTS)
    np.testing.assert_allclose(outputs["y"], original(model, INPUTS)["y"], atol=1e-4)


def test_an_import_goes_to_the_tenant_of_its_namespace(namespace, first, tmp_path):
    catalog(namespace, "pull", first, tmp_path)
    imported = catalog(namespace, "import", tmp_path, "--model-name", "copy")
    assert imported["uri"] == f"s3://enginetune/{root_of(namespace)}engines/{namespace}/{imported['name']}"
    until(lambda: imported["name"] in labelled(namespace, "current"), "the copy to be current")


def test_engines_of_format_1_list_pull_promote_and_prune(tmp_path):
    history = FORMAT_1 / "history"
    with bundled_store() as store:
        upload_folder(store, history / "engines", "engines")
    apply(*json.loads((history / "engines.json").read_text()))
    assert {entry["name"] for entry in catalog("released", "list", "--current")} == {"retrained", "pinned"}
    assert catalog("released", "pull", "v1", tmp_path / "engine")["name"] == "retrained"

    assert "Removed" not in run_cron_job("retention", "--namespace=released", "--idle=0s")
    run_cron_job("retention", "--namespace=released", "--idle=0s", "--keep=1", "--first-release")
    assert {entry["name"] for entry in catalog("released", "list")} == {"earlier", "retrained", "pinned"}
    assert sorted(labelled("released", "current")) == ["pinned", "retrained"]
    assert catalog("released", "promote", "v1", "--rollback")["name"] == "earlier"
    until(lambda: sorted(labelled("released", "current")) == ["earlier", "pinned"], "the label to move", 0.2)

    imported = catalog("released", "import", tmp_path / "engine", "--model-name", "copy")
    assert (imported["current"], imported["uri"]) == (True, f"s3://enginetune/engines/released/{imported['name']}")
    with bundled_store() as store:
        store.delete(f"engines/released/{imported['name']}/model.onnx")
    with pytest.raises(InvalidEngineError, match="lacks its file model"):
        enginetune.Catalog(cluster=True, kubeconfig=os.environ["E2E_KUBECONFIG"]).promote(imported["name"])
    assert catalog("released", "delete", "copy", "--force")["removed"][0]["name"] == imported["name"]
