"""`helm upgrade` from the released chart and images, under finished, suspended and running jobs: make e2e-upgrade"""

import json
import os
import subprocess
from pathlib import Path

import pytest

import enginetune
from enginetune.api.errors import UnsuitableStoreError
from enginetune.store.objects import Store
from enginetune.tuning.search.study import last_run
from tests.e2e import release
from tests.e2e.jobs import assert_each_trial_once, cpu, submit, team
from tests.e2e.kube import get, helm, kubectl, secret_data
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
    namespace = team("early")

    def start(name, trials):
        return submit(namespace, name, budget={"trials": trials, "time": "4m"}, targets=[cpu(name)])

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
    running = start("running", 60)
    running.wait(completed, "a trial")
    (worker,), (engine,), keys = running.workers(), finished.engines(), store_keys()
    with bundled_store() as store:
        stored = {key: store.get(key) for key in store.sizes() if key.startswith("engines/") or "/studies/" in key}
        (study,) = {key.rpartition("/")[0] for key in stored if key.startswith(f"jobs/{namespace}/paused/")}
        paused_trials = {trial.seconds for trial in last_run(store, study)[2]}

    upgrade_as_the_docs_say()
    assert "completionTime" not in running.read()["status"], "the job was to run through the upgrade"
    paused.patch(suspend=False)
    jobs = [running, paused, start("fresh", 2), submit(team("reborn"), "finished", budget={"trials": 1, "time": "30s"})]
    targets = [job.wait_for_phase("Succeeded")["targets"][0] for job in jobs]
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
