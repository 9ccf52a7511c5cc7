"""The targets that the labels of nodes stand for."""

import pytest

from enginetune_operator.tunedmodel.gpu_types import exclusions, gpu_types

PRODUCT, GKE = "nvidia.com/gpu.product", "cloud.google.com/gke-accelerator"
KARPENTER = "karpenter.k8s.aws/instance-gpu-"


@pytest.mark.parametrize(
    ("labels", "found"),
    [
        ({PRODUCT: "NVIDIA-L4"}, {"nvidia-l4": None}),
        ({GKE: "nvidia-l4", PRODUCT: "NVIDIA-L4"}, {"nvidia-l4": None}),
        (
            {GKE: "nvidia-tesla-a100", "cloud.google.com/gke-gpu-partition-size": "1g.5gb"},
            {"nvidia-tesla-a100-1g-5gb": None},
        ),
        ({"eks.amazonaws.com/instance-gpu-name": "a10g"}, {"a10g": None}),
        (
            {"kubernetes.azure.com/accelerator": "nvidia", "node.kubernetes.io/instance-type": "Standard_NC4as_T4_v3"},
            {"standard-nc4as-t4-v3": None},
        ),
        ({PRODUCT: "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb"}, {"h100-80gb-1g-10gb": None}),
        (
            {PRODUCT: "A100", "nvidia.com/mig-1g.5gb.count": "2", "nvidia.com/mig-3g.20gb.count": "0"},
            {"a100-1g-5gb": "nvidia.com/mig-1g.5gb"},
        ),
        ({"karpenter.k8s.aws/instance-gpu-name": "radeon", "karpenter.k8s.aws/instance-gpu-manufacturer": "amd"}, {}),
        ({"kubernetes.io/os": "linux"}, {}),
        ({PRODUCT: "NVIDIA-L4-SHARED"}, {}),
        ({PRODUCT: "NVIDIA-A100-SXM4-40GB-MIG-INVALID", GKE: "nvidia-tesla-a100"}, {}),
        ({GKE: "nvidia-l4", "cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"}, {}),
        ({"eks.amazonaws.com/instance-gpu-name": "a10g", "nvidia.com/gpu.sharing-strategy": "mps"}, {}),
        ({KARPENTER + "name": "a100", KARPENTER + "memory": "40960"}, {"a100-40gb": None}),
        ({KARPENTER + "name": "a100", KARPENTER + "memory": "81920"}, {"a100-80gb": None}),
    ],
)
def test_each_vendors_labels_name_a_target_that_selects_those_nodes(labels, found):
    types = gpu_types([labels], {})
    assert {name: each.resource for name, each in types.items()} == found
    assert all(each.node_selector and each.node_selector.items() <= labels.items() for each in types.values())


def test_only_the_selected_nodes_count():
    assert list(gpu_types([{PRODUCT: "L4", "pool": "ours"}, {PRODUCT: "H100"}], {"pool": "ours"})) == ["l4"]


def test_each_type_lands_only_on_its_own_nodes():
    whole = {GKE: "nvidia-tesla-a100"}
    nodes = [
        whole,
        whole | {"cloud.google.com/gke-gpu-partition-size": "1g.5gb"},
        whole | {PRODUCT: "A100-MIG-2g.10gb", "nvidia.com/gpu.slices.gi": "2"},
        whole | {"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"},
        whole | {"nvidia.com/gpu.sharing-strategy": "time-slicing"},
    ]

    def fits(gpu, node):
        is_kept_off = any(
            e["key"] in node and node[e["key"]] in e.get("values", [node[e["key"]]]) for e in exclusions(gpu)
        )
        return gpu.node_selector.items() <= node.items() and not is_kept_off

    landings = [
        [number for number, node in enumerate(nodes) if fits(gpu, node)] for gpu in gpu_types(nodes, {}).values()
    ]
    assert sorted(landings) == [[0], [1], [2]]
