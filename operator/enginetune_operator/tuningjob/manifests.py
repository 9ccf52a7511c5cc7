"""The objects that the operator creates."""

from enginetune.api import labels, protocol
from enginetune.api.base import API_VERSION
from enginetune.api.catalog import REUSE_KEY, Entry
from enginetune.api.placement import Lifecycle
from enginetune.api.spec import DeviceKind, Promotion, SecretRef
from enginetune.store.tenant import ACCESS_LABEL
from enginetune_operator.kube.client import Manifest, to_text
from enginetune_operator.settings import Settings
from enginetune_operator.tuningjob.observed import TUNER, JobEvent, StartJob, is_gpu
from enginetune_operator.tuningjob.stages import Stage, volumes_of
from enginetune_operator.tuningjob.templates import merge, template_of

# Holds the whole name of the TuningJob, which can be too long for a label.
JOB_ANNOTATION = labels.JOB

_KUEUE = "kueue.x-k8s.io/"
_USUAL_LIMITS = {"cpu": "1", "memory": "2Gi"}
_POD_SECURITY = {
    "runAsNonRoot": True,
    "fsGroupChangePolicy": "OnRootMismatch",
    "seccompProfile": {"type": "RuntimeDefault"},
}
# Without fsGroup, a claim that replaces the volume `scratch` belongs to root.
_USER_FIELDS = ("runAsUser", "runAsGroup", "fsGroup")
_CONTAINER_SECURITY = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}
# The kubelet shares this out among a pod's containers, for their termination messages.
_POD_MESSAGE_BYTES = 12 * 1024
_INJECTED_CONTAINERS = 2


def start_job(stage: Stage, owner: Manifest, settings: Settings) -> StartJob:
    """Returns the action that starts a stage's Job. `owner` is the metadata of the TuningJob."""
    storage = settings.storage_of(stage.job)
    store_keys, secret = storage.secret_ref if storage else None, None
    if not storage and (settings.gateway or settings.store_credentials):
        store_keys = SecretRef(name=stage.store_secret(settings.keys_digest))
        secret = {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": _owned(stage, store_keys.name),
            "immutable": True,
        }
    metadata = _owned(stage, stage.name)
    metadata["labels"] |= kueue_marks(owner.get("labels"))
    if stage.workers > 1:
        metadata["labels"][labels.SHARED_SEARCH] = "true"
        # Any number of workers can share the search, so Kueue may admit as many as its quota has room for.
        partly = {f"{_KUEUE}job-min-parallelism": "1"} if f"{_KUEUE}queue-name" in metadata["labels"] else {}
        metadata["annotations"] |= partly | kueue_marks(owner.get("annotations"))
    metadata["labels"] |= (
        {REUSE_KEY: stage.reuse_key, labels.MODEL: labels.label_value(stage.model)} if stage.reuse_key else {}
    )
    spec = {
        "completionMode": "Indexed",
        "completions": stage.workers,
        "parallelism": stage.workers,
        "backoffLimit": settings.retries,
        # Worker 0 publishes. When it is done, workers that still queue for a GPU are not needed.
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                {
                    "action": "FailJob",
                    "onExitCodes": {
                        "containerName": TUNER,
                        "operator": "In",
                        "values": list(protocol.FINAL_EXIT_STATUSES),
                    },
                },
            ]
        },
        "template": _pod_template(stage, store_keys, settings),
    }
    return StartJob({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}, secret)


def kueue_marks(marks: Manifest | None) -> Manifest:
    return {key: value for key, value in (marks or {}).items() if key.startswith(_KUEUE)}


def event_manifest(event: JobEvent, kind: str, owner: Manifest, now: int) -> Manifest:
    involved = {key: owner[key] for key in ("name", "namespace", "uid")}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{owner['name'][:50].rstrip('.-')}-"},
        "involvedObject": {"apiVersion": API_VERSION, "kind": kind} | involved,
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": event.message,
        "source": {"component": "enginetune"},
        "firstTimestamp": to_text(now),
        "lastTimestamp": to_text(now),
        "count": 1,
    }


def _marks(stage: Stage) -> Manifest:
    name = stage.job.metadata.name
    return {
        "labels": {
            labels.JOB: labels.label_value(name),
            labels.JOB_UID: stage.uid,
            labels.STAGE: "tune" if stage.target else "prepare",
            labels.RUN: stage.run,
        }
        | ({labels.TARGET: stage.target.name} if stage.target else {}),
        "annotations": {JOB_ANNOTATION: name},
    }


def _owned(stage: Stage, name: str) -> Manifest:
    owner = {"apiVersion": API_VERSION, "kind": stage.owner_kind, "name": stage.job.metadata.name, "uid": stage.uid}
    reference = owner | {"controller": True, "blockOwnerDeletion": True}
    return {"name": name, "namespace": stage.job.metadata.namespace, "ownerReferences": [reference]} | _marks(stage)


