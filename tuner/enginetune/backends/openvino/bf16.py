"""Lowers a graph to bf16 for OpenVINO, which converts a whole graph itself but cannot be told to keep a node."""

from collections.abc import Collection

import onnx_ir as ir

from enginetune.graph.ir.edit import operands
from enginetune.graph.precision.lowering import Half
from enginetune.graph.stages import PassInput

_CONVOLUTIONS = {"Conv", "ConvTranspose"}
_PRODUCTS = {"Gemm", "MatMul"}
# OpenVINO runs these inside the convolution before them, or in its layout, unless a cast comes between.
_EPILOGUES = {"Add", "Clip", "HardSwish", "LeakyRelu", "MaxPool", "Mul", "PRelu", "Relu", "Sigmoid"}


class Bf16(Half):
    """Gives types only to a repaired graph. There the rest stays in fp32: on a CPU, bf16 gains it nothing."""

    def __init__(self, given: PassInput) -> None:
        super().__init__(given, ir.DataType.BFLOAT16, _CONVOLUTIONS | _PRODUCTS | _EPILOGUES)

    def candidates(self, graph: ir.Model) -> list[ir.Node]:
        nodes = super().candidates(graph)
        fused: set[ir.Node | None] = set()
        for node in nodes:
            follows = node.op_type in _EPILOGUES and any(value.producer() in fused for value in operands(node))
            if follows or node.op_type in _CONVOLUTIONS:
                fused.add(node)
        return [node for node in nodes if node in fused or node.op_type in _PRODUCTS]

    def apply(self, graph: ir.Model, keep: Collection[str]) -> int:
        lowered = {node.name for node in self.candidates(graph)} - set(keep)
        if not keep:
            return len(lowered)
        return super().apply(graph, {str(node.name) for node in graph.graph.all_nodes() if node.name not in lowered})
