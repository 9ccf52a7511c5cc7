"""Reads the GPU types and MIG profiles of a cluster from the labels of its nodes."""

import re
from collections.abc import Iterable, Iterator, Mapping

from enginetune.api.base import fingerprint
from enginetune.api.tunedmodel import GpuType

Labels = Mapping[str, str]

_PRODUCT = "nvidia.com/gpu.product"
_GKE_PARTITION = "cloud.google.com/gke-gpu-partition-size"
_INSTANCE_TYPE = "node.kubernetes.io/instance-type"
# A cloud's own label comes before GPU Feature Discovery's: a node has it from its start, and an autoscaler knows it.
_CLOUDS = (
    "cloud.google.com/gke-accelerator",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.k8s.aws/instance-gpu-name",
    "k8s.amazonaws.com/accelerator",
    "karpenter.azure.com/sku-gpu-name",
)
# A cloud gives the A100 one name, whether it has 40 or 80 GB.
_MEMORY = ("eks.amazonaws.com/instance-gpu-memory", "karpenter.k8s.aws/instance-gpu-memory")
_SHARING = "nvidia.com/gpu.sharing-strategy"
_SHARED_BY = ["mps", "time-slicing"]
_GKE_SHARING = "cloud.google.com/gke-gpu-sharing-strategy"
# Where all of a node's GPUs are cut alike, the slices go by the name nvidia.com/gpu.
_SLICES = "nvidia.com/gpu.slices.gi"
_MIG_COUNT = re.compile(r"(nvidia\.com/mig-([^/]+))\.count")
_LONGEST_NAME = 32


def gpu_types(nodes: Iterable[Labels], selector: Labels) -> dict[str, GpuType]:
    """Returns the GPU types of the nodes that the selector matches, by the name of their target."""
    chosen = (labels for labels in nodes if selector.items() <= labels.items())
    # Sorted, so that of two spellings of one name the same one always counts.
    found = sorted(((_name(words), kind) for labels in chosen for words, kind in _of_node(labels)), key=repr)
    return dict(found)


def exclusions(gpu: GpuType) -> list[dict[str, object]]:
    """Returns the node affinity that keeps a pod off nodes which have this type's labels, but share or slice it."""
    is_slice = gpu.resource or _GKE_PARTITION in gpu.node_selector or "-MIG-" in gpu.node_selector.get(_PRODUCT, "")
    absent = [_GKE_SHARING, *(() if is_slice else (_GKE_PARTITION, _SLICES))]
    not_shared: dict[str, object] = {"key": _SHARING, "operator": "NotIn", "values": _SHARED_BY}
    return [not_shared, *({"key": key, "operator": "DoesNotExist"} for key in absent)]


def _of_node(labels: Labels) -> Iterator[tuple[str, GpuType]]:
    if any(key.endswith("gpu-manufacturer") and value != "nvidia" for key, value in labels.items()):
        return
    # No timing holds on a shared GPU, and a node whose MIG settings are not valid offers none.
    is_shared = _GKE_SHARING in labels or labels.get(_SHARING) in _SHARED_BY
    if is_shared or labels.get(_PRODUCT, "").endswith(("-SHARED", "-MIG-INVALID")):
        return
    keys = [key for key in _CLOUDS if labels.get(key)][:1]
    if not keys and labels.get("kubernetes.azure.com/accelerator") == "nvidia" and _INSTANCE_TYPE in labels:
        keys = [_INSTANCE_TYPE]  # AKS says only that there is a GPU, and the size of the machine says which.
    if _PRODUCT in labels and (not keys or "-MIG-" in labels[_PRODUCT]):
        keys = [_PRODUCT]
    elif keys and _GKE_PARTITION in labels:
        keys.append(_GKE_PARTITION)
    if not keys:
        return
    selector, words = {key: labels[key] for key in keys}, "-".join(labels[key] for key in keys)
    if words.lower().endswith("a100") and keys[0] not in (_PRODUCT, _CLOUDS[0]):
        if key := next((key for key in _MEMORY if labels.get(key, "").isdecimal()), None):
            selector[key], words = labels[key], f"{words}-{round(int(labels[key]) / 1024)}gb"
        elif _INSTANCE_TYPE in labels:
            selector[_INSTANCE_TYPE], words = labels[_INSTANCE_TYPE], f"{words}-{labels[_INSTANCE_TYPE]}"
    # With the mixed strategy, each profile is a resource of its own.
    profiles = [match for key, count in labels.items() if (match := _MIG_COUNT.fullmatch(key)) and count != "0"]
    for profile in profiles:
        yield f"{words}-{profile[2]}", GpuType(node_selector=selector, resource=profile[1])
    if not profiles:
        yield words, GpuType(node_selector=selector)


def _name(words: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", words.lower()).strip("-")
    if len(name) > _LONGEST_NAME:
        name = re.sub(r"^nvidia-|-(sxm\d?|hbm\de?|mig)(?=-)", "", name)
    return name if len(name) <= _LONGEST_NAME else f"{name[:26].rstrip('-')}-{fingerprint(words)[:5]}"
