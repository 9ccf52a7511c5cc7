"""Declares the passes and the precisions of Inductor.

All passes come after the lowering to a precision. So the graph that is calibrated and repaired has standard operators
only, and a layer with a node that a repair keeps in fp32 is simply not matched.
"""

from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes import common

from enginetune.api.spec import Precision
from enginetune.backends.inductor.caching.rewrite import fix_caches
from enginetune.backends.inductor.fused.layers import has_eight_bit_kernel
from enginetune.backends.inductor.packing.rewrite import pack_tokens
from enginetune.backends.options.conditions import GPU
from enginetune.backends.options.shared import FIXED_CACHE_ON_GPU, NARROW_IO, PACK_TOKENS, RESHAPE_STEM
from enginetune.backends.rewriting.declarations import BF16, FP8, FP16, FP32, INT8, TF32, Pass, PassPhase, Rewrites
from enginetune.backends.rewriting.quantization import EVEN_OUT, ROUNDING, SCALES, few_bits, wants_gptq, wants_rows
from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import Editor, attribute, is_private, made_by, operands, scalar, split_constant
from enginetune.graph.passes import fusion
from enginetune.graph.passes.fusion import split_heads
from enginetune.graph.passes.normalize import assume_values, pin_dimensions
from enginetune.graph.passes.stem import pool_first, space_to_depth_in_steps
from enginetune.graph.precision.half import STANDARD_OPERATORS, narrow_io
from enginetune.graph.precision.lowering import Half, Lowering, StaticQuantizer
from enginetune.graph.precision.weights import FEW_BITS
from enginetune.graph.stages import PassInput

_IN_16_BITS = STANDARD_OPERATORS | {"Celu", "GroupNormalization", "Mish", "Softsign", "Swish", FEW_BITS}
_STEM = replace(RESHAPE_STEM, precisions=frozenset({Precision.FP16, Precision.BF16, Precision.INT8, Precision.FP8}))
# The casts are fused into the first and the last kernel, so narrow tensors save only their copies.
_NARROW_IO = replace(NARROW_IO, searched_with=None)


class _Quantizer(StaticQuantizer):
    """Leaves in fp16 the layers for which no 8-bit kernel pays: grouped ones, and those with few or odd channels."""

    def candidates(self, graph: ir.Model) -> list[ir.Node]:
        return list(filter(has_eight_bit_kernel, super().candidates(graph)))


def _fp16(given: PassInput) -> Half:
    return Half(given, ir.DataType.FLOAT16, _IN_16_BITS)


def _bf16(given: PassInput) -> Lowering:
    return Half(given, ir.DataType.BFLOAT16, _IN_16_BITS)


def _int8(given: PassInput) -> Lowering:
    return _Quantizer(given, ir.DataType.INT8, rest=_fp16(given), per_row=wants_rows(given), gptq=wants_gptq(given))


def _fp8(given: PassInput) -> Lowering:
    # cuBLASLt is fastest with one scale, and a float loses nothing by that.
    return _Quantizer(given, ir.DataType.FLOAT8E4M3FN, rest=_fp16(given), per_channel=False, per_row=wants_rows(given))


def _fuse_layers(graph: ir.Model, given: PassInput) -> int:
    # Equal nodes become one, so that layers share a mask, and MatMuls of equal tensors can be packed.
    fusion.merge_equal_scalars(graph)
    common.CommonSubexpressionEliminationPass()(graph)
    if fusion.unflatten_softmax(graph, shapes := given.shapes(graph)):
        shapes = given.shapes(graph)
    found = fusion.fuse_group_norm(graph, shapes) + fusion.fuse_gelu(graph)
    split_heads(graph, given.shapes(graph))
    return found + fusion.fuse_attention(graph, given.shapes(graph)) + _fold_query_scales(graph)


def _fold_query_scales(graph: ir.Model) -> int:
    """Moves into attention's scale a factor that is applied to the queries before they are split into heads."""
    editor, count = Editor(graph), 0
    for node in editor.nodes(neutral.ATTENTION):
        query = operands(node)[0]
        while is_private(query) and (move := made_by(query, "Reshape", "Transpose")):
            query = operands(move)[0]
        pair = split_constant(made_by(query, "Mul")) if is_private(query) else None
        if (
            pair
            and not len(pair[1].shape or ())
            and (scale := (scalar(pair[1]) or 0) * attribute(node, "scale", 0)) > 0
        ):
            node.attributes["scale"] = ir.AttrFloat32("scale", scale)
            editor.replace(query, pair[0])
            count += 1
    editor.finish()
    return count


REWRITES = Rewrites(
    passes=(
        Pass(assume_values, PassPhase.STRUCTURE, assumes_values=True),
        EVEN_OUT,
        Pass(narrow_io, PassPhase.PRECISION, (_NARROW_IO,)),
        Pass(pin_dimensions, PassPhase.SHAPES),
        Pass(pool_first, PassPhase.SHAPES, (_STEM,)),
        Pass(space_to_depth_in_steps, PassPhase.SHAPES, (_STEM,)),
        Pass(pin_dimensions, PassPhase.SHAPES),
        Pass(_fuse_layers, PassPhase.SHAPES),
        Pass(pack_tokens, PassPhase.SHAPES, (PACK_TOKENS,)),
        Pass(fix_caches, PassPhase.SHAPES, (FIXED_CACHE_ON_GPU,)),
    ),
    precisions=(
        FP32,
        TF32,
        replace(FP16, lowering=_fp16),
        replace(BF16, lowering=_bf16),
        replace(INT8, lowering=_int8, options=(SCALES, ROUNDING)),
        replace(FP8, lowering=_fp8, options=(SCALES,)),
        few_bits(Precision.INT8_WEIGHTS, GPU, _fp16),
        few_bits(Precision.INT4_WEIGHTS, GPU, _fp16),
    ),
)
