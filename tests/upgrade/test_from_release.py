"""`helm upgrade` from the released chart and images, under jobs and a following server: make e2e-upgrade"""

import json
import os
import subprocess
from pathlib import Path

import pytest

import enginetune
from enginetune.api.errors import UnsuitableStoreError
from enginetune.store.objects import Store
from enginetune.tuning.search.study import last_run
from tests.classifier import write_classifier
from tests.e2e import release, serving
from tests.e2e.jobs import assert_each_trial_once, condition, cpu, source, submit, team
from tests.e2e.kube import PATIENCE, apply, get, helm, kubectl, manifest, secret_data, until
from tests.e2e.release import CHART, READER, SYSTEM, bundled_store, store_keys
from tests.models import write_model

RELEASED = Path(os.environ["E2E_RELEASED"])


def install_the_release():
    for archive in RELEASED.glob("*.tar"):
        subprocess.run(["ctr", "images", "import", archive], check=True)
    release.restricted_namespace(SYSTEM)
    release.host_volume("e2e-store")
    values = {"store": {"bundled": release.DISK}, "tuner": release.VALUES["tuner"], "image": {"tag": "released"}}
    helm("install", "enginetune", RELEASED / "charts/enginetune", "-n", SYSTEM, "-f", "-", stdin=json.dumps(values))
    release.wait_for("operator")
    release.wait_for("store")


def upgrade_as_the_docs_say():
    kubectl("apply", "--server-side", "--force-conflicts", "-f", CHART / "crds")
    helm("upgrade", "enginetune", CHART, "-n", SYSTEM, "--reset-then-reuse-values", "--set", "image.tag=e2e")
    release.wait_for("operator")
    release.wait_for("store")


def completed(status):
    return sum(target.get("trials", {}).get("completed", 0) for target in status.get("targets", []))


def test_an_upgrade_loses_nothing(tmp_path):
    install_the_release()
    with bundled_store() as store:
        store.put("sources/tiny/model.onnx", write_model("control_cnn", tmp_path))
        store.put("sources/ranker.onnx", write_classifier(tmp_path / "ranker.onnx", 8))
    namespace = team("early")

    def start(name, trials):
        return submit(namespace, name, budget={"trials": trials, "time": "4m"}, targets=[cpu(name)])

    spec = {"model": source("s3://enginetune/sources/ranker.onnx"), "targets": [cpu()], "budget": {"trials": 1}}
    apply(
        manifest("TunedModel", "ranker", namespace, spec={"template": spec}) | {"apiVersion": "enginetune.dev/v1alpha1"}
    )
    finished = start("finished", 2)
    result = finished.wait_for_phase("Succeeded")
    paused = start("paused", 12)
    paused.wait(completed, "a trial")
    paused.patch(suspend=True)
    paused.wait_for_phase("Suspended")
    # This namespace is gone before the upgrade, and another takes its name afterwards.
    gone = submit(team("reborn"), "finished", budget={"trials": 1, "time": "30s"})
    left = gone.wait_for_phase("Succeeded")["targets"][0]["best"]
    kubectl("delete", "namespace", gone.namespace)
    kubectl("-n", namespace, "wait", "--for=condition=Ready", "tunedmodel/ranker", f"--timeout={PATIENCE}s")
    (served,) = get("-n", namespace, "tunedmodel", "ranker")["status"]["targets"]
    serving.start_teams_server(namespace, "ranker", "localhost/enginetune-tuner-cpu:released")
    running = start("running", 60)
    running.wait(completed, "a trial")
    (worker,), (engine,), keys = running.workers(), finished.engines(), store_keys()
    with bundled_store() as store:
        stored = {key: store.get(key) for key in store.sizes() if key.startswith("engines/") or "/studies/" in key}
        (study,) = {key.rpartition("/")[0] for key in stored if key.startswith(f"jobs/{namespace}/paused/")}
        paused_trials = {trial.seconds for trial in last_run(store, study)[2]}

    def tuned_again():
        model = get("-n", namespace, "tunedmodel", "ranker")["status"]
        return condition(model, "Ready")["status"] == "True" and model["targets"][0]["job"] != served["job"] and model

    with serving.traffic(namespace) as serves:
        upgrade_as_the_docs_say()
        assert "completionTime" not in running.read()["status"], "the job was to run through the upgrade"
        paused.patch(suspend=False)
        reborn = submit(team("reborn"), "finished", budget={"trials": 1, "time": "30s"})
        jobs = [running, paused, start("fresh", 2), reborn]
        targets = [job.wait_for_phase("Succeeded")["targets"][0] for job in jobs]
        # The old server follows a new engine only if its own release can load that.
        assert serves(until(tuned_again, "the new image's engine")["targets"][0]["current"]) or serves(
            served["current"]
        )
    trials = [assert_each_trial_once(target) for target in targets]

    assert [pod["metadata"]["uid"] for pod in running.workers()] == [worker["metadata"]["uid"]]
    assert finished.read()["status"] == result
    now = get("engine", engine["metadata"]["name"])
    assert (now["spec"], now["metadata"]["labels"], store_keys()) == (
        engine["spec"],
        engine["metadata"]["labels"],
        keys,
    )
    with bundled_store() as store:
        assert {key: store.get(key) for key in stored} == stored
        assert paused_trials
        assert paused_trials <= {trial["seconds"] for trial in trials[1]}, "the paused job was to go on with its study"
        reader = secret_data(namespace, READER) | {"AWS_ENDPOINT": os.environ["AWS_ENDPOINT"]}
        with pytest.raises(UnsuitableStoreError):
            Store(store.uri, variables=reader).get("sources/tiny/model.onnx")
        successor = secret_data("reborn", READER) | {"AWS_ENDPOINT": os.environ["AWS_ENDPOINT"]}
        with pytest.raises(UnsuitableStoreError):
            Store(left["uri"], variables=successor).get("engine.json")
        assert [each["metadata"]["name"] for each in gone.engines()] == [targets[3]["best"]["engine"]]
        os.environ |= reader
        for each in get("engines", "-l", f"enginetune.dev/namespace={namespace}"):
            with enginetune.load(each["spec"]["uri"], digest=each["spec"]["digest"]) as loaded:
                assert loaded.record.name == each["metadata"]["name"]