def confined_pod(stage: Stage, settings: Settings) -> Manifest:
    """Returns the template of a pod on the stage's hardware, without its command."""
    base = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": _POD_SECURITY | dict.fromkeys(_USER_FIELDS if settings.user_id else (), settings.user_id),
        # A worker stops in a moment unless its store is down, and then it has no way to save anything.
        "terminationGracePeriodSeconds": 10,
        # These go in first, so that a template can put larger volumes in their place.
        "volumes": [{"name": name, "emptyDir": {}} for name in ("scratch", "tmp")],
    }
    template = merge({"spec": base}, template_of([*stage.defaults, stage.placement]))
    spec = template["spec"]
    for group in ("containers", "initContainers"):
        spec[group] = [_secured(container, settings) for container in spec[group]]
    (chosen,) = spec["containers"]
    if stage.target and stage.target.device is DeviceKind.CUDA:
        resources = chosen.get("resources", {})
        # `resources` replaces the container's as a whole, and with them its share in the pod's claims.
        named = [{"name": claim.get("name")} for claim in spec.get("resourceClaims", [])]
        chosen["resources"] = {"claims": named} | resources if named else _with_gpu(resources)
    if stage.needs_limits:
        requests = chosen.setdefault("resources", {}).get("requests", {})
        chosen["resources"]["limits"] = _USUAL_LIMITS | requests | chosen["resources"].get("limits", {})
    confined: Manifest = merge(template, {"metadata": {"labels": {ACCESS_LABEL: "true"}}})
    return confined


def _pod_template(stage: Stage, store_keys: SecretRef | None, settings: Settings) -> Manifest:
    template = confined_pod(stage, settings)
    container_count = 1 + len(template["spec"]["initContainers"]) + _INJECTED_CONTAINERS
    request = _request(stage, stage.image, _POD_MESSAGE_BYTES // container_count, settings)
    sources = [] if stage.target else volumes_of(stage.job)
    tuner = {
        "name": TUNER,
        "command": ["enginetune", "pod", "tune" if stage.target else "prepare"],
        "env": [
            {"name": protocol.REQUEST_VARIABLE, "value": request.to_variable()},
            {"name": "HOME", "value": "/tmp"},
        ],
        "envFrom": _credentials(stage, store_keys),
        "ports": [{"name": "metrics", "containerPort": protocol.METRICS_PORT}],
        "volumeMounts": [
            {"name": "scratch", "mountPath": protocol.SCRATCH_FOLDER},
            {"name": "tmp", "mountPath": "/tmp"},
            *(
                {"name": f"claim-{index}", "mountPath": f"{protocol.VOLUME_FOLDERS[scheme]}/{name}", "readOnly": True}
                for index, (scheme, name) in enumerate(sources)
            ),
        ],
    }
    claim_volumes = [
        {"name": f"claim-{index}"}
        | (
            {"persistentVolumeClaim": {"claimName": name, "readOnly": True}}
            if scheme == "pvc"
            else {"configMap": {"name": name}}
        )
        for index, (scheme, name) in enumerate(sources)
    ]
    required = {
        "metadata": _marks(stage),
        "spec": {"restartPolicy": "Never", "containers": [tuner], "volumes": claim_volumes},
    }
    merged: Manifest = merge(template, required)
    return merged


def _secured(container: Manifest, settings: Settings) -> Manifest:
    # Kubernetes refuses a privileged container that also forbids gaining privileges.
    escalates = {"allowPrivilegeEscalation": True} if container.get("securityContext", {}).get("privileged") else {}
    base = {"imagePullPolicy": settings.image_pull_policy, "securityContext": _CONTAINER_SECURITY | escalates}
    secured: Manifest = merge(base, container)
    return secured


def _with_gpu(resources: Manifest) -> Manifest:
    limits = {name: count for name, count in resources.get("requests", {}).items() if is_gpu(name)}
    limits |= resources.get("limits", {})
    return resources | {"limits": limits if any(map(is_gpu, limits)) else limits | {"nvidia.com/gpu": "1"}}


def _request(stage: Stage, image: str, report_bytes: int, settings: Settings) -> protocol.Request:
    spec = stage.job.spec
    if stage.target:
        # The image that really runs is part of what was tuned.
        targets = [stage.target.replace(image=image)]
    else:
        # A variable holds only 128 KiB.
        targets = [target.replace(pod_template=None) for target in spec.targets or []]
    return protocol.Request(
        job=stage.job.replace(spec=spec.replace(targets=targets, promotion=Promotion.AUTO, **dict(Lifecycle()))),
        uid=stage.uid,
        store=storage.uri if (storage := settings.storage_of(stage.job)) else settings.store_uri,
        store_patience_seconds=settings.store_patience_seconds,
        target=stage.target.name if stage.target else None,
        current=Entry(name=current.name, created=current.created, spec=current.spec)
        if (current := stage.current)
        else None,
        report_bytes=min(report_bytes, protocol.MAX_REPORT_BYTES),
    )


def _credentials(stage: Stage, store_keys: SecretRef | None) -> list[Manifest]:
    """Returns a pod's Secrets. Workers read only the store, so only the pod that prepares gets the sources' keys."""
    secrets = {"STORE": store_keys}
    if not stage.target:
        model, samples = stage.job.spec.model, stage.job.spec.inputs.samples
        secrets["MODEL"] = model.secret_ref
        secrets["SAMPLES"] = (samples.secret_ref or model.secret_ref) if samples else None
    return [
        {"prefix": f"ENGINETUNE_{role}_", "secretRef": {"name": secret.name}}
        for role, secret in secrets.items()
        if secret
    ]
