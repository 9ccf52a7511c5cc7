"""What the API server accepts, and who may do what."""

import json
from pathlib import Path

import pytest

from enginetune.api.validation import parse_job
from tests.e2e.jobs import cpu, tuning_job
from tests.e2e.kube import apply, get, kubectl, try_kubectl, until
from tests.e2e.release import SYSTEM

OPERATOR_ACCOUNT = f"system:serviceaccount:{SYSTEM}:enginetune-operator"


def dry_run(job):
    return try_kubectl("create", "--dry-run=server", "-o", "json", "-f", "-", stdin=json.dumps(job))


def can(user, *request):
    return try_kubectl("auth", "can-i", "--as", user, *request).stdout.startswith("yes")


def test_loose_spellings_mean_the_same_in_a_cluster(namespace):
    job = tuning_job(
        namespace,
        "loose",
        inputs={"dims": {"a": 8, "b": {"min": 1, "opt": 2, "max": 3}}, "values": {"t": 0.7, "k": [1, 2], "on": True}},
        objective={"goal": "Throughput", "maxLatency": "10 ms", "maxMemory": 4096},
        search={"precisions": ["FP16"], "options": {"onnxruntime": {"x": [1, "1", True, 0.5]}}},
        targets=[cpu(device="CPU", resources={"limits": {"cpu": 0.5, "memory": "1Gi", "nvidia.com/gpu": 1}})],
    )
    answer = dry_run(job)
    assert answer.returncode == 0, answer.stderr
    stored = json.loads(answer.stdout)
    assert parse_job(stored) == parse_job(job)
    assert stored["spec"]["accuracy"] == {"maxRelativeError": 0.01, "outputs": {}}


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"model": {"uri": "./model.onnx"}}, "a pod cannot read a path on your machine"),
        ({"model": {"uri": "file:///model.onnx"}}, "a pod cannot read a path on your machine"),
        ({"storage": {"uri": "/mnt/store"}}, "give s3://, gs:// or az://"),
        ({"budget": {"time": "0s"}}, "must be longer than zero"),
        ({"budget": {"trails": 3}}, 'unknown field "spec.budget.trails"'),
        ({"search": {"precisions": ["fp64"]}}, "fp32|tf32|fp16"),
        ({"inputs": {"dims": {"a": 0}}}, "greater than or equal to 1"),
        ({"inputs": {"dims": {"a": {"min": 1, "max": 2}}}}, "opt: Required value"),
        ({"targets": [cpu(), cpu()]}, "Duplicate value"),
    ],
)
def test_a_bad_spec_is_refused_at_once(namespace, spec, complaint):
    assert complaint in dry_run(tuning_job(namespace, "bad", **spec)).stderr


def test_the_example_is_accepted(namespace):
    example = Path(__file__).parents[2] / "examples" / "minilm.yaml"
    assert "created" in kubectl("-n", namespace, "create", "--dry-run=server", "-f", example)


def test_fields_are_explained():
    answer = until(lambda: try_kubectl("explain", "tuningjob.spec.objective.maxLatency").stdout, "the OpenAPI schema")
    assert "The longest p99 time" in answer


def test_the_operator_has_no_more_rights_than_it_needs():
    assert can(OPERATOR_ACCOUNT, "create", "jobs", "-A")
    for request in (
        "get secrets",
        "patch secrets",
        "patch namespaces",
        "list secrets",
        "create pods",
        "delete engines",
        "update tuningjobs",
    ):
        assert not can(OPERATOR_ACCOUNT, *request.split(), "-A"), request


def test_the_built_in_roles_cover_tuning_jobs(namespace):
    for role in ("view", "edit"):
        binding = ["create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}-user", "--dry-run=client"]
        apply(json.loads(kubectl("-n", namespace, *binding, "-o", "json")))
    until(lambda: can("edit-user", "-n", namespace, "create", "tuningjobs"), "the roles to aggregate")
    assert can("view-user", "-n", namespace, "list", "tuningjobs")
    assert not can("view-user", "-n", namespace, "create", "tuningjobs")
    assert not can("edit-user", "-n", namespace, "update", "tuningjobs", "--subresource=status")
    assert not can("edit-user", "create", "engines")


def test_the_store_has_a_network_policy():
    (policy,) = get("-n", SYSTEM, "networkpolicies")
    admitted = {port["port"]: "from" not in rule for rule in policy["spec"]["ingress"] for port in rule["ports"]}
    assert admitted == {"metrics": True, "s3": False}
