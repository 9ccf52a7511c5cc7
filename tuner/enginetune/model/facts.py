"""Reads the facts about a graph that decide which options can apply."""

from collections import Counter

import onnx
from onnx import TensorProto

from enginetune.api.base import fingerprint
from enginetune.model.loading.tidy import all_nodes, standard_opset
from enginetune.model.loading.weights import tensor_bytes, tensors
from enginetune.model.prepared import ModelFacts

_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "QLinear", "Integer", "NBits", "QGemm", "QAttention", "Quantized")
_FP8 = {TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2, TensorProto.FLOAT8E5M2FNUZ}
_FLOATS: dict[int, str] = {TensorProto.FLOAT: "fp32", TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}


def graph_facts(model: onnx.ModelProto) -> ModelFacts:
    nodes, weights = all_nodes(model), list(tensors(model))
    functions = {(function.domain, function.name) for function in model.functions}
    operators = [_operator(node) for node in nodes if (node.domain, node.op_type) not in functions]
    shapes = [(tensor.data_type, list(tensor.dims)) for tensor in weights]
    return ModelFacts(
        operators=dict(sorted(Counter(operators).items())),
        opset=standard_opset(model),
        weight_bytes=sum(map(tensor_bytes, weights)),
        architecture=fingerprint(operators, shapes, [value.name for value in model.graph.input]),
        precision=_precision(model, operators, weights),
        control_flow_node=next((node.name for node in nodes if node.op_type in ("If", "Loop", "Scan")), None),
    )


def _operator(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}::{node.op_type}"


def _precision(model: onnx.ModelProto, operators: list[str], weights: list[TensorProto]) -> str:
    if any(word in operator for operator in set(operators) for word in _QUANTIZED):
        return "fp8" if any(tensor.data_type in _FP8 for tensor in weights) else "int8"
    # The inputs decide for a model without weights.
    sizes = Counter(value.type.tensor_type.elem_type for value in model.graph.input)
    for tensor in weights:
        sizes[tensor.data_type] += tensor_bytes(tensor)
    return _FLOATS[max(_FLOATS, key=lambda kind: sizes[kind])]
