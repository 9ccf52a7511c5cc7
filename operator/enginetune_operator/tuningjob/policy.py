"""Keeps the author of a job from getting more out of the operator than the chart allows.

Fields are allowed by name, so that one that a later Kubernetes adds is refused until someone has judged it.
"""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from enginetune.api.protocol import Problem
from enginetune.api.spec import TuningJobSpec
from enginetune.api.units import to_seconds
from enginetune_operator.kube.client import Manifest
from enginetune_operator.settings import Limits, Policy
from enginetune_operator.tuningjob.observed import TUNER
from enginetune_operator.tuningjob.stages import Stage
from enginetune_operator.tuningjob.templates import template_of

_POD_FIELDS = {
    *("affinity", "containers", "dnsConfig", "dnsPolicy", "hostAliases", "imagePullSecrets", "initContainers"),
    *("nodeSelector", "priorityClassName", "resourceClaims", "runtimeClassName", "schedulerName", "securityContext"),
    *("serviceAccountName", "terminationGracePeriodSeconds", "tolerations", "topologySpreadConstraints", "volumes"),
}
_TUNER_FIELDS = {"env", "envFrom", "image", "imagePullPolicy", "name", "resources", "securityContext", "volumeMounts"}
_SIDECAR_FIELDS = _TUNER_FIELDS | {
    *("args", "command", "lifecycle", "livenessProbe", "ports", "readinessProbe", "restartPolicy", "startupProbe"),
    "workingDir",
}
_VOLUME_FIELDS = {"configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "name", "persistentVolumeClaim", "secret"}
_LISTS = ("containers", "initContainers", "volumes", "env", "envFrom", "volumeMounts", "ports", "resourceClaims")
_APPARMOR = "container.apparmor.security.beta.kubernetes.io/"
# Security settings that may be spelled out, as long as they have these values.
_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "privileged": False,
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}
_IDENTITY_FIELDS = {"fsGroup", "fsGroupChangePolicy", "runAsGroup", "runAsUser", "supplementalGroups"}
_STORE_SECRET = re.compile(r"-[0-9a-f]{10}-store$")
_RUNS_CODE = {"args", "command", "lifecycle", "livenessProbe", "readinessProbe", "startupProbe"}
_PLAIN_VARIABLE = re.compile(
    r"(AWS|AZURE|ENGINETUNE|GOOGLE|HF|OMP)_\w+|(?i:(https?|no)_proxy)|REQUESTS_CA_BUNDLE|SSL_CERT_(DIR|FILE)|TZ"
)
_PLAIN_MOUNT = re.compile(r"/dev/shm|/(mnt|etc/ssl/certs|var/run/secrets)(/.*)?")


def violation(stage: Stage, policy: Policy) -> Problem | None:
    """Returns what is wrong with the part of a stage's pods that the job's author wrote."""
    written = stage.placement.pod_template
    if malformed := next(_malformed(written.spec or {} if written else {}), None):
        return Problem.of("InvalidSpec", f"{stage.path}.podTemplate: {malformed}.")
    if excess := _beyond_limits(stage, policy.limits_of(stage.job.metadata.namespace)):
        return Problem.of("PolicyViolation", f"{excess}. Lower it, or ask an administrator to raise policy.limits.")
    asked, given = template_of([stage.placement]), template_of(stage.defaults)
    if copied := next((name for name in _secrets_of(stage.job.spec, asked) if _STORE_SECRET.search(name)), None):
        advice = "Name a Secret of your own."
        return Problem.of("PolicyViolation", f"The Secret {copied} holds a job's keys to the default store. {advice}")
    if excesses := list(dict.fromkeys(_pod_excesses(asked, given["spec"], policy))):
        advice = "Remove that, or ask an administrator to change the chart's values."
        return Problem.of("PolicyViolation", f"{stage.path} asks for {'; '.join(excesses)}. {advice}")
    return None


def _secrets_of(spec: TuningJobSpec, template: Manifest) -> list[str]:
    """Returns the Secrets that a spec names, and every name in the template, which has many places for a Secret."""
    places = (spec.model, spec.inputs.samples, spec.storage)
    names: list[str] = re.findall(r'"(?:name|secretName)": "([^"]*)"', json.dumps(template))
    return [*names, *(place.secret_ref.name for place in places if place and place.secret_ref)]


def _beyond_limits(stage: Stage, limits: Limits) -> str | None:
    if limits.gpus is not None and stage.gpus > limits.gpus:
        return f"{stage.path} asks for {stage.gpus} GPUs, and this namespace may have {limits.gpus} at a time"
    if not stage.target:
        return None
    spec = stage.job.spec
    if limits.budget_time and spec.budget.seconds > to_seconds(limits.budget_time):
        return f"spec.budget.time is {spec.budget.time}, and this namespace may take {limits.budget_time}"
    workers = sum(target.workers for target in spec.targets or ())
    if limits.workers is not None and workers > limits.workers:
        return f"spec.targets has {workers} workers in all, and this namespace may have {limits.workers} in a job"
    return None


