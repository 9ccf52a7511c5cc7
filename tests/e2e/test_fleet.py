"""A team with a TunedModel, among other teams. The tests of this module are chapters, and run in order."""

import json
import shutil
import subprocess

import pytest

from enginetune.api.errors import UnsuitableStoreError
from enginetune.store.objects import Store
from tests.classifier import write_classifier
from tests.e2e import release, serving
from tests.e2e.jobs import TINY_MODEL, condition, jobs_made, submit, team
from tests.e2e.kube import apply, get, kubectl, manifest, port_forward, secret_data, try_kubectl, until
from tests.e2e.release import READER, SYSTEM, TUNER_IMAGE, bundled_store, restart_operator, root_of

SIX_LINES = """\
apiVersion: enginetune.dev/v1alpha1
kind: TunedModel
metadata: {name: ranker}
spec:
  template: {model: {uri: "s3://enginetune/sources/ranker.onnx", secretRef: {name: sources}},
    targets: [{name: cpu, device: cpu}], budget: {trials: 1, time: 15s}, search: {backends: [onnxruntime]}}
"""


def upload(folder, depth):
    with bundled_store() as store:
        store.put("sources/ranker.onnx", write_classifier(folder / "ranker.onnx", depth))


def patch(namespace, **spec):
    kubectl("-n", namespace, "patch", "tunedmodel", "ranker", "--type=merge", "-p", json.dumps({"spec": spec}))


def ready(namespace, holds=lambda target: True):
    """The target of the TunedModel, once that is Ready and `holds` is true of it."""

    def look():
        model = get("-n", namespace, "tunedmodel", "ranker")
        status = model["status"]
        is_seen = status["observedGeneration"] == model["metadata"]["generation"]
        assert not (is_seen and condition(status, "Stalled")["status"] == "True"), status
        is_ready = is_seen and condition(status, "Ready")["status"] == "True"
        return is_ready and holds(status["targets"][0]) and status["targets"][0]

    return until(look, "the TunedModel")


@pytest.fixture(scope="module")
def first(namespace, tmp_path_factory):
    upload(tmp_path_factory.mktemp("ranker"), depth=48)
    kubectl("-n", namespace, "apply", "-f", "-", stdin=SIX_LINES)
    yield ready(namespace)
    kubectl("-n", namespace, "delete", "tunedmodels", "--all")


@pytest.fixture(scope="module")
def rival():
    """Another team's job, with its files in the store."""
    return submit(team("rival"), "theirs", budget={"trials": 1, "time": "15s"})


def test_six_lines_become_ready_and_show_what_the_engine_costs(namespace, rival, first):
    assert kubectl("-n", namespace, "get", "tunedmodels", "--no-headers").split()[:2] == ["ranker", "True"]
    engine = until(
        lambda: "cost-per-million" in (text := kubectl("get", "engine", first["current"], "-o=json")) and text, "a cost"
    )
    cost = json.loads(engine)["metadata"]["labels"]["enginetune.dev/cost-per-million"]
    assert float(cost) == pytest.approx(1000 / first["engine"]["throughput"], rel=0.01)
    assert cost in kubectl("get", "engine", first["current"]).split()


def test_a_teams_server_follows_new_weights_and_a_pin_without_a_failed_request(namespace, first, tmp_path):
    serving.start_teams_server(namespace, "ranker")
    with serving.traffic(namespace) as serves:
        assert serves(first["current"])
        upload(tmp_path, depth=0)
        patch(namespace, checkInterval="2s")
        until(lambda: len(jobs_made(namespace)) == 2, "a job for the new weights")
        patch(namespace, checkInterval="24h")
        restart_operator()
        second = ready(namespace, lambda target: target["current"] != first["current"])
        until(lambda: serves(second["current"]), "the server to follow")
        patch(namespace, pinnedVersion=first["engine"]["model"]["digest"][:20])
        until(lambda: serves(first["current"]) and not serves(second["current"]), "the server to follow the pin")
    patch(namespace, pinnedVersion=None)
    ready(namespace, lambda target: target["current"] == second["current"])
    assert jobs_made(namespace) == ["ranker-cpu"] * 2
    kubectl("-n", namespace, "delete", "pod", "server", "--wait=false")


