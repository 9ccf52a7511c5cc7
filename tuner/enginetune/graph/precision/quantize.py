"""Quantizes MatMuls and convolutions to int8 or fp8."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import Editor, attribute, constant, kind, operands, sole_reader, typed
from enginetune.graph.precision.probe import Range, channel_peaks
from enginetune.graph.precision.rounding import LayerInputs, Levels
from enginetune.graph.stages import GraphStage
from enginetune.model.prepared import Array, PreparedModel

_PER_CHANNEL_OPSET = 13
_LARGEST = {ir.DataType.INT8: 127, ir.DataType.FLOAT8E4M3FN: 448}
TINY = 1e-20
_LEAST_PEAK = 2**-24  # The smallest number of fp16. A row of zeros is divided by it.


def quantizable(model: ir.Model, *, static: bool) -> list[ir.Node]:
    """Lists the MatMuls of a variable and an fp32 weight, and with static scales the convolutions too."""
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


def input_peaks(model: PreparedModel, stage: GraphStage) -> dict[str, Array]:
    """Returns the largest magnitude of each channel, for the input of each MatMul that can be quantized."""
    nodes = quantizable(stage.load(), static=False)
    return channel_peaks(model, stage, {str(operands(node)[0].name): len(weight_columns(node)) for node in nodes})


def by_source(nodes: Iterable[ir.Node]) -> dict[ir.Value, list[ir.Node]]:
    readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        readers[operands(node)[0]].append(node)
    return readers


def quantize_static(
    model: ir.Model,
    nodes: Mapping[ir.Node, Range],
    dtype: ir.DataType,
    cpu_ranges: Mapping[str, Range] | None,
    inputs: Mapping[ir.Node, LayerInputs],
    *,
    per_channel: bool = True,
    per_row: bool = False,
) -> None:
    """Puts Q/DQ nodes before these nodes, whose inputs have these ranges.

    A GPU wants symmetric scales, and no more than that. Runtimes on a CPU, for which `cpu_ranges` has the range of
    every tensor, want unsigned activations and fuse a convolution only if its output is quantized too. Without
    `per_channel`, all weights that one tensor is multiplied by have one scale, so that they can be packed. The
    weights of the nodes in `inputs` are rounded for those rows. With `per_row`, a MatMul's input needs no range.
    """
    editor, on_cpu = Editor(model), cpu_ranges is not None
    rounded: dict[ir.Value, ir.Value] = {}
    rounded_rows: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
    sources, peaks = {node: operands(node)[0] for node in nodes}, dict[ir.Value, float]()
    for node, source in () if per_channel else sources.items():
        peaks[source] = max(peaks.get(source, 0), float(np.abs(weight_columns(node)).max()))
    for node, seen in nodes.items():
        _quantize_weight(editor, node, dtype, on_cpu, peaks.get(sources[node]), inputs.get(node))
        source = operands(node)[0]
        if per_row and node.op_type != "Conv":
            if source not in rounded_rows:
                rounded_rows[source] = _round_rows(editor, node, source, dtype)
            _read_rows(editor, node, *rounded_rows[source])
            continue
        if source not in rounded:
            rounded[source] = _round_trip(editor, node, source, seen, ir.DataType.UINT8 if on_cpu else dtype)
        for reader, index in tuple(source.uses()):
            # A residual that reads the same 8 bits saves keeping a wide copy.
            if reader is node or (node.op_type == "Conv" and kind(reader) == "Add" and reader.graph is node.graph):
                reader.replace_input_with(index, rounded[source])
        if cpu_ranges is not None and node.op_type == "Conv":
            result = (sole_reader(node.outputs[0], "Relu") or node).outputs[0]
            if not result.is_graph_output():
                uses = tuple(result.uses())
                coarse = _round_trip(editor, node, result, cpu_ranges[str(result.name)], ir.DataType.UINT8)
                rounded[coarse] = coarse
                for reader, index in uses:
                    reader.replace_input_with(index, coarse)
    editor.finish()


def _round_trip(editor: Editor, near: ir.Node, value: ir.Value, seen: Range, dtype: ir.DataType) -> ir.Value:
    step, zero = seen.peak / _LARGEST.get(dtype, 1), 0
    if dtype == ir.DataType.UINT8:
        step = max(max(seen.high, 0) - min(seen.low, 0), TINY) / 255
        zero = round(-min(seen.low, 0) / step)
    scale = editor.constant(_stored(np.array(step), value), f"{value.name}/scale")
    zero_point = editor.constant(np.array(zero).astype(dtype.numpy()), f"{value.name}/zero")
    levels = editor.add(near, "QuantizeLinear", value, scale, zero_point)
    result = editor.add(near, "DequantizeLinear", levels, scale, zero_point)
    return typed(result, value)


def _round_rows(editor: Editor, near: ir.Node, value: ir.Value, dtype: ir.DataType) -> tuple[ir.Value, ir.Value]:
    """Returns each row over its own largest magnitude in 8 bits, and those magnitudes.

    Nothing is clipped then, and the outlier that most rows of a transformer have is kept exactly.
    """
    peaks = editor.add(near, "ReduceMax", editor.add(near, "Abs", value), editor.integers([-1]))
    least = editor.constant(np.array(_LEAST_PEAK, (value.dtype or ir.DataType.FLOAT).numpy()), "least_peak")
    peaks = typed(editor.add(near, "Max", peaks, least), value)
    shares = typed(editor.add(near, "Div", value, peaks), value)
    return _round_trip(editor, near, shares, Range(-1, 1), dtype), peaks


def _read_rows(editor: Editor, node: ir.Node, shares: ir.Value, peaks: ir.Value) -> None:
    """Has a MatMul read rounded rows, and multiplies its sums by their peaks before a Gemm's bias is added."""
    sums, bias = node.outputs[0], operands(node)[2:]
    node.resize_inputs(2)
    node.replace_input_with(0, shares)
    result = scaled = typed(editor.add(node, "Mul", sums, peaks), peaks)
    if bias:
        result = typed(editor.add(node, "Add", scaled, *bias), peaks)
    editor.replace(sums, result, but=scaled.producer())


