"""Upgrading and removing the chart. These run last, in order."""

import json

import pytest

from tests.e2e import release
from tests.e2e.jobs import submit, team
from tests.e2e.kube import PATIENCE, apply, get, helm, kubectl, manifest, secret_data, try_kubectl, until
from tests.e2e.release import CHART, SYSTEM, bundled_store, restricted_namespace, store_keys

NOWHERE = {"nodeSelector": {"accelerator": "none-such"}}


@pytest.mark.parametrize("value", ["policy.allowPriviliged=true", "tuner.retries=-1", "store.uri=/mnt/store"])
def test_a_wrong_value_is_refused(value):
    answer = helm("template", CHART, "--set", value, check=False)
    assert "don't meet the specifications of the schema" in answer.stderr


def test_helm_test_runs_the_doctor_under_the_restricted_level():
    answer = helm("test", "enginetune", "-n", SYSTEM, "--logs", f"--timeout={PATIENCE}s", check=False)
    kubectl("-n", SYSTEM, "delete", "pod", "enginetune-doctor", "--ignore-not-found")
    assert answer.returncode == 0, answer.stdout + answer.stderr
    passed = {line.split()[1] for line in answer.stdout.splitlines() if line.startswith("passed ")}
    assert passed == {"store", "onnxruntime", "openvino", "tuning"}


def test_an_upgrade_to_named_namespaces_keeps_the_keys_and_serves_only_those(namespace):
    keys, other = store_keys(), team("unwatched")
    release.upgrade("--set", f"watchNamespaces={{{namespace}}}")
    assert store_keys() == keys

    ignored = submit(other, "ignored", prepare=NOWHERE)
    submit(namespace, "served", prepare=NOWHERE).wait_for_reason("Unschedulable")
    assert ignored.read()["status"] == {"observedGeneration": 0}
    account = f"system:serviceaccount:{SYSTEM}:enginetune-operator"
    assert try_kubectl("auth", "can-i", "--as", account, "-n", other, "list", "pods").stdout.startswith("no")


def test_a_bucket_of_the_users_own_gets_a_gateway_and_its_keys_stay_where_they_are():
    """The first installation's store stands for the bucket."""
    apply(manifest("Secret", "bucket", restricted_namespace("second"), stringData=store_keys()))
    store = {"uri": "s3://enginetune/outer", "existingSecret": "bucket", "gatewayReplicas": 1}
    values = {key: release.VALUES[key] for key in ("image", "tuner")} | {"store": store}
    job = submit(team("guest"), "behind", budget={"trials": 1, "time": "15s"})
    flags = ["-n", "second", "--set=watchNamespaces={guest}", "--values=-", "--wait"]
    helm("install", "enginetune", CHART, *flags, stdin=json.dumps(values))
    best = job.wait_for_phase("Succeeded")["targets"][0]["best"]
    assert best["uri"] == f"s3://enginetune/outer/engines/guest/{best['engine']}"
    handed = {each["metadata"]["name"] for each in get("-n", "guest", "secrets")} - {"sources"}
    assert {secret_data("guest", name)["AWS_ACCESS_KEY_ID"] for name in handed} == {"guest.read", "guest.write"}
    with bundled_store() as root:
        assert (bool(root.sizes("outer/tenants/guest/hints")), root.sizes("outer/hints")) == (True, {})
    helm("uninstall", "enginetune", "-n", "second")


def test_uninstalling_blocks_nothing_and_deletes_no_engine(namespace):
    def lasting(store):
        return {key: size for key, size in store.sizes().items() if {"engines", "sources"} & set(key.split("/"))}

    engines = get("engines")
    with bundled_store() as store:
        objects = lasting(store)
    helm("uninstall", "enginetune", "-n", SYSTEM)
    until(lambda: not get("-n", SYSTEM, "pods", "-l", "app.kubernetes.io/name=enginetune"), "the pods to go")
    kubectl("delete", "namespace", namespace, "--wait=false")
    assert get("engines") == engines
    kubectl("wait", "--for=delete", f"namespace/{namespace}", f"--timeout={PATIENCE}s")

    release.upgrade()
    with bundled_store() as store:
        assert lasting(store) == objects
        for engine in engines:
            assert store.get(f"{engine['spec']['uri'].removeprefix(store.uri + '/')}/engine.json")
