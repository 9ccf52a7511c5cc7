"""Declares the passes and the precisions of OpenVINO. It takes standard operators, and does its own fusing."""

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from enginetune.api.spec import Precision
from enginetune.backends.context import TuningContext
from enginetune.backends.options.conditions import WEIGHTED_LAYERS, Requirement, calibration, condition
from enginetune.backends.options.shared import PIN_DIMENSIONS, pays_for_spare_rows
from enginetune.backends.rewriting.declarations import BF16, Pass, PassPhase, PrecisionSupport, Rewrites
from enginetune.backends.rewriting.quantization import EVEN_OUT, ROUNDING, wants_gptq
from enginetune.graph.ir.edit import operands
from enginetune.graph.passes.normalize import pin_dimensions
from enginetune.graph.precision.lowering import Half, StaticQuantizer
from enginetune.graph.stages import PassInput

_CONVOLUTIONS = {"Conv", "ConvTranspose"}
_PRODUCTS = {"Gemm", "MatMul"}
# OpenVINO runs these inside the convolution before them, or in its layout, unless a cast comes between.
_EPILOGUES = {"Add", "Clip", "HardSwish", "LeakyRelu", "MaxPool", "Mul", "PRelu", "Relu", "Sigmoid"}


class Bf16(Half):
    """Lowers a repaired graph to bf16. OpenVINO converts a whole graph itself, but cannot be told to keep a node.

    Only convolutions, products and their epilogues are lowered, since on a CPU the other nodes gain nothing from bf16.
    """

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


def _int8(given: PassInput) -> StaticQuantizer:
    return StaticQuantizer(given, gptq=wants_gptq(given))


def _instructions_for(precision: Precision) -> Requirement:
    def has_instructions(_: TuningContext) -> bool:
        from enginetune.backends.openvino.library import has_instructions_for

        return has_instructions_for(precision)

    return condition(f"a CPU with {precision} instructions", has_instructions)


# With fixed shapes it plans its memory and picks its kernels once.
_PIN = replace(PIN_DIMENSIONS, first_guess=lambda context: None if pays_for_spare_rows(context) else "1")

REWRITES = Rewrites(
    passes=(EVEN_OUT, Pass(pin_dimensions, PassPhase.SHAPES, (_PIN,))),
    precisions=(
        PrecisionSupport(Precision.FP32, enforced=True),
        PrecisionSupport(Precision.FP16, (_instructions_for(Precision.FP16),)),
        replace(BF16, requires=(_instructions_for(Precision.BF16),), lowering=Bf16),
        PrecisionSupport(Precision.INT8, (WEIGHTED_LAYERS, calibration(Precision.INT8, "int8")), _int8, (ROUNDING,)),
    ),
)
