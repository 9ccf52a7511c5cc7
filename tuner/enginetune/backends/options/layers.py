"""The kinds of layer that options act on, and that a profile's times are summed up by."""

import re
from enum import StrEnum


class LayerKind(StrEnum):
    """A kind of layer that does much arithmetic."""

    ATTENTION = "attention"
    CONVOLUTION = "convolution"
    MATMUL = "MatMul"


# Each runtime has its own names, and adds words such as Fused or Nhwc to them.
_NAMES = {
    LayerKind.ATTENTION: re.compile("attention|softmax|mha", re.IGNORECASE),
    LayerKind.CONVOLUTION: re.compile("conv(?!ert)", re.IGNORECASE),
    LayerKind.MATMUL: re.compile("matmul|gemm|fullyconnected|matrixmultiply", re.IGNORECASE),
}


def layer_kind(operator: str) -> LayerKind | None:
    return next((kind for kind, names in _NAMES.items() if names.search(operator)), None)
