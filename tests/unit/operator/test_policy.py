import pytest

from tests.unit.operator.builders import tuning_job
from tests.unit.operator.world import World, request_of


def template(**spec):
    return {"podTemplate": {"spec": spec}}


def sidecar(**fields):
    return template(containers=[{"name": "side", "image": "side:1", **fields}])


def verdict(placement, **policy):
    world = World(tuning_job(targets=[{"name": "a"} | placement]), policy=policy)
    world.reconcile()
    target = world.status.targets[0]
    assert bool(world.jobs) == (target.reason is None), "a job that is refused starts nothing"
    return target.reason and f"{target.reason}: {target.message}"


@pytest.mark.parametrize(
    ("placement", "setting", "permit"),
    [
        (sidecar(securityContext={"privileged": True}), "allowPrivileged", True),
        (sidecar(securityContext={"capabilities": {"add": ["SYS_ADMIN"]}}), "allowPrivileged", True),
        (template(initContainers=[{"name": "i", "securityContext": {"runAsUser": 0}}]), "allowPrivileged", True),
        (template(securityContext={"runAsNonRoot": False}), "allowPrivileged", True),
        (template(hostPID=True), "allowPrivileged", True),
        (
            {"podTemplate": {"metadata": {"annotations": {"container.apparmor.security.beta.kubernetes.io/x": "y"}}}},
            "allowPrivileged",
            True,
        ),
        (template(volumes=[{"name": "v", "hostPath": {"path": "/"}}]), "allowHostPaths", True),
        (template(hostNetwork=True), "allowHostNetwork", True),
        (sidecar(ports=[{"containerPort": 1, "hostPort": 80}]), "allowHostNetwork", True),
        (sidecar(lifecycle={"postStart": {"httpGet": {"host": "elsewhere", "port": 1}}}), "allowHostNetwork", True),
        ({"serviceAccountName": "reader"}, "serviceAccounts", ["read*"]),
        (template(serviceAccountName="reader"), "serviceAccounts", ["reader"]),
    ],
)
def test_only_the_chart_grants_more(placement, setting, permit):
    assert f"policy.{setting}" in verdict(placement)
    assert verdict(placement, **{setting: permit}) is None


@pytest.mark.parametrize(
    "placement",
    [
        template(serviceAccount="admin"),
        template(automountServiceAccountToken=True),
        template(nodeName="control-plane"),
        template(volumes=[{"name": "v", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}}]),
        template(containers=[{"name": "tuner", "command": ["sh"]}]),
        {"priorityClassName": "system-node-critical"},
    ],
)
def test_some_things_are_never_granted(placement):
    assert verdict(placement, allowPrivileged=True, serviceAccounts=["*"]).startswith("PolicyViolation")


def test_images_can_be_limited():
    assert verdict({"image": "ours/tuner:2"}, images=["ours/*"]) is None
    assert "policy.images" in verdict({"image": "theirs/tuner:2"}, images=["ours/*"])
    assert "policy.images" in verdict(sidecar(), images=["ours/*"])


def tuner(**fields):
    return template(containers=[{"name": "tuner", **fields}])


@pytest.mark.parametrize(
    "placement",
    [
        tuner(env=[{"name": "PYTHONPATH", "value": "/mnt/code"}]),
        tuner(env=[{"name": "LD_PRELOAD", "value": "/mnt/code.so"}]),
        tuner(envFrom=[{"configMapRef": {"name": "variables"}}]),
        tuner(volumeMounts=[{"name": "code", "mountPath": "/mnt/../opt/enginetune/lib"}]),
        sidecar(command=["python3", "-c", "pass"]),
        sidecar(lifecycle={"postStart": {"exec": {"command": ["sh"]}}}),
    ],
)
def test_where_images_are_limited_no_other_code_gets_in(placement):
    assert verdict(placement) is None
    assert "could bring in other code (policy.images)" in verdict(placement, images=["side:*"])


def test_where_images_are_limited_settings_still_get_in():
    placement = tuner(env=[{"name": "https_proxy"}], volumeMounts=[{"name": "v", "mountPath": "/mnt/certificates"}])
    assert verdict(placement, images=["ours/*"]) is None


