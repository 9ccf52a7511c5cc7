"""The precisions as most back ends support them. A back end lists these, or changed copies of them."""

import onnx_ir as ir

from enginetune.api.spec import Precision
from enginetune.backends.options.conditions import GPU, WEIGHTED_LAYERS, calibration, compute_capability
from enginetune.backends.rewriting.declarations import PrecisionSupport
from enginetune.graph.precision.lowering import Half, Lowering, StaticQuantizer
from enginetune.graph.stages import PassInput


def _fp16(given: PassInput) -> Half:
    return Half(given, ir.DataType.FLOAT16)


def _bf16(given: PassInput) -> Lowering:
    return Half(given, ir.DataType.BFLOAT16)


def _int8(given: PassInput) -> Lowering:
    return StaticQuantizer(given, ir.DataType.INT8, rest=_fp16(given))


def _fp8(given: PassInput) -> Lowering:
    return StaticQuantizer(given, ir.DataType.FLOAT8E4M3FN, rest=_fp16(given))


FP32 = PrecisionSupport(Precision.FP32)
TF32 = PrecisionSupport(Precision.TF32, (GPU, compute_capability(8, 0)))
FP16 = PrecisionSupport(Precision.FP16, (GPU, compute_capability(6, 0)), _fp16)
# Operator set 22 is the first with bf16 convolutions, and 19 the first with fp8 and 16-bit scales in Q/DQ nodes.
BF16 = PrecisionSupport(Precision.BF16, (GPU, compute_capability(8, 0)), _bf16, opset=22)
INT8 = PrecisionSupport(
    Precision.INT8,
    (GPU, compute_capability(7, 5), WEIGHTED_LAYERS, calibration(Precision.INT8, "int8")),
    _int8,
    opset=19,
)
FP8 = PrecisionSupport(
    Precision.FP8, (GPU, compute_capability(8, 9), WEIGHTED_LAYERS, calibration(Precision.FP8, "fp8")), _fp8, opset=19
)
