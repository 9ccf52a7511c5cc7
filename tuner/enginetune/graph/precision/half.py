"""Converts a graph to fp16 or bf16, and its inputs and outputs to fp16."""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir

from enginetune.graph.ir.edit import Editor, attribute, kind, made_by, operands, subgraphs
from enginetune.graph.stages import PassInput
from enginetune.model.prepared import Array

_LARGEST = {ir.DataType.FLOAT16: 65504.0, ir.DataType.BFLOAT16: 3.389e38}

# These only move numbers, so they take the type that their input comes in.
MOVING = {
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad"),
    *("Reshape", "Shape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"),
}
STANDARD_OPERATORS = frozenset(
    {
        *MOVING,
        *("Abs", "Add", "Attention", "AveragePool", "BatchNormalization", "Clip", "Conv", "ConvTranspose", "Div"),
        *("Einsum", "Elu", "Erf", "Exp", "Gelu", "Gemm", "GlobalAveragePool", "GlobalMaxPool", "GRU", "HardSigmoid"),
        *(
            "HardSwish",
            "InstanceNormalization",
            "IsNaN",
            "LayerNormalization",
            "LeakyRelu",
            "Log",
            "LogSoftmax",
            "LSTM",
        ),
        *("MatMul", "Max", "MaxPool", "Min", "Mul", "Neg", "Pow", "PRelu", "Reciprocal", "ReduceMax", "ReduceMean"),
        *("ReduceMin", "ReduceSum", "Relu", "Resize", "RMSNormalization", "RotaryEmbedding", "Selu", "Sigmoid"),
        *("Softmax", "Softplus", "Sqrt", "Sub", "Sum", "Tanh", "Where"),
    }
)
"""The operators that runtimes have 16-bit GPU kernels for. Any other might silently run on the CPU."""


def convertible(model: ir.Model, dtype: ir.DataType, operators: Collection[str]) -> list[ir.Node]:
    """Lists the nodes that can compute in a 16-bit type."""
    settled = _settled_by_shapes(model)
    settled |= _angles(model, settled)
    return [
        node
        for node in model.graph.all_nodes()
        if kind(node) in operators
        and node not in settled
        and all(value.dtype is not None for value in (*operands(node), node.outputs[0]))
        and _float_inputs(node, dtype, model.opset_imports.get("", 0))
    ]


def computes(node: ir.Node) -> bool:
    return kind(node) not in MOVING


def to_half(model: ir.Model, dtype: ir.DataType, keep: Collection[str], operators: Collection[str]) -> int:
    """Converts all but the kept nodes, with casts where types meet. Returns how many now compute in 16 bits."""
    editor = Editor(model)
    narrow: dict[ir.Value, ir.Value] = {}
    exact: set[ir.Value] = set()
    chosen = {node for node in convertible(model, dtype, operators) if node.name not in keep}
    converted = 0
    for node in list(model.graph.all_nodes()):
        if node not in chosen or (not computes(node) and exact.intersection(operands(node))):
            exact.update(node.outputs if node.name in keep or node in chosen else ())
            continue
        converted += computes(node)
        for index in _float_inputs(node, dtype, editor.opset):
            wide = node.inputs[index]
            assert wide is not None
            if wide not in narrow:
                narrow[wide] = _narrowed(editor, wide, dtype, node)
            node.replace_input_with(index, narrow[wide])
        for output in node.outputs[:1] if node.op_type == "LayerNormalization" else node.outputs:
            if output.dtype == ir.DataType.FLOAT:
                wide = editor.add(node, "Cast", output, to=ir.DataType.FLOAT)
                wide.dtype = ir.DataType.FLOAT
                editor.replace(output, wide, but=wide.producer())
                output.type, narrow[wide] = ir.TensorType(dtype), output
    editor.finish()
    # The branches of an If may each have a constant of one name, and the converted ones all go in the main graph.
    taken = Editor(model).value_names
    for wide, value in narrow.items():
        if value.is_initializer() and wide.name not in taken:
            value.name = wide.name
            taken.add(wide.name)
    return converted


def rounded(array: Array, dtype: ir.DataType) -> Array:
    """Rounds to a 16-bit type, keeping finite numbers finite.

    A mask's "minus infinity" leaves room for the score that is added to it.
    """
    limit = _LARGEST[dtype]
    if array.size and not -limit <= array.min() <= array.max() <= limit:
        bound = np.where(np.abs(array) >= 1e29, limit / 2, limit)
        array = np.where(np.isfinite(array), np.clip(array, -bound, bound), array)
    return array.astype(dtype.numpy())


