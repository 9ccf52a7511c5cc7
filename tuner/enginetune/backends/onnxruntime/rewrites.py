"""Declares the passes and the precisions of ONNX Runtime, and the options that turn them on."""

from dataclasses import replace

import onnx_ir as ir

from enginetune.api.spec import DeviceKind, Precision
from enginetune.backends.context import TuningContext
from enginetune.backends.onnxruntime.caches import CACHES_KEY
from enginetune.backends.onnxruntime.passes.attention import fuse_attention, use_standard_attention
from enginetune.backends.onnxruntime.passes.cache import fuse_caches, give_caches_room
from enginetune.backends.onnxruntime.passes.dynamic_int8 import DynamicQuantizer, fuse_products, separate_rows
from enginetune.backends.onnxruntime.passes.experts import route_experts
from enginetune.backends.onnxruntime.passes.rotary import fuse_rotary
from enginetune.backends.onnxruntime.passes.sizes import make_sizes_on_device
from enginetune.backends.onnxruntime.passes.transformer import (
    divide_by_roots,
    drop_projection_biases,
    fuse_constant_embeddings,
    fuse_gelus_and_norms,
    pack_projections,
)
from enginetune.backends.onnxruntime.rewrite_options import (
    FUSE_TRANSFORMER,
    PACK_PROJECTIONS,
    PIN,
    QUANTIZATION,
    RESHAPE_STEM,
    ROUTE_EXPERTS,
    Quantization,
)
from enginetune.backends.options.conditions import (
    CPU,
    MATMULS,
    WEIGHTED_LAYERS,
    Requirement,
    calibration,
    has_operator,
    is_convolutional,
    is_on_gpu,
)
from enginetune.backends.options.shared import FIXED_CACHE, NARROW_IO
from enginetune.backends.rewriting.declarations import (
    BF16,
    FP16,
    FP32,
    TF32,
    USUAL_OPSET,
    Pass,
    PassPhase,
    PrecisionSupport,
    Rewrites,
)
from enginetune.backends.rewriting.quantization import EVEN_OUT, ROUNDING, few_bits, wants_gptq
from enginetune.graph.ir.edit import CONTRIB
from enginetune.graph.passes.normalize import fold_constants, pin_dimensions, pin_image_size
from enginetune.graph.passes.stem import pool_first, space_to_depth
from enginetune.graph.precision.half import MOVING, STANDARD_OPERATORS, narrow_io
from enginetune.graph.precision.lowering import Half, Lowering, StaticQuantizer
from enginetune.graph.stages import PassInput

_FUSED = {
    f"{CONTRIB}::{name}"
    for name in (
        "Attention",
        "BiasGelu",
        "FastGelu",
        "Gelu",
        "MultiHeadAttention",
        "QuickGelu",
        "SkipLayerNormalization",
    )
}
_IN_BF16 = {
    *_FUSED,
    *(MOVING - {"DepthToSpace", "SpaceToDepth"}),
    *("Abs", "Add", "Attention", "Conv", "Div", "Erf", "Gelu", "Gemm", "IsNaN", "LayerNormalization", "MatMul", "Max"),
    *("Min", "Mul", "Neg", "Relu", "Sigmoid", "Softmax", "Sub", "Sum", "Tanh", "Where"),
}
_CALIBRATED_INT8 = calibration(Precision.INT8, "int8")


def _pin_unless_cached(graph: ir.Model, given: PassInput) -> int:
    """Filling a batch up would copy a fixed cache in every step."""
    return 0 if CACHES_KEY in graph.metadata_props else pin_dimensions(graph, given)


def _fp16(given: PassInput) -> Lowering:
    return Half(given, ir.DataType.FLOAT16, STANDARD_OPERATORS | _FUSED)


def _bf16(given: PassInput) -> Lowering:
    return Half(given, ir.DataType.BFLOAT16, _IN_BF16)


