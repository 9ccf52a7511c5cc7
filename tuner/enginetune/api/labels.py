"""The labels of the objects that the operator makes."""

import re

from enginetune.api.base import GROUP, fingerprint
from enginetune.api.engine import EngineSpec

JOB = f"{GROUP}/job"
JOB_UID = f"{GROUP}/job-uid"
TARGET = f"{GROUP}/target"
STAGE = f"{GROUP}/stage"
RUN = f"{GROUP}/run"
TUNED_MODEL_UID = f"{GROUP}/tuned-model-uid"
SHARED_SEARCH = f"{GROUP}/shared-search"
"""Marks a batch Job of several workers."""
UPGRADE = f"{GROUP}/upgrade"
SERVER = f"{GROUP}/server"
"""The name of the TunedModel that a server's objects belong to."""

NAMESPACE = f"{GROUP}/namespace"
TENANT = f"{GROUP}/tenant"
FORMER_NAMESPACE = f"{GROUP}/former-namespace"
"""Replaces NAMESPACE on an Engine while another tenant has the name of its namespace."""
MODEL = f"{GROUP}/model"
MODEL_VERSION = f"{GROUP}/model-version"
MODEL_DIGEST = f"{GROUP}/model-digest"
DEVICE = f"{GROUP}/device"
COMPUTE_CAPABILITY = f"{GROUP}/compute-capability"
BACKEND = f"{GROUP}/backend"
RUNTIME_VERSION = f"{GROUP}/runtime-version"
PRECISION = f"{GROUP}/precision"

_LONGEST_VALUE = 63


def is_object_name(text: str) -> bool:
    return re.fullmatch(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", text) is not None


def label_value(text: str) -> str:
    """Turns any text into a label value. A GPU's name comes out as in the node label nvidia.com/gpu.product."""
    value = re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-_.")
    if len(value) > _LONGEST_VALUE:
        return f"{value[: _LONGEST_VALUE - 9]}-{fingerprint(text)[:8]}"
    return value


def engine_labels(engine: EngineSpec) -> dict[str, str]:
    """Returns the labels by which `kubectl get engines -l` can select an engine."""
    texts = {
        NAMESPACE: engine.source.namespace,
        JOB: engine.source.job,
        TARGET: engine.source.target,
        MODEL: engine.model.name,
        MODEL_VERSION: engine.model.version,
        MODEL_DIGEST: engine.model.digest.removeprefix("sha256:")[:12],
        DEVICE: engine.device.name,
        COMPUTE_CAPABILITY: engine.device.compute_capability,
        BACKEND: engine.backend,
        RUNTIME_VERSION: engine.runtime_version,
        PRECISION: engine.precision,
    }
    return {key: label_value(text) for key, text in texts.items() if text}