def unrounded(array: Array) -> Array:
    """Returns numbers that were rounded to fp16 with a mask's "minus infinity" as low again as it has to be in fp32."""
    limit = _LARGEST[ir.DataType.FLOAT16]
    return np.where(array == -limit / 2, -1e30, np.where(array == -limit, -1e9, array)).astype(np.float32)


def _narrowed(editor: Editor, wide: ir.Value, dtype: ir.DataType, reader: ir.Node) -> ir.Value:
    if wide.const_value is not None:
        return editor.constant(rounded(wide.const_value.numpy(), dtype), f"{wide.name}/{dtype.short_name()}")
    # The cast goes in the graph that holds the value, where all its readers can see it.
    assert wide.graph is not None
    near = wide.producer() or (reader if reader.graph is wide.graph else wide.graph[0])
    cast = made_by(wide, "Cast")
    value = editor.add(near, "Cast", cast.inputs[0] if cast else wide, to=dtype)
    value.dtype = dtype
    return value


def _float_inputs(node: ir.Node, dtype: ir.DataType, opset: int) -> list[int]:
    """Lists the positions of the fp32 inputs that change type with the node. A Resize's scales, for one, do not."""
    floats = [index for index, value in enumerate(node.inputs) if value and value.dtype == ir.DataType.FLOAT]
    if node.domain:
        return floats
    try:
        formal = onnx.defs.get_schema(node.op_type, opset).inputs
    except onnx.defs.SchemaError:
        return []
    allowed = [i for i in floats if f"tensor({dtype.name.lower()})" in formal[min(i, len(formal) - 1)].types]
    if node.op_type == "Resize":
        return allowed[:1]
    return allowed if allowed[:1] == floats[:1] else []


def _settled_by_shapes(model: ir.Model) -> set[ir.Node]:
    """Finds the nodes that read no input's content. They compute sizes and positions, which 16 bits would round."""
    settled: set[ir.Node] = set()
    sources: set[ir.Node | None] = set()
    for node in model.graph.all_nodes():
        if not subgraphs(node) and all(v.const_value is not None or v.producer() in sources for v in operands(node)):
            settled.add(node)
        if node in settled or kind(node) in ("Shape", "Size"):
            sources.add(node)
    return settled


def _angles(model: ir.Model, settled: Collection[ir.Node]) -> set[ir.Node]:
    """Finds the nodes that turn integers into a sine. In 16 bits, the angle of position 2,000 is off by a radian."""
    counted: set[ir.Node | None] = set(settled)
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        floats = [value for value in operands(node) if value.dtype == ir.DataType.FLOAT and value.const_value is None]
        if all(value.producer() in counted for value in floats) and not subgraphs(node):
            counted.add(node)
    found: set[ir.Node] = set()
    for node in reversed(nodes):
        readers = (reader for output in node.outputs for reader in output.consumers())
        if node in counted and (kind(node) in ("Cos", "Sin") or (_gives_floats(node) and found.intersection(readers))):
            found.add(node)
    return found


def _gives_floats(node: ir.Node) -> bool:
    return node.outputs[0].dtype == ir.DataType.FLOAT


def narrow_io(model: ir.Model, _: PassInput) -> int:
    """Moves the casts at the graph's edges out of it, so that half as many bytes travel to and from the device."""
    editor, count = Editor(model), 0
    for value in model.graph.inputs:
        casts = value.consumers()
        types = {attribute(cast, "to") if kind(cast) == "Cast" else None for cast in casts}
        if value.dtype == ir.DataType.FLOAT and types == {ir.DataType.FLOAT16} and not value.is_graph_output():
            value.type = ir.TensorType(ir.DataType.FLOAT16)
            for cast in casts:
                editor.replace(cast.outputs[0], value)
            count += 1
    for index, value in enumerate(model.graph.outputs):
        source = operands(widening)[0] if (widening := made_by(value, "Cast")) else None
        is_free = source is not None and source.producer() is not None and not source.is_graph_output()
        if source and is_free and (source.dtype, value.dtype) == (ir.DataType.FLOAT16, ir.DataType.FLOAT):
            name, value.name = value.name, editor.value(value.name).name
            source.name, source.shape = name, value.shape
            model.graph.outputs[index] = source
            count += 1
    editor.finish()
    return count