def _quantize_weight(
    editor: Editor, node: ir.Node, dtype: ir.DataType, on_cpu: bool, peak: float | None, inputs: LayerInputs | None
) -> None:
    value, columns = operands(node)[1], weight_columns(node)
    axis = 0 if node.op_type == "Conv" or attribute(node, "transB", 0) else 1
    scale = _stored(
        cpu_scale(columns) if on_cpu else np.abs(columns).max(axis=0, initial=peak or 0) / _LARGEST[dtype], value
    )
    if on_cpu:
        steps = cpu_levels(columns, scale, inputs)
    else:
        steps = inputs.rounded(columns, Levels(scale.astype(np.float32))) if inputs else columns / scale
    levels = as_weight(node, steps)
    levels = np.clip(np.rint(levels) if dtype == ir.DataType.INT8 else levels, -_LARGEST[dtype], _LARGEST[dtype])
    parts = {"quantized": levels.astype(dtype.numpy()), "scale": scale, "zero": np.zeros(len(scale), dtype.numpy())}
    stored = [editor.constant(array, f"{value.name}/{role}") for role, array in parts.items()]
    node.replace_input_with(1, editor.add(node, "DequantizeLinear", *stored, axis=axis))


def _stored(scale: Array, value: ir.Value) -> Array:
    dtype = (value.dtype or ir.DataType.FLOAT).numpy()
    return np.asarray(np.maximum(scale, max(TINY, float(np.finfo(dtype).smallest_subnormal))), dtype)


def weight_columns(node: ir.Node) -> Array:
    """Returns the weight with a column for each output channel, and its rows in the order in which they are summed."""
    weight = np.asarray(constant(node.inputs[1]), np.float32)
    if node.op_type == "Conv":
        return np.moveaxis(weight, 1, -1).reshape(len(weight), -1).T
    return weight.T if attribute(node, "transB", 0) else weight


def as_weight(node: ir.Node, columns: Array) -> Array:
    """Undoes `weight_columns`."""
    if node.op_type == "Conv":
        shape = np.asarray(constant(node.inputs[1])).shape
        return np.moveaxis(columns.T.reshape(shape[0], *shape[2:], shape[1]), -1, 1)
    return columns.T if attribute(node, "transB", 0) else columns


def cpu_levels(columns: Array, scale: Array, inputs: LayerInputs | None, factors: Array | int = 1) -> Array:
    """Rounds a weight to its `cpu_scale`: for these inputs times `factors`, or else to the nearest levels."""
    if inputs is None:
        return np.asarray(np.rint(columns / scale))
    return inputs.rounded(columns, Levels(scale, limits_pairs=True), factors)


def cpu_scale(columns: Array) -> Array:
    """Returns scales that are safe on any CPU.

    Without VNNI, x86 adds neighbouring products in 16 bits, which saturates if their weights sum to over 128.
    """
    pairs = columns[: len(columns) - 1 : 2] + columns[1::2]
    peak = np.maximum(np.abs(columns).max(axis=0), np.abs(pairs).max(axis=0, initial=0))
    return np.asarray(np.maximum(peak / 127, TINY), np.float32)
