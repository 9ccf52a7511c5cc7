"""Every manifest that the chart renders, and every one in the examples, fits its schema."""

import json
import re
import subprocess
from pathlib import Path

import kubernetes_validate
import pydantic
import pytest
import yaml

from enginetune_operator.settings import Settings
from tests.s3 import program
from tests.schemas import KUBERNETES, validate
from tests.unit.monitoring.test_chart import CHART, ON, rendered
from tests.unit.operator.builders import tuning_job
from tests.unit.operator.world import World

EXAMPLES = Path(__file__).parents[2] / "examples"
PLACED = {"nodeSelector": {"pool": "a"}, "tolerations": [{"key": "sku", "value": "gpu", "effect": "NoSchedule"}]}
MONITORED = dict.fromkeys(("serviceMonitor", "podMonitor", "annotations", "alerts", "dashboard"), ON)
VALUES = {
    "defaults": {},
    "everything on": {
        "image": {"pullSecrets": [{"name": "registry"}]},
        "watchNamespaces": ["a", "b"],
        "operator": PLACED | {"priorityClassName": "high", "podAnnotations": {"team": "ml"}},
        "tuner": {
            "cuda": PLACED | {"runtimeClassName": "nvidia", "resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}}}
        },
        "store": {
            "bundled": PLACED | {"storageClassName": "fast", "networkPolicy": {"extraFrom": [{"podSelector": {}}]}}
        },
        "retention": {"firstRelease": True},
        "push": {
            "uri": "oci://registry.example.com/a",
            "existingSecret": "login",
            "plainHttp": True,
            "base": "oci://b/c",
        },
        "upkeep": {"serviceAccountAnnotations": {"role": "a"}},
        "monitoring": MONITORED | {"labels": {"release": "prom"}},
        "rbac": {"catalogReaders": [{"kind": "Group", "name": "ml", "apiGroup": "rbac.authorization.k8s.io"}]},
    },
    "a bucket with keys": {"store": {"uri": "s3://bucket", "existingSecret": "keys"}, "monitoring": MONITORED},
    "everything off": {"store": {"uri": "gs://bucket"}, "retention": {"enabled": False}, "rbac": {"aggregate": False}},
}


@pytest.mark.parametrize(
    ("name", "kubernetes"), [*((name, KUBERNETES[-1]) for name in VALUES), ("everything on", KUBERNETES[0])]
)
def test_what_the_chart_renders(name, kubernetes):
    for manifest in rendered(**VALUES[name]).values():
        validate(manifest, kubernetes)


@pytest.mark.parametrize(
    ("values", "is_pruned"),
    [
        ({}, True),
        ({"store": {"uri": "s3://bucket"}}, False),
        ({"store": {"uri": "s3://bucket"}, "retention": {"pruneStoreUri": True}}, True),
    ],
)
def test_a_bucket_of_the_users_own_is_pruned_only_on_request(values, is_pruned):
    assert ("CronJob" in {manifest["kind"] for manifest in rendered(**values).values()}) == is_pruned


@pytest.mark.parametrize("name", VALUES)
def test_two_renders_are_equal_and_hold_no_keys(name):
    assert rendered(**VALUES[name]) == (objects := rendered(**VALUES[name]))
    assert "Secret" not in {kind for kind, _ in objects}


def settings_in(objects):
    return Settings.model_validate(yaml.safe_load(objects["ConfigMap", "enginetune"]["data"]["settings.yaml"]))


@pytest.mark.parametrize(
    ("values", "apis", "user"),
    [
        ({}, [], 65532),
        ({}, ["security.openshift.io/v1"], None),
        ({"userId": "cluster"}, [], None),
        ({"userId": 1000730000}, ["security.openshift.io/v1"], 1000730000),
    ],
)
def test_every_pod_has_the_user_and_the_group_for_its_volumes_or_leaves_them_to_the_cluster(values, apis, user):
    objects, world = rendered(*(f"--api-versions={api}" for api in apis), **values), World(tuning_job())
    world.settings = settings_in(objects)
    contexts = re.findall(r'"securityContext": (\{[^{]*"runAsNonRoot".*?\}\})', json.dumps([*objects.values()]))
    contexts = [*map(json.loads, contexts), world.run_until_tuning()[0]["spec"]["securityContext"]]
    assert len(contexts) == 5
    assert {each.get(name) for each in contexts for name in ("runAsUser", "runAsGroup", "fsGroup")} == {user}


def test_a_buckets_keys_reach_several_namespaces_only_on_request():
    def has_gateway(watched=(), **store):
        objects = rendered(store={"existingSecret": "keys"} | store, watchNamespaces=watched)
        assert bool(settings_in(objects).gateway) == (("Deployment", "enginetune-gateway") in objects)
        return bool(settings_in(objects).gateway)

    assert has_gateway(uri="s3://bucket")
    assert not has_gateway(uri="s3://bucket", shareKeys=True)
    with pytest.raises(AssertionError, match=r"store\.shareKeys=true"):
        has_gateway(uri="gs://bucket")
    assert not has_gateway(uri="gs://bucket", shareKeys=True)
    assert not has_gateway(["alone"], uri="az://bucket")


@pytest.mark.parametrize(
    ("resources", "memory"),
    [({}, "8Gi"), ({"requests": {"memory": "3Gi"}}, None), ({"limits": {"memory": "4Gi"}}, None)],
)
def test_a_gpu_worker_asks_for_more_memory_unless_the_values_have_a_size(resources, memory):
    cuda = settings_in(rendered(tuner={"all": {"resources": resources}})).pods.cuda
    assert (cuda.resources and cuda.resources.requests["memory"]) == memory


def test_those_values_render_every_kind_in_the_templates():
    templates = "".join(file.read_text() for file in CHART.glob("templates/*.yaml"))
    kinds = {kind for values in VALUES.values() for kind, _ in rendered(**values)}
    assert kinds == set(re.findall(r"^kind: (\w+)$", templates, re.MULTILINE))


@pytest.mark.parametrize(
    "file",
    [*sorted(CHART.glob("crds/*.yaml")), EXAMPLES / "serving/deployment.yaml", EXAMPLES / "serving/autoscaler.yaml"],
    ids=lambda f: f.name,
)
def test_plain_files(file):
    for manifest in yaml.safe_load_all(file.read_text()):
        validate(manifest)


def test_the_offline_example():
    command = [program("kubectl", "kubernetes-client from conda-forge"), "kustomize", EXAMPLES / "offline"]
    manifests = list(yaml.safe_load_all(subprocess.run(command, check=True, capture_output=True).stdout))
    assert [manifest["kind"] for manifest in manifests] == ["ConfigMap", "PersistentVolumeClaim", "Job"]
    for manifest in manifests:
        validate(manifest)


@pytest.mark.parametrize(
    ("kind", "name", "field"),
    [("Deployment", "enginetune-operator", "readOnlyRootFilesystem"), ("PodMonitor", "enginetune", "interval")],
)
def test_a_misspelt_field_would_be_found(kind, name, field):
    text = json.dumps(rendered(monitoring=MONITORED)[kind, name])
    with pytest.raises((kubernetes_validate.ValidationError, pydantic.ValidationError), match=f"{field}s"):
        validate(json.loads(text.replace(f'"{field}"', f'"{field}s"')))
