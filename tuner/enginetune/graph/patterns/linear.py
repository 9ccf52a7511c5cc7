"""Matches a linear layer: a MatMul with constant weights, and perhaps a constant bias."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import constant, made_by, split_constant
from enginetune.model.prepared import Array


@dataclass(frozen=True)
class Linear:
    """A matched linear layer."""

    matmul: ir.Node
    weight: Array
    bias: Array


def match_linear(value: ir.Value | None) -> Linear | None:
    """Matches the linear layer that gives a value. A layer without a bias gets zeros."""
    pair = split_constant(made_by(value, "Add"))
    matmul = made_by(pair[0] if pair else value, "MatMul")
    if value is None or matmul is None or (weight := constant(matmul.inputs[1])) is None or weight.ndim != 2:
        return None
    bias = constant(pair[1]) if pair else np.zeros(weight.shape[1], weight.dtype)
    return Linear(matmul, weight, bias) if bias is not None and bias.shape == weight.shape[1:] else None
