import re

import pytest

from enginetune_operator.tuningjob.observed import Pod, StartJob
from tests.unit.operator.builders import tuning_job
from tests.unit.operator.world import World, request_of


def pod_of(target=None, chart=None, **spec):
    world = World(tuning_job(targets=[{"name": "a"} | (target or {})], **spec), **(chart or {}))
    (pod,) = world.run_until_tuning()
    return pod


def secrets_of(template):
    return {source["prefix"]: source["secretRef"]["name"] for source in template["spec"]["containers"][0]["envFrom"]}


@pytest.mark.parametrize(
    ("target", "limits"),
    [
        ({}, {"nvidia.com/gpu": "1"}),
        ({"resources": {"limits": {"cpu": 0.5}}}, {"cpu": "0.5", "nvidia.com/gpu": "1"}),
        ({"resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}}}, {"nvidia.com/mig-1g.10gb": "1"}),
        ({"resources": {"requests": {"nvidia.com/gpu": 2}}}, {"nvidia.com/gpu": "2"}),
        ({"device": "cpu"}, {}),
    ],
)
def test_what_a_worker_asks_for(target, limits):
    assert pod_of(target)["spec"]["containers"][0].get("resources", {}).get("limits", {}) == limits


def test_a_job_adds_to_the_defaults_of_the_chart():
    defaults = {
        "nodeSelector": {"pool": "ml", "zone": "a"},
        "tolerations": [{"key": "one"}],
        "resources": {"requests": {"memory": "8Gi"}},
        "imagePullSecrets": [{"name": "ours"}],
        "runtimeClassName": "nvidia",
    }
    target = {
        "device": "cpu",
        "nodeSelector": {"zone": "b"},
        "tolerations": [{"key": "two"}],
        "resources": {"limits": {"memory": "1Gi"}},
        "priorityClassName": "low",
        "podTemplate": {"spec": {"volumes": [{"name": "scratch", "emptyDir": {"medium": "Memory"}}]}},
    }
    spec = pod_of(target, {"pods": {"all": defaults}})["spec"]
    assert spec["nodeSelector"] == {"pool": "ml", "zone": "b"}
    assert spec["tolerations"] == [{"key": "one"}, {"key": "two"}]
    assert spec["containers"][0]["resources"] == {"limits": {"memory": "1Gi"}}
    assert (spec["runtimeClassName"], spec["priorityClassName"]) == ("nvidia", "low")
    assert spec["imagePullSecrets"] == [{"name": "ours"}]
    assert spec["volumes"][0] == {"name": "scratch", "emptyDir": {"medium": "Memory"}}


def test_every_container_has_a_read_only_root_and_the_pod_no_token():
    spec = pod_of({"podTemplate": {"spec": {"containers": [{"name": "log", "image": "log:1"}]}}})["spec"]
    containers = spec["containers"] + spec["initContainers"]
    assert [container["securityContext"]["readOnlyRootFilesystem"] for container in containers] == [True, True]
    assert spec["automountServiceAccountToken"] is False


def test_a_job_cannot_borrow_the_rights_of_a_sidecar_of_the_chart():
    trusted = {"name": "agent", "image": "agent:1", "securityContext": {"privileged": True}}
    chart = {"pods": {"all": {"podTemplate": {"spec": {"containers": [trusted]}}}}}
    pod = pod_of({"podTemplate": {"spec": {"containers": [{"name": "agent", "image": "mine:1"}]}}}, chart)
    (sidecar,) = pod["spec"]["initContainers"]
    assert "privileged" not in sidecar["securityContext"]


def test_a_template_cannot_pose_as_another_job():
    pod = pod_of({"podTemplate": {"metadata": {"labels": {"enginetune.dev/job-uid": "other", "team": "x"}}}})
    assert {"enginetune.dev/job-uid": "job-uid", "team": "x"}.items() <= pod["metadata"]["labels"].items()


def test_the_request_holds_nothing_for_kubernetes_to_expand():
    uri = "s3://models/$(ENGINETUNE_STORE_AWS_SECRET_ACCESS_KEY)\\$$.onnx"
    pod = pod_of(model={"uri": uri})
    assert "$" not in pod["spec"]["containers"][0]["env"][0]["value"]
    assert request_of(pod).job.spec.model.uri == uri
    assert request_of(pod).job.spec.targets[0].image == "tuner-gpu:1"


def test_only_the_pod_that_prepares_sees_the_sources():
    model, samples = {"uri": "s3://a/m.onnx", "secretRef": {"name": "hub"}}, {"uri": "pvc://data/s.npz"}
    world = World(tuning_job(model=model, inputs={"samples": samples}))
    (worker,) = world.run_until_tuning()
    prepare = world.job_for(None)["spec"]["template"]
    assert secrets_of(prepare)["ENGINETUNE_MODEL_"] == secrets_of(prepare)["ENGINETUNE_SAMPLES_"] == "hub"
    assert list(secrets_of(worker)) == ["ENGINETUNE_STORE_"]
    assert "/mnt/claims/data" in str(prepare["spec"]["containers"][0]["volumeMounts"])
    assert "persistentVolumeClaim" not in str(worker["spec"]["volumes"])


def test_a_job_with_its_own_storage_never_gets_the_default_keys():
    (start,) = World(tuning_job(storage={"uri": "s3://theirs"})).reconcile().actions
    assert isinstance(start, StartJob)
    assert (start.store_secret, secrets_of(start.job["spec"]["template"])) == (None, {})


def test_the_longest_names_still_make_valid_ones():
    world = World(tuning_job("a.b-" * 60 + "c", targets=[{"name": "t" * 32, "workers": 64}]))
    world.run_until_tuning()
    for name, job in world.jobs.items():
        for text in (f"{name}-63", *job["metadata"]["labels"].values()):
            assert re.fullmatch(r"[a-z0-9]([-a-z0-9.]{0,61}[a-z0-9])?", text)
        assert "." not in name


def test_a_namespace_can_have_a_store_of_its_own():
    pod = pod_of(chart={"namespaceStores": {"team": {"uri": "s3://theirs", "secretRef": {"name": "keys"}}}})
    assert (request_of(pod).store, secrets_of(pod)) == ("s3://theirs", {"ENGINETUNE_STORE_": "keys"})


def test_every_edit_of_a_job_uses_one_secret():
    world, names = World(tuning_job()), set()
    for seed in range(3):
        world.edit(search={"seed": seed})
        world.settle()
        names.add(secrets_of(world.job_for("gpu")["spec"]["template"])["ENGINETUNE_STORE_"])
    assert len(names) == 1


def test_a_claimed_gpu_stays_when_resources_are_set_and_its_time_counts():
    claims = {"podTemplate": {"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "one"}]}}}
    pod = pod_of({"resources": {"limits": {"memory": "8Gi"}}}, {"pods": {"cuda": claims | {"image": "tuner-gpu:1"}}})
    assert pod["spec"]["containers"][0]["resources"] == {"claims": [{"name": "gpu"}], "limits": {"memory": "8Gi"}}
    assert Pod.of(pod).gpus == 1


def test_kueue_may_admit_some_of_the_workers():
    document = tuning_job(targets=[{"name": "a", "workers": 4}])
    document["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "research"}
    world = World(document)
    world.run_until_tuning()
    assert world.job_for("a")["metadata"]["annotations"]["kueue.x-k8s.io/job-min-parallelism"] == "1"


@pytest.mark.parametrize(
    ("uri", "exports"),
    [("hf://a/b", True), ("models:/a@b", True), ("s3://a/m.pt2", True), ("https://a/m.ONNX?key=1", False)],
)
def test_only_a_model_that_may_need_it_gets_the_image_with_pytorch(uri, exports):
    (start,) = World(tuning_job(model={"uri": uri}), exportImage="export:1").reconcile().actions
    assert (start.job["spec"]["template"]["spec"]["containers"][0]["image"] == "export:1") is exports
