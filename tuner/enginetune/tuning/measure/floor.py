"""Finds a call's floor: counts its operations and values, and measures the most of both that the device handles."""

import itertools
import math
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from enginetune.api.signature import Signature, TensorSpec
from enginetune.api.spec import DeviceKind, Goal, Io, Precision
from enginetune.backends.base import LoadRequest
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.option import LayerKind, layer_kind
from enginetune.backends.registry import BASELINE
from enginetune.device.host import usable_cores
from enginetune.graph.ir.edit import attribute, operands
from enginetune.graph.ir.fold import pin
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.passes.normalize import normalize
from enginetune.graph.recipe import MODEL_FILE
from enginetune.model.prepared import Array, PreparedModel
from enginetune.runtime.engine import Engine
from enginetune.tuning.measure import timing
from enginetune.tuning.measure.messages import OperationCount, Rates
from enginetune.tuning.measure.workloads import workload

# The side of a square matrix that keeps the device busy, and of one that no cache holds.
_BUSY = {DeviceKind.CPU: 1024, DeviceKind.CUDA: 4096}
_UNCACHED = {DeviceKind.CPU: 6144, DeviceKind.CUDA: 8192}
# Enough for the casts at the ends not to count.
_LAYERS = {DeviceKind.CPU: 2, DeviceKind.CUDA: 8}
_SECONDS = 0.15

MEASURABLE = {
    DeviceKind.CPU: (Precision.FP32, Precision.INT8),
    DeviceKind.CUDA: (Precision.FP32, Precision.TF32, Precision.FP16, Precision.BF16),
}
"""The precisions in which ONNX Runtime multiplies matrices at the device's full rate. bf16 has that of fp16."""


def count_operations(model: PreparedModel, batch_size: int) -> OperationCount:
    """Counts the arithmetic of the convolutions, MatMuls and attention in one call at the usual shape."""
    signature, graph = model.info.signature, ir.load(model.path)
    sizes = {name: dim.opt for name, dim in signature.dims.items()}
    sizes |= {signature.batch_dim: batch_size} if signature.batch_dim else {}
    ranges = {name: (size, size) for name, size in sizes.items()}
    normalize(graph, 1, ranges)
    shapes = pin(graph, sizes, ranges)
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
    return OperationCount(operations=operations, values=values, weights=sum(weights.values()))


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


def peak_rates(device: DeviceKind, precision: Precision, scratch: Path) -> Rates:
    side, generator = _BUSY[device], np.random.default_rng(0)
    square = generator.standard_normal((side, side), np.float32)
    busy = _seconds(_products(square, precision, _LAYERS[device]), square, device, precision, scratch)
    large = np.ones((_UNCACHED[device],) * 2, np.float32)
    nodes = [helper.make_node("MatMul", ["w", "x"], ["y"])]
    reading = _seconds(_graph(nodes, large[:1], len(large), 1), large, device, Precision.FP32, scratch)
    return Rates(operations=_LAYERS[device] * 2 * side**3 / busy, memory_bytes=large.nbytes / reading)


def _products(square: Array, precision: Precision, layers: int) -> onnx.GraphProto:
    side = len(square)
    if precision is Precision.INT8:
        weight, kind = (16 * square).astype(np.int8), onnx.TensorProto.UINT8
    else:
        is_half = precision in (Precision.FP16, Precision.BF16)
        weight = (square / side**0.5).astype(np.float16 if is_half else np.float32)
        kind = helper.np_dtype_to_tensor_dtype(weight.dtype)
    operator = "MatMulInteger" if precision is Precision.INT8 else "MatMul"
    names, nodes = ["x", *(f"product{number}" for number in range(layers))], []
    for before, after in itertools.pairwise(names):
        nodes += [helper.make_node("Cast", [before], [f"{before}.cast"], to=kind)]
        nodes += [helper.make_node(operator, [f"{before}.cast", "w"], [after])]
    return _graph([*nodes, helper.make_node("Cast", names[-1:], ["y"], to=onnx.TensorProto.FLOAT)], weight, side, side)


def _graph(nodes: list[onnx.NodeProto], weight: Array, side: int, rows: int) -> onnx.GraphProto:
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [side, side])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [rows, side])
    return helper.make_graph(nodes, "peak", [x], [y], [numpy_helper.from_array(weight, "w")])


def _seconds(graph: onnx.GraphProto, x: Array, device: DeviceKind, precision: Precision, scratch: Path) -> float:
    inputs, outputs = (
        [TensorSpec(name=v.name, dtype="float32", shape=[d.dim_value for d in v.type.tensor_type.shape.dim])]
        for v in (graph.input[0], graph.output[0])
    )
    options = {"intra_op_num_threads": str(usable_cores())} if device is DeviceKind.CPU else {}
    candidate = Candidate(backend=BASELINE, precision=precision, batch_size=1, options=options)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        onnx.save(
            helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]),
            Path(folder, MODEL_FILE),
        )
        signature = Signature(inputs=inputs, outputs=outputs)
        with Engine(LoadRequest(Path(folder), candidate), signature, device) as engine:
            calls = workload(engine, {"x": x}, Io.DEVICE if device is DeviceKind.CUDA else Io.HOST)
            return timing.measure(calls, Goal.LATENCY, _SECONDS).latency_ms.p50 / 1000
