"""Counts the arithmetic that a call of a model does, and the values that it moves."""

import math
from collections import Counter

import onnx_ir as ir

from enginetune.backends.options.layers import LayerKind, layer_kind
from enginetune.graph.ir.edit import attribute, operands
from enginetune.graph.ir.fold import pin
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.passes.normalize import normalize
from enginetune.model.prepared import PreparedModel
from enginetune.tuning.measure.messages import Work


def count_work(model: PreparedModel, batch_size: int) -> Work:
    """Counts the arithmetic of the convolutions, MatMuls and attention in one call at the usual shape."""
    signature, graph = model.info.signature, ir.load(model.path)
    sizes = {name: dim.opt for name, dim in signature.dims.items()}
    sizes |= {signature.batch_dim: batch_size} if signature.batch_dim else {}
    normalize(graph, 1, sizes)
    shapes = pin(graph, sizes, sizes)
    operations, values = Counter[LayerKind](), Counter[LayerKind]()
    weights: dict[ir.Value, int] = {}
    for node in graph.graph:
        tensors = [*operands(node), node.outputs[0]]
        if not (kind := layer_kind(node.op_type)) or None in (counts := [_count(shapes, each) for each in tensors]):
            continue
        own = {each: count for each, count in zip(tensors, counts, strict=True) if count and _is_weight(each)}
        if kind is LayerKind.MATMUL and not own:
            kind = LayerKind.ATTENTION  # Queries by keys, or scores by values.
        operations[kind] += 2 * _multiplications(node, shapes)
        values[kind] += sum(filter(None, counts))
        weights |= own
    return Work(operations=operations, values=values, weights=sum(weights.values()))


def _count(shapes: Shapes, value: ir.Value) -> int | None:
    shape = shapes.of(value)
    return math.prod(shape) if shape is not None and all(isinstance(size, int) for size in shape) else None


def _is_weight(value: ir.Value) -> bool:
    producer = value.producer()
    if producer is not None and producer.op_type in ("Cast", "DequantizeLinear", "Transpose"):
        return _is_weight(operands(producer)[0])
    return value.const_value is not None


def _multiplications(node: ir.Node, shapes: Shapes) -> int:
    inputs, output = [shapes.of(value) or () for value in operands(node)], shapes.of(node.outputs[0]) or ()
    count: int = 0
    match node.op_type:
        case "Conv" | "ConvInteger" | "FusedConv":
            count = math.prod(output) * math.prod(inputs[1][1:])
        case "QLinearConv":
            count = math.prod(output) * math.prod(inputs[3][1:])
        case "ConvTranspose":
            count = math.prod(inputs[0]) * math.prod(inputs[1][1:])
        case "Gemm":
            count = math.prod(output) * inputs[0][0 if attribute(node, "transA", 0) else 1]
        case "MatMul" | "MatMulInteger" | "QLinearMatMul" | "DynamicQuantizeMatMul":
            count = math.prod(output) * inputs[0][-1]
        case "Attention" if not node.domain:
            count = (math.prod(inputs[0]) + math.prod(output)) * inputs[1][-2]
    return count
