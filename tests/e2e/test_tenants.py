"""Teams that share, lose and leave an installation. The tests of this module are chapters, and run in order."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

import enginetune
from enginetune.api.errors import StoreFullError, UnsuitableStoreError
from enginetune.store.objects import Store
from tests import engines
from tests.classifier import write_classifier
from tests.e2e import release, serving
from tests.e2e.jobs import assert_each_trial_once, condition, cpu, source, submit, team
from tests.e2e.kube import apply, get, helm, kubectl, manifest, port_forward, secret_data, try_kubectl, until
from tests.e2e.release import CHART, READER, STORE, SYSTEM, bundled_store, root_of, store_keys
from tests.prometheus import samples

TEMPLATE = {
    "model": source("s3://enginetune/sources/ranker.onnx"),
    "targets": [cpu()],
    "budget": {"trials": 1, "time": "15s"},
    "search": {"backends": ["onnxruntime"]},
}
QUICK = {"trials": 1, "time": "15s"}


def run(*arguments, kubeconfig=None):
    answer = engines.enginetune(*arguments, "--kubeconfig", kubeconfig or os.environ["E2E_KUBECONFIG"])
    assert answer.status == 0, answer.err
    return answer


def tune_ranker(namespace):
    model = manifest("TunedModel", "ranker", namespace, spec={"template": TEMPLATE})
    apply(model | {"apiVersion": "enginetune.dev/v1alpha1"})


def tuned(namespace):
    """The target's status of the TunedModel's job, once that has succeeded."""
    (job,) = until(
        lambda: [j for j in get("-n", namespace, "tuningjobs") if j["status"].get("completionTime")], "a job"
    )
    assert job["status"]["phase"] == "Succeeded", job["status"]
    return job["status"]["targets"][0]


def engines_of(namespace, *marks):
    selector = ",".join([f"enginetune.dev/namespace={namespace}", *marks])
    return [engine["metadata"]["name"] for engine in get("engines", "-l", selector)]


def job_keys(namespace):
    names = (each["metadata"]["name"] for each in get("-n", namespace, "secrets"))
    return secret_data(namespace, next(name for name in names if name.endswith("-store")))


def through(url, keys, uri="s3://enginetune"):
    return Store(uri, variables=keys | {"AWS_ENDPOINT": url})


def gateway():
    return port_forward(SYSTEM, "service/enginetune-store", 8333)


@pytest.fixture(scope="module")
def first(namespace, tmp_path_factory):
    with bundled_store() as store:
        store.put("sources/ranker.onnx", write_classifier(tmp_path_factory.mktemp("ranker") / "ranker.onnx", 1))
    tune_ranker(namespace)
    yield tuned(namespace)["best"]
    kubectl("-n", namespace, "delete", "tunedmodels", "--all")


@pytest.fixture(scope="module")
def modest():
    return submit(team("modest"), "theirs", budget=QUICK)


def test_a_team_that_fills_its_quota_stops_nobody_and_gets_its_space_back(modest):
    namespace = team("greedy")
    job = submit(namespace, "late", budget=QUICK, prepare={"nodeSelector": {"accelerator": "none-such"}})
    job.wait_for_reason("Unschedulable")
    with gateway() as url:
        store = through(url, job_keys(namespace), f"s3://enginetune/{root_of(namespace)}".rstrip("/"))

        def fill(size):
            for number in itertools.count():
                store.put(f"models/greedy/{size}/{number}", os.urandom(size))

        for size in (6 * 2**20, 2**19, 2**14, 1):
            with pytest.raises(StoreFullError, match=r"greedy has used .* of its quota of 24\.0 MiB"):
                fill(size)
        job.patch(prepare=None)
        assert "store.bundled.quota" in condition(job.wait_for_reason("StoreFull"), "Ready")["message"]
        job.patch(suspend=True)
        modest.wait_for_phase("Succeeded")
        (pod,) = get("-n", SYSTEM, "pods", "-l", STORE)
        text = kubectl("get", "--raw", f"/api/v1/namespaces/{SYSTEM}/pods/{pod['metadata']['name']}:9090/proxy/metrics")
        tenant = root_of(namespace).split("/")[1]
        assert samples(text, "enginetune_store_tenant_used_bytes", tenant=tenant) == [pytest.approx(24 * 2**20, 0.01)]
        store.delete(*store.sizes("models/greedy"))
        store.put("models/greedy/again", os.urandom(20 * 2**20))
    kubectl("delete", "namespace", namespace, "--wait=false")


def test_a_team_gets_its_results_with_rights_in_its_namespace_alone(first, namespace, modest, tmp_path):
    def kubeconfig_in(name):
        kubectl("-n", name, "create", "serviceaccount", "member")
        kubectl("-n", name, "create", "rolebinding", "member", "--clusterrole=edit", f"--serviceaccount={name}:member")
        config = yaml.safe_load(kubectl("config", "view", "--flatten", "--minify"))
        config["users"][0]["user"] = {"token": kubectl("-n", name, "create", "token", "member").strip()}
        (tmp_path / name).write_text(json.dumps(config))
        return tmp_path / name

    theirs, member = modest.wait_for_phase("Succeeded")["targets"][0]["best"], kubeconfig_in("modest")
    run("report", "theirs", "-n", "modest", "-o", tmp_path / "report.html", kubeconfig=member)
    assert theirs["engine"] in (tmp_path / "report.html").read_text()
    assert "1 trial" in run("study", "export", "theirs", tmp_path / "trials.log", "-n", "modest", kubeconfig=member).out
    run("catalog", "pull", theirs["engine"], tmp_path / "theirs", "-n", "modest", kubeconfig=member)
    enginetune.load(tmp_path / "theirs", digest=theirs["digest"]).close()
    refused = engines.enginetune("catalog", "pull", "ranker", tmp_path / "x", "-n", namespace, "--kubeconfig", member)
    assert (refused.status, "forbidden" in refused.err) == (1, True)

    run("catalog", "pull", "ranker", tmp_path / "ours", "-n", namespace, kubeconfig=kubeconfig_in(namespace))
    enginetune.load(tmp_path / "ours", digest=first["digest"]).close()


def test_rendering_again_and_rotating_the_keys_disturb_no_job_and_no_server(namespace, first, modest):
    # It cannot end before the test lets it.
    search = {"batchSizes": list(range(1, 33)), "concurrency": list(range(1, 17)), "precisions": ["fp32"]}
    endless = {"objective": {"goal": "throughput"}, "search": search, "budget": {"trials": 1000, "time": "1h"}}
    job = submit(modest.namespace, "long", **endless)
    serving.start_teams_server(namespace, "ranker")
    job.wait(lambda status: status["summary"]["trials"], "a trial")
    root, reader, (worker,) = store_keys(), secret_data(namespace, READER), job.workers()
    record = f"{first['uri'].removeprefix('s3://enginetune/')}/engine.json"

    def own_pods():
        return {pod["metadata"]["uid"] for pod in get("-n", SYSTEM, "pods", "-l", "app.kubernetes.io/name=enginetune")}

    with serving.traffic(namespace) as serves:
        before = own_pods()
        for _ in range(2):
            command = ["template", "enginetune", CHART, "-n", SYSTEM, "--skip-tests", "--values", "-"]
            kubectl("apply", "-f", "-", stdin=helm(*command, stdin=json.dumps(release.VALUES)).stdout)
        assert (store_keys(), own_pods()) == (root, before)

        holders = run("catalog", "rotate-keys", "--json").json["withOldKeys"]
        assert {f"pod {namespace}/server", f"job modest/{worker['metadata']['labels']['job-name']}"} <= set(holders)
        trials = job.read()["status"]["summary"]["trials"]
        job.wait(lambda status: status["summary"]["trials"] > trials + 1, "more trials")
        assert serves(first["engine"])
    assert [(pod["metadata"]["uid"], pod["status"]["phase"]) for pod in job.workers()] == [
        (worker["metadata"]["uid"], "Running")
    ]
    until(lambda: secret_data(namespace, READER) != reader, "new keys for servers")
    with gateway() as url:
        assert through(url, reader).get(record)
        with pytest.raises(UnsuitableStoreError):
            through(url, root).get(record)

    early = engines.enginetune("catalog", "rotate-keys", "--finish", "--kubeconfig", os.environ["E2E_KUBECONFIG"])
    assert f"pod {namespace}/server" in " ".join(early.err.split())
    job.delete()
    kubectl("-n", namespace, "delete", "pod", "server")
    run("catalog", "rotate-keys", "--finish", "--force")
    with gateway() as url:
        assert through(url, secret_data(namespace, READER)).get(record)
        with pytest.raises(UnsuitableStoreError, match="rotated"):
            through(url, reader).get(record)


def test_a_restore_after_losing_the_disk_tunes_nothing_again(namespace, first, tmp_path):
    if not (disk := Path(release.NODE_FOLDER, "e2e-store")).is_dir():
        pytest.skip("needs the node's disk")
    run("catalog", "backup", tmp_path / "backup")
    states = {engine["metadata"]["name"]: engine["metadata"]["labels"] for engine in get("engines")}
    kubectl("-n", namespace, "delete", "tunedmodel", "ranker", "--cascade=foreground")
    kubectl("delete", "engines", "--all")
    release.scale("store", STORE, 0)
    for path in disk.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    release.scale("store", STORE, 1)
    with bundled_store() as store:
        assert not store.get("sources/ranker.onnx")

    assert run("catalog", "restore", tmp_path / "backup", "--json").json["engines"] == len(states)
    assert {engine["metadata"]["name"]: engine["metadata"]["labels"] for engine in get("engines")} == states
    team(namespace)  # Its keys to the sources are the store's own, which were rotated.
    kubectl("apply", "-f", tmp_path / "backup/jobs.json")
    target = tuned(namespace)
    assert (target["best"]["engine"], bool(target["reusedFrom"])) == (first["engine"], True)
    assert not get("-n", namespace, "pods", "-l", "enginetune.dev/stage=tune")
    assert_each_trial_once(target | {"trials": {"completed": 1}})
    assert run("catalog", "restore", tmp_path / "backup", "--json").json["engines"] == 0


def test_a_namespace_of_an_old_name_starts_empty_until_it_adopts(namespace, first, tmp_path):
    old_root, old_keys = root_of(namespace), job_keys(namespace)
    kubectl("delete", "namespace", namespace)
    tune_ranker(team(namespace))
    until(lambda: first["engine"] not in engines_of(namespace), "the old Engine to be set aside")
    new, new_root = tuned(namespace), root_of(namespace)
    assert not new.keys() & {"reusedFrom", "comparison"}
    assert [each["name"] for each in run("catalog", "list", "-n", namespace, "--json").json] == [new["best"]["engine"]]
    with bundled_store() as root, gateway() as url:
        old, own = (list(root.sizes(folder.rstrip("/"))) for folder in (old_root, new_root))
        assert any("/prepared/" in key for key in old)
        pairs = [(job_keys(namespace), old), (secret_data(namespace, READER), old), (old_keys, own)]
        for keys, others in pairs:
            for key in others:
                with pytest.raises(UnsuitableStoreError, match="reaches only"):
                    through(url, keys).get(key)

    run("catalog", "adopt", namespace)
    until(lambda: engines_of(namespace, "enginetune.dev/current") == [first["engine"]], "the old Engine to return")
    until(lambda: root_of(namespace, by_secret=True) == old_root, "the old tenant's keys for servers")
    assert run("catalog", "pull", "ranker", tmp_path, "-n", namespace, "--json").json["digest"] == first["digest"]

    shown = run("catalog", "purge", namespace, "--dry-run", "--json").json["removed"]
    assert [each["name"] for each in shown if each["kind"] == "engine"] == [new["best"]["engine"]]
    assert run("catalog", "purge", namespace, "--yes", "--json").json["removed"] == shown
    assert try_kubectl("get", "engine", new["best"]["engine"]).returncode
    with bundled_store() as root:
        assert not root.sizes(new_root.rstrip("/"))
        assert set(old) <= root.sizes(old_root.rstrip("/")).keys()
    living = engines.enginetune("catalog", "purge", namespace, "--yes", "--kubeconfig", os.environ["E2E_KUBECONFIG"])
    assert (living.status, engines_of(namespace)) == (2, [first["engine"]])
