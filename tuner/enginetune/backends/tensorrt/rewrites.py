"""Declares the passes and the precisions of TensorRT. It takes standard operators only, and does its own fusing."""

import math
from dataclasses import replace

import onnx_ir as ir

from enginetune.backends.options.shared import NARROW_IO, PIN_DIMENSIONS
from enginetune.backends.rewriting.declarations import BF16, FP8, FP16, FP32, INT8, TF32, Pass, PassPhase, Rewrites
from enginetune.graph.ir.edit import attribute, operands
from enginetune.graph.passes.normalize import pin_dimensions
from enginetune.graph.precision.half import narrow_io
from enginetune.graph.precision.lowering import Half, Lowering, StaticQuantizer
from enginetune.graph.stages import PassInput

# TensorRT's fp8 convolutions take channels in multiples of the first, and filters up to the second.
_FP8_CHANNELS = 16
_FP8_FILTER_TAPS = 32


class _Fp8(StaticQuantizer):
    """Leaves in fp16 the convolutions that have no fp8 kernel, where Q/DQ nodes would only cost time and accuracy."""

    def candidates(self, graph: ir.Model) -> list[ir.Node]:
        return [node for node in super().candidates(graph) if node.op_type != "Conv" or _has_fp8_kernel(node)]


def _has_fp8_kernel(convolution: ir.Node) -> bool:
    weight = operands(convolution)[1].const_value
    assert weight is not None
    outputs, inputs, *taps = weight.shape.numpy()
    is_aligned = outputs % _FP8_CHANNELS == inputs % _FP8_CHANNELS == 0
    return is_aligned and attribute(convolution, "group", 1) == 1 and math.prod(taps) <= _FP8_FILTER_TAPS


def _fp8(given: PassInput) -> Lowering:
    return _Fp8(given, ir.DataType.FLOAT8E4M3FN, rest=Half(given, ir.DataType.FLOAT16))


REWRITES = Rewrites(
    passes=(
        Pass(pin_dimensions, PassPhase.SHAPES, (PIN_DIMENSIONS,)),
        Pass(narrow_io, PassPhase.PRECISION, (NARROW_IO,)),
    ),
    precisions=(FP32, TF32, FP16, BF16, INT8, replace(FP8, lowering=_fp8)),
)
