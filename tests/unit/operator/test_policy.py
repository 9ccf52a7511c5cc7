import pytest

from tests.unit.operator.builders import tuning_job
from tests.unit.operator.world import World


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
