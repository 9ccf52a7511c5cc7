"""Computing products in 8 bits: int8 or fp8, with one scale for each output channel of a weight."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from enginetune.graph.edit import CONTRIB, Editor, attribute, constant, kind, made_by, operands, sole_reader
from enginetune.graph.probe import Span, reduce
from enginetune.model.prepared import Array

_PER_CHANNEL_OPSET = 13
_LARGEST = {ir.DataType.INT8: 127, ir.DataType.FLOAT8E4M3FN: 448}
_TINY = 1e-20
_NORMS = (
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
    *(f"{CONTRIB}::SkipLayerNormalization", f"{CONTRIB}::SkipSimplifiedLayerNormalization"),
)


def quantizable(model: ir.Model, *, static: bool) -> list[ir.Node]:
    """The products of a variable and an fp32 weight. Convolutions pay only with scales that are fixed beforehand."""
    if model.opset_imports.get("", 0) < _PER_CHANNEL_OPSET:
        return []
    return [
        node
        for node in model.graph
        if kind(node) in ("MatMul", "Gemm", *(["Conv"] if static else []))
        and operands(node)[0].const_value is None
        and (weight := operands(node)[1].const_value) is not None
        and weight.dtype == ir.DataType.FLOAT
        and (node.op_type == "Conv" or len(weight.shape) == 2)
        and (attribute(node, "transA", 0), attribute(node, "alpha", 1), attribute(node, "beta", 1)) == (0, 1, 1)
    ]


def normalized_inputs(model: ir.Model) -> dict[str, int]:
    """The widths of the products' inputs that come from a norm, whose gain makes some channels far larger than others."""
    nodes = [node for node in quantizable(model, static=False) if made_by(node.inputs[0], *_NORMS)]
    return {str(operands(node)[0].name): len(_columns(node)) for node in nodes}


def quantize_dynamic(model: ir.Model, nodes: Collection[ir.Node], peaks: Mapping[str, Array] | None) -> None:
    """Scales each input by its range in that very run.

    With `peaks`, inputs are evened out first, so that a few large numbers do not use up the 256 levels: the channels
    of the inputs named there by shifting part of their size into the weights, and every row by its own peak.
    """
    editor = Editor(model)
    readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        readers[operands(node)[0]].append(node)
    # The last first, so that an input that is another product's output is still in place.
    for source, group in reversed(readers.items()):
        near, weights, row_peak = group[0], [_columns(node) for node in group], None
        if peaks is not None and source.name in peaks:
            factor = _smoothing(peaks[source.name], weights)
            weights = [weight * factor[:, None] for weight in weights]
            source = editor.add(near, "Mul", source, editor.constant(1 / factor, f"{near.name}/smoothing"))
        if peaks is not None:
            low, high = (reduce(editor, near, operator, source, -1) for operator in ("ReduceMin", "ReduceMax"))
            tiny = editor.constant(np.array(_TINY, np.float32), "tiny")
            row_peak = editor.add(near, "Max", editor.add(near, "Neg", low), high, tiny)
            source = editor.add(near, "Mul", source, editor.add(near, "Reciprocal", row_peak))
        for node, weight in zip(group, weights, strict=True):
            name, scale = operands(node)[1].name, _cpu_scale(weight)
            levels = editor.constant(np.rint(weight / scale).astype(np.int8), f"{name}/quantized")
            result = editor.add(
                node, f"{CONTRIB}::DynamicQuantizeMatMul", source, levels, editor.constant(scale, f"{name}/scale")
            )
            if row_peak is not None:
                result = editor.add(node, "Mul", result, row_peak)
            for bias in operands(node)[2:]:
                result = editor.add(node, "Add", result, bias)
            result.dtype = ir.DataType.FLOAT
            editor.replace(node.outputs[0], result)
    editor.finish()