def _int8(given: PassInput) -> Lowering:
    method = given.values[QUANTIZATION.name]
    if method == Quantization.STATIC or not set(MATMULS) & given.model.info.facts.operators.keys():
        return StaticQuantizer(given, gptq=wants_gptq(given))
    return DynamicQuantizer(given, balanced=method == Quantization.BALANCED, gptq=wants_gptq(given))


def _why_no_bf16(context: TuningContext) -> str | None:
    return "ONNX Runtime's channels-last convolutions lack it" if is_convolutional(context) else None


def _why_no_int8(context: TuningContext) -> str | None:
    return "ONNX Runtime has no fast GPU kernels for it" if is_on_gpu(context) else None


def _why_no_scales(context: TuningContext) -> str | None:
    return None if has_operator(context, *MATMULS) else _CALIBRATED_INT8.why_not(context)


REWRITES = Rewrites(
    passes=(
        Pass(pin_image_size, PassPhase.STRUCTURE, (RESHAPE_STEM,), needs=(PIN,)),
        Pass(route_experts, PassPhase.STRUCTURE, (ROUTE_EXPERTS,)),
        Pass(fuse_rotary, PassPhase.STRUCTURE, (FUSE_TRANSFORMER,), device=DeviceKind.CPU),
        Pass(fuse_caches, PassPhase.STRUCTURE, (FIXED_CACHE,)),
        Pass(fuse_attention, PassPhase.STRUCTURE, (FUSE_TRANSFORMER,)),
        Pass(pack_projections, PassPhase.STRUCTURE, (PACK_PROJECTIONS,), needs=(FUSE_TRANSFORMER,)),
        Pass(drop_projection_biases, PassPhase.STRUCTURE, (FUSE_TRANSFORMER,)),
        Pass(fuse_gelus_and_norms, PassPhase.STRUCTURE, (FUSE_TRANSFORMER,)),
        Pass(divide_by_roots, PassPhase.STRUCTURE, (FUSE_TRANSFORMER,), device=DeviceKind.CPU),
        Pass(pool_first, PassPhase.STRUCTURE, (RESHAPE_STEM,)),
        Pass(fold_constants, PassPhase.STRUCTURE, (RESHAPE_STEM,)),
        Pass(space_to_depth, PassPhase.CALIBRATED, (RESHAPE_STEM,)),
        Pass(fold_constants, PassPhase.CALIBRATED, (RESHAPE_STEM,)),
        EVEN_OUT,
        Pass(narrow_io, PassPhase.PRECISION, (NARROW_IO,)),
        Pass(separate_rows, PassPhase.SHAPES, precision=Precision.INT8),
        Pass(fuse_products, PassPhase.SHAPES, precision=Precision.INT8),
        Pass(_pin_unless_cached, PassPhase.SHAPES, (PIN,)),
        Pass(make_sizes_on_device, PassPhase.SHAPES, (PIN,), device=DeviceKind.CUDA),
        Pass(fuse_constant_embeddings, PassPhase.SHAPES, (FUSE_TRANSFORMER,), needs=(PIN,), device=DeviceKind.CUDA),
        Pass(give_caches_room, PassPhase.SHAPES, (FIXED_CACHE,)),
        # In the other precisions, attention is faster still with its projections packed into it.
        Pass(use_standard_attention, PassPhase.SHAPES, (FUSE_TRANSFORMER,), precision=Precision.INT8),
    ),
    precisions=(
        FP32,
        TF32,
        replace(FP16, lowering=_fp16),
        replace(
            BF16,
            requires=(*BF16.requires, Requirement("mostly MatMuls", _why_no_bf16)),
            lowering=_bf16,
            opset=USUAL_OPSET,
        ),
        PrecisionSupport(
            Precision.INT8,
            (
                Requirement("a CPU", _why_no_int8),
                WEIGHTED_LAYERS,
                Requirement("a MatMul or samples", _why_no_scales, "int8"),
            ),
            _int8,
            (QUANTIZATION, ROUNDING),
        ),
        few_bits(Precision.INT8_WEIGHTS, CPU),
        few_bits(Precision.INT4_WEIGHTS, CPU),
    ),
)