def _malformed(fields: Manifest) -> Iterator[str]:
    """Yields the faults in the parts of a template that the operator reads. The API server checks the rest."""
    if not isinstance(fields.get("securityContext", {}), dict):
        yield "securityContext needs a mapping"
    resources = fields.get("resources", {})
    if not isinstance(resources, dict) or not all(
        isinstance(resources.get(k, {}), dict) for k in ("limits", "requests")
    ):
        yield "resources needs mappings named requests and limits"
    for name in _LISTS:
        items = fields.get(name, [])
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            yield f"{name} needs a list of mappings"
        elif name in ("containers", "initContainers"):
            for container in items:
                yield from _malformed(container)


def _matches(value: object, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(str(value), pattern) for pattern in patterns)


def _pod_excesses(template: Manifest, given: Manifest, policy: Policy) -> Iterator[str]:
    spec = template["spec"]
    for name in sorted(spec.keys() - _POD_FIELDS):
        if name == "hostNetwork":
            if spec[name] and not policy.allow_host_network:
                yield "the host's network (policy.allowHostNetwork)"
        elif name in ("hostIPC", "hostPID"):
            if spec[name] and not policy.allow_privileged:
                yield f"{name} (policy.allowPrivileged)"
        else:
            yield f"the pod field {name}, which a template cannot set"

    usual_account = given.get("serviceAccountName", "default")
    account = spec.get("serviceAccountName", usual_account)
    if account != usual_account and not _matches(account, policy.service_accounts):
        yield f"the service account {account} (policy.serviceAccounts)"
    priority = spec.get("priorityClassName")
    if priority and (str(priority).startswith("system-") or not _matches(priority, policy.priority_classes)):
        yield f"the priority class {priority} (policy.priorityClasses)"
    if not policy.allow_privileged and any(
        key.startswith(_APPARMOR) for key in template["metadata"].get("annotations", {})
    ):
        yield "an AppArmor profile (policy.allowPrivileged)"

    yield from _security_excesses(spec.get("securityContext", {}), policy)
    for volume in spec.get("volumes", []):
        for kind in sorted(volume.keys() - _VOLUME_FIELDS):
            if kind != "hostPath":
                yield f"a volume of the type {kind}, which a template cannot add"
            elif not policy.allow_host_paths:
                yield "a host path (policy.allowHostPaths)"
    for container in [*spec["containers"], *spec.get("initContainers", [])]:
        yield from _container_excesses(container, policy)


def _container_excesses(container: Manifest, policy: Policy) -> Iterator[str]:
    name = container.get("name")
    for field in sorted(container.keys() - (_TUNER_FIELDS if name == TUNER else _SIDECAR_FIELDS)):
        yield f"the field {field} of the container {name}, which a template cannot set"
    if "image" in container and not _matches(container["image"], policy.images):
        yield f"the image {container['image']} (policy.images)"
    if "*" not in policy.images:
        yield from (f"{way}, which could bring in other code (policy.images)" for way in _ways_for_code(container))
    if not policy.allow_host_network:
        if any(port.get("hostPort") for port in container.get("ports", [])):
            yield "a port of the host (policy.allowHostNetwork)"
        if any(_names_host(container.get(f"{kind}Probe")) for kind in ("liveness", "readiness", "startup")) or (
            _names_host(container.get("lifecycle"))
        ):
            yield "a probe or hook that the kubelet sends to another host (policy.allowHostNetwork)"
    yield from _security_excesses(container.get("securityContext", {}), policy)


def _ways_for_code(container: Manifest) -> Iterator[str]:
    """Yields the ways in which a container could run something other than what its image holds."""
    name = container.get("name")
    for field in sorted(container.keys() & _RUNS_CODE):
        if field in ("args", "command") or "exec" in str(container[field]):
            yield f"the field {field} of the container {name}"
    for variable in container.get("env", []):
        if not _PLAIN_VARIABLE.fullmatch(str(variable.get("name"))):
            yield f"the variable {variable.get('name')}"
    if any(not str(source.get("prefix")).startswith("ENGINETUNE_") for source in container.get("envFrom", [])):
        yield "envFrom without a prefix that starts with ENGINETUNE_"
    for mount in container.get("volumeMounts", []):
        if not _PLAIN_MOUNT.fullmatch(posixpath.normpath(str(mount.get("mountPath")))):
            yield f"a volume at {mount.get('mountPath')}, outside /mnt"


def _names_host(value: Any) -> bool:
    return isinstance(value, dict) and (bool(value.get("host")) or any(map(_names_host, value.values())))


def _security_excesses(context: Manifest, policy: Policy) -> Iterator[str]:
    if policy.allow_privileged:
        return
    for name, value in context.items():
        harmless = name in _IDENTITY_FIELDS or (name in _RESTRICTED and value == _RESTRICTED[name])
        if not harmless or (name == "runAsUser" and not value):
            yield f"securityContext.{name} (policy.allowPrivileged)"