def test_a_job_cannot_fetch_with_the_keys_that_another_was_given():
    first = World(tuning_job())
    secret = first.reconcile().actions[0].store_secret["metadata"]["name"]
    world = World(tuning_job(model={"uri": "s3://default/models/other/model.onnx", "secretRef": {"name": secret}}))
    world.reconcile()
    assert (world.jobs, world.condition("Stalled").reason) == ({}, "PolicyViolation")
    assert "holds a job's keys" in verdict(tuner(envFrom=[{"secretRef": {"name": secret}}]))


def test_a_namespace_has_limits_on_time_and_workers():
    assert "has 3 workers in all" in verdict({"workers": 3}, limits={"workers": 2})
    assert verdict({"workers": 3}, limits={"workers": 2}, namespaceLimits={"team": {"workers": 3}}) is None
    world = World(tuning_job(budget={"time": "2m"}), policy={"limits": {"budgetTime": "1m"}})
    world.reconcile()
    assert "this namespace may take 1m" in world.condition("Stalled").message


@pytest.mark.parametrize("budget", [{}, {"budget": {"trials": 60, "time": "20m"}}])
@pytest.mark.parametrize(("limit", "expected"), [("5m", "5m"), ("1h", "20m")])
def test_a_job_with_the_default_budget_gets_the_limit_if_that_is_shorter(budget, limit, expected):
    world = World(tuning_job(**budget), policy={"limits": {"budgetTime": limit}})
    assert request_of(*world.run_until_tuning()).job.spec.budget.time == expected


@pytest.mark.parametrize(
    "placement",
    [
        {"workers": 3},
        {"resources": {"limits": {"nvidia.com/gpu": 3}}},
        {"resources": {"requests": {"nvidia.com/mig-1g.10gb": 3}}},
        {"device": "cpu", "workers": 3, "resources": {"limits": {"nvidia.com/gpu": 1}}},
        sidecar(resources={"limits": {"nvidia.com/gpu": "2000m"}}),
        template(resourceClaims=[{"name": name} for name in "abc"]),
    ],
)
def test_gpus_count_however_they_are_asked_for(placement):
    assert "spec.targets[a] asks for 3 GPUs" in verdict(placement, limits={"gpus": 2})
    assert verdict(placement, limits={"gpus": 3}) is None


def test_targets_wait_for_the_gpus_of_their_own_job_and_of_others():
    targets, policy = [{"name": name, "workers": 2} for name in "ab"], {"limits": {"gpus": 3}}
    first, second = (
        World(tuning_job("a", targets=targets), policy=policy),
        World(tuning_job("b", rerun=1), policy=policy),
    )
    assert len(first.run_until_tuning()) == 2
    assert [target.reason for target in first.status.targets] == [None, "NamespaceBusy"]
    second.peers = {"a": first.job_for("a")}
    assert len(second.run_until_tuning()) == 1
    first.peers = {"b": second.job_for("gpu")}
    first.settle()
    assert first.status.phase == "Succeeded"


def test_a_job_waits_while_its_namespace_runs_as_many_as_it_may():
    first, second = (World(tuning_job(name, rerun=1), policy={"limits": {"runningJobs": 1}}) for name in "ab")
    second.peers = first.jobs
    for _ in ("prepares", "tunes"):
        first.reconcile()
        assert second.reconcile().recheck == 15
        assert (second.jobs, second.condition("Ready").reason) == ({}, "NamespaceBusy")
        first.succeed(*first.start_pods())
    second.settle()
    assert second.status.phase == "Succeeded"


def test_the_pod_that_prepares_is_checked_too():
    world = World(tuning_job(prepare=template(hostNetwork=True)))
    world.reconcile()
    assert (world.jobs, world.condition("Stalled").reason) == ({}, "PolicyViolation")


@pytest.mark.parametrize(
    "placement",
    [
        template(containers="tuner"),
        template(volumes=["scratch"]),
        template(securityContext=[]),
        sidecar(ports={"hostPort": 80}),
        template(containers=[{"name": "tuner", "resources": {"limits": 3}}]),
    ],
)
def test_a_malformed_template_is_named(placement):
    assert verdict(placement).startswith("InvalidSpec: spec.targets[a].podTemplate")
