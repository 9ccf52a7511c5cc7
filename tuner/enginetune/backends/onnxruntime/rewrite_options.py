"""The options of ONNX Runtime's passes."""

from collections.abc import Mapping
from dataclasses import replace
from enum import StrEnum

from enginetune.api.spec import Precision
from enginetune.backends.context import TuningContext
from enginetune.backends.options import shared
from enginetune.backends.options.conditions import (
    CPU,
    MATMULS,
    calibration,
    condition,
    has_operator,
    has_samples,
    is_convolutional,
    is_on_gpu,
    runs_in_bulk,
)
from enginetune.backends.options.option import Option, OptionStage, one_of
from enginetune.backends.options.shared import PIN_DIMENSIONS, has_axis_to_pin, pays_for_spare_rows

_FLOATS = frozenset({Precision.FP32, Precision.TF32, Precision.FP16, Precision.BF16})
_STATIC_SCALES = calibration(Precision.INT8, "Static int8")


class Quantization(StrEnum):
    """A way to find the scales of int8 activations on a CPU."""

    DYNAMIC = "dynamic"
    BALANCED = "balanced"
    STATIC = "static"


def may_have_attention(context: TuningContext) -> bool:
    return has_operator(context, "Softmax", "Attention") and has_operator(context, "MatMul")


def _may_have_experts(context: TuningContext) -> bool:
    operators = context.model.info.facts.operators
    return operators.keys() >= {"Equal", "Gemm", "Sigmoid", "Split", "TopK", "Where"} and "Conv" not in operators


def _pinned_if_dynamic(context: TuningContext) -> Mapping[Option, str]:
    """Requires that dynamic axes are pinned, since reshaping the stem needs the size of an image."""
    return {PIN: "1"} if has_axis_to_pin(context) else {}


def _quantizations(context: TuningContext) -> tuple[str, ...]:
    return tuple(m.value for m in Quantization if m is not Quantization.STATIC or not _STATIC_SCALES.why_not(context))


def _likeliest_quantization(context: TuningContext) -> str:
    if is_convolutional(context) and Quantization.STATIC in _quantizations(context):
        return Quantization.STATIC.value
    # With samples its outliers are evened out, and one scale will do. A decoder's first token outgrows any such scale.
    if has_samples(context) and not context.model.calls.rules.state:
        return (Quantization.STATIC if max(context.batch_sizes) > 1 else Quantization.DYNAMIC).value
    return Quantization.BALANCED.value


PIN = replace(
    PIN_DIMENSIONS,
    first_guess=lambda c: "1" if is_on_gpu(c) or (may_have_attention(c) and not pays_for_spare_rows(c)) else None,
)
FUSE_TRANSFORMER = Option(
    "fuse_transformer",
    OptionStage.GRAPH,
    "Fuses attention, layer norm and GELU, and on a CPU rotary positions",
    requires=(condition("a Softmax and a MatMul", may_have_attention),),
    first_guess="1",
    fragile=True,
)
PACK_PROJECTIONS = Option(
    "pack_projections",
    OptionStage.GRAPH,
    "Computes query, key and value in one MatMul",
    # On a GPU, packing saves a kernel, which is what small batches wait for, and costs a pass over memory.
    first_guess=lambda context: None if is_on_gpu(context) and runs_in_bulk(context) else "1",
    # A packed MatMul is hidden inside its attention node, where it cannot be quantized.
    precisions=_FLOATS,
    needs={FUSE_TRANSFORMER: "1"},
    computes_weights=True,
)
ROUTE_EXPERTS = Option(
    "route_experts",
    OptionStage.GRAPH,
    "Runs only the experts that a token has chosen. They then stay in fp32",
    requires=(CPU, condition("a mixture of experts", _may_have_experts)),
    first_guess="1",
    fragile=True,
    computes_weights=True,
    skips_weights=True,
)
RESHAPE_STEM = replace(shared.RESHAPE_STEM, needs=_pinned_if_dynamic)
QUANTIZATION = Option(
    "quantization",
    OptionStage.GRAPH,
    "Where the scales of int8 activations come from",
    takes=one_of(*(method.value for method in Quantization)),
    default=Quantization.DYNAMIC.value,
    requires=(CPU, condition("a MatMul", lambda context: has_operator(context, *MATMULS))),
    searched_values=_quantizations,
    first_guess=_likeliest_quantization,
    precisions=frozenset({Precision.INT8}),
    computes_weights=True,
    limited_by=_STATIC_SCALES,
)