def test_no_key_or_right_of_one_team_reaches_anothers_data(namespace, first, rival):
    rival.wait_for_phase("Succeeded")
    handed = [
        each["metadata"]["name"] for each in get("-n", namespace, "secrets") if "-store" in each["metadata"]["name"]
    ]
    assert READER in handed
    assert len(handed) > 1
    with bundled_store() as root, port_forward(SYSTEM, "service/enginetune-store", 8333) as url:
        before = root.sizes(root_of("rival").rstrip("/"))
        theirs = {key.split("/")[2]: key for key in before}
        assert theirs.keys() >= {"engines", "hints", "jobs", "models"}
        for name in handed:
            store = Store(root.uri, variables=secret_data(namespace, name) | {"AWS_ENDPOINT": url})
            own = f"{root_of(namespace)}engines/{namespace}/{first['current']}/engine.json"
            assert store.get(own)
            attempts = [(store.sizes, ""), *[(store.put, own, b""), (store.delete, own)] * (name == READER)]
            for key in theirs.values():
                attempts += [
                    (store.get, key),
                    (store.put, key, b""),
                    (store.delete, key),
                    (store.sizes, key.rpartition("/")[0]),
                ]
            for call, *arguments in attempts:
                with pytest.raises(UnsuitableStoreError, match="refused"):
                    call(*arguments)
        assert before.items() <= root.sizes().items()

    kubectl("-n", namespace, "create", "rolebinding", "team", "--clusterrole=admin", "--user=member")
    until(lambda: not try_kubectl("--as=member", "-n", namespace, "get", "tunedmodels").returncode, "the role")
    for where in (["engines"], ["-n", "rival", "tuningjobs"], ["-n", "rival", "secrets"], ["-n", SYSTEM, "secrets"]):
        assert "Forbidden" in try_kubectl("--as=member", "get", *where).stderr


def test_the_stores_pod_listens_only_for_s3_and_metrics():
    script = "cat /proc/net/tcp /proc/net/tcp6 || true"
    table = kubectl("-n", SYSTEM, "exec", "deployment/enginetune-store", "-c", "gateway", "--", "sh", "-c", script)
    listening = [row[1].split(":") for row in map(str.split, table.splitlines()) if row[3] == "0A"]
    loopback = ("0100007F", "0" * 24 + "01000000")
    assert {int(port, 16) for address, port in listening if address not in loopback} == {8333, 9090}
    assert 18334 in {int(port, 16) for _, port in listening}


def test_each_gpu_type_gets_one_job_and_keeps_it_while_its_nodes_are_away():
    namespace = team("mixed")
    template = {"model": {"uri": TINY_MODEL}, "prepare": {"nodeSelector": {"accelerator": "none-such"}}}
    model = manifest("TunedModel", "tiny", namespace, spec={"template": template})
    apply(model | {"apiVersion": "enginetune.dev/v1alpha1"})

    def jobs():
        return {job["spec"]["targets"][0]["name"]: job["metadata"]["uid"] for job in get("-n", namespace, "tuningjobs")}

    def join(name, labels):
        apply(manifest("Node", name, labels=labels | {"e2e": "without-kubelet"}))

    until(lambda: "NoGpuNode" in kubectl("-n", namespace, "get", "tunedmodels"), "the reason")
    for name in ("l4-a", "l4-b"):
        join(name, {"cloud.google.com/gke-accelerator": "nvidia-l4"})
    before = until(jobs, "a job")
    kubectl("delete", "nodes", "-l", "e2e=without-kubelet")
    restart_operator()
    join("a100", {"nvidia.com/gpu.product": "A100", "nvidia.com/mig-1g.5gb.count": "7"})
    after = until(lambda: len(found := jobs()) > 1 and found, "a job for the new type")
    assert (after.keys(), after["nvidia-l4"]) == ({"nvidia-l4", "a100-1g-5gb"}, before["nvidia-l4"])
    kubectl("delete", "nodes", "-l", "e2e=without-kubelet")
    kubectl("delete", "namespace", namespace, "--wait=false")


@pytest.mark.skipif(not shutil.which("ctr"), reason="needs the node's containerd")
def test_a_new_image_tunes_once_more(namespace, first):
    before, image = ready(namespace), TUNER_IMAGE.replace(":e2e", ":next")
    subprocess.run(["ctr", "images", "tag", TUNER_IMAGE, image], check=True)
    release.upgrade("--set", f"tuner.cpu.image={image}")
    after = ready(namespace, lambda target: target["job"] != before["job"])
    (job,) = get("-n", namespace, "tuningjobs")
    assert job["status"]["targets"][0]["comparison"]["against"] == before["current"]
    assert (job["metadata"]["name"], jobs_made(namespace)) == (after["job"], ["ranker-cpu"] * 3)