def quantize_static(
    model: ir.Model, nodes: Mapping[ir.Node, Span], dtype: ir.DataType, cpu_spans: Mapping[str, Span] | None
) -> None:
    """Puts Q/DQ nodes before these nodes, whose inputs have these spans.

    TensorRT wants symmetric scales, and no more than that. ONNX Runtime on a CPU, for which `cpu_spans` has the span
    of every tensor, wants unsigned activations and fuses a convolution only if its output is quantized too.
    """
    editor, on_cpu = Editor(model), cpu_spans is not None
    rounded: dict[ir.Value, ir.Value] = {}
    for node, span in nodes.items():
        _quantize_weight(editor, node, dtype, on_cpu)
        source = operands(node)[0]
        if source not in rounded:
            rounded[source] = _round_trip(editor, node, source, span, ir.DataType.UINT8 if on_cpu else dtype)
        for reader, index in tuple(source.uses()):
            # A residual that reads the same 8 bits saves keeping a wide copy.
            if reader is node or (node.op_type == "Conv" and kind(reader) == "Add" and reader.graph is node.graph):
                reader.replace_input_with(index, rounded[source])
        if cpu_spans is not None and node.op_type == "Conv":
            result = (sole_reader(node.outputs[0], "Relu") or node).outputs[0]
            if not result.is_graph_output():
                uses = tuple(result.uses())
                coarse = _round_trip(editor, node, result, cpu_spans[str(result.name)], ir.DataType.UINT8)
                rounded[coarse] = coarse
                for reader, index in uses:
                    reader.replace_input_with(index, coarse)
    editor.finish()


def _round_trip(editor: Editor, near: ir.Node, value: ir.Value, span: Span, dtype: ir.DataType) -> ir.Value:
    step, zero = span.peak / _LARGEST.get(dtype, 1), 0
    if dtype == ir.DataType.UINT8:
        step = max(max(span.high, 0) - min(span.low, 0), _TINY) / 255
        zero = round(-min(span.low, 0) / step)
    scale = editor.constant(_stored(np.array(step), value), f"{value.name}/scale")
    zero_point = editor.constant(np.array(zero).astype(dtype.numpy()), f"{value.name}/zero")
    levels = editor.add(near, "QuantizeLinear", value, scale, zero_point)
    result = editor.add(near, "DequantizeLinear", levels, scale, zero_point)
    result.dtype = value.dtype
    return result


def _quantize_weight(editor: Editor, node: ir.Node, dtype: ir.DataType, on_cpu: bool) -> None:
    value, columns = operands(node)[1], _columns(node)
    weight = np.asarray(constant(value), np.float32)
    axis = 0 if node.op_type == "Conv" or attribute(node, "transB", 0) else 1
    scale = _stored(_cpu_scale(columns) if on_cpu else np.abs(columns).max(axis=0) / _LARGEST[dtype], value)
    levels = weight / scale.reshape(-1, *[1] * (weight.ndim - 1 - axis))
    levels = np.clip(np.rint(levels) if dtype == ir.DataType.INT8 else levels, -_LARGEST[dtype], _LARGEST[dtype])
    parts = {"quantized": levels.astype(dtype.numpy()), "scale": scale, "zero": np.zeros(len(scale), dtype.numpy())}
    inputs = [editor.constant(array, f"{value.name}/{role}") for role, array in parts.items()]
    node.replace_input_with(1, editor.add(node, "DequantizeLinear", *inputs, axis=axis))


def _stored(scale: Array, value: ir.Value) -> Array:
    dtype = (value.dtype or ir.DataType.FLOAT).numpy()
    return np.asarray(np.maximum(scale, max(_TINY, float(np.finfo(dtype).smallest_subnormal))), dtype)


def _columns(node: ir.Node) -> Array:
    """The weight with a column for each output channel, and its rows in the order in which they are summed."""
    weight = np.asarray(constant(node.inputs[1]), np.float32)
    if node.op_type == "Conv":
        return np.moveaxis(weight, 1, -1).reshape(len(weight), -1).T
    return weight.T if attribute(node, "transB", 0) else weight


def _cpu_scale(columns: Array) -> Array:
    """Without VNNI, x86 adds neighbouring products in 16 bits, which saturates unless the two weights sum to 128 or less."""
    pairs = columns[: len(columns) - 1 : 2] + columns[1::2]
    peak = np.maximum(np.abs(columns).max(axis=0), np.abs(pairs).max(axis=0, initial=0))
    return np.asarray(np.maximum(peak / 127, _TINY), np.float32)


def _smoothing(input_peaks: Array, weights: list[Array]) -> Array:
    """A factor for each input channel that leaves the input and the weights equally uneven."""
    weight_peaks = np.max([np.abs(weight).max(axis=1) for weight in weights], axis=0)
    inputs, others = (np.maximum(peaks, peaks.max() / 1000 + _TINY) for peaks in (input_peaks, weight_peaks))
    return np.asarray(np.sqrt(inputs / others), np.float32)
