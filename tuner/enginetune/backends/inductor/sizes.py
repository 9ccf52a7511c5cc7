"""Computes on shapes without making tensors of them, so that sizes stay symbolic for the compiler."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from enginetune.backends.inductor.scope import Scope
from enginetune.graph.ir.edit import attribute, kind, operands
from enginetune.graph.ir.shapes import SIZE_ARITHMETIC
from enginetune.model.prepared import Array


def _elementwise(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda _, *arrays: functools.reduce(np.frompyfunc(function, 2, 1), arrays)


def _comparison(holds: Callable[[Any, Any], Any], fails: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def settled(first: Any, second: Any) -> bool:
        if not (answer := statically_known_true(holds(first, second))) and not statically_known_true(
            fails(first, second)
        ):
            raise ValueError("it depends on the sizes")
        return answer

    return lambda node, *arrays: np.asarray(_elementwise(settled)(node, *arrays), bool)


def _divide(first: Any, second: Any) -> Any:
    """Divides towards zero as ONNX does, where Python would round down."""
    if statically_known_true(first < 0) or statically_known_true(second < 0):
        raise ValueError("not a size")
    return first // second


def _product(node: ir.Node, sizes: Array, *_: Array) -> Array:
    (_length,) = sizes.shape
    return np.array([math.prod(sizes)], object).reshape([1] * attribute(node, "keepdims", 1))


_ARITHMETIC: dict[str, Callable[..., Any]] = SIZE_ARITHMETIC | {
    "Div": _elementwise(_divide),
    "Equal": _comparison(operator.eq, operator.ne),
    "Greater": _comparison(operator.gt, operator.le),
    "Less": _comparison(operator.lt, operator.ge),
    "Max": _elementwise(torch.sym_max),
    "Min": _elementwise(torch.sym_min),
    "Mod": _elementwise(lambda first, second: first - second * _divide(first, second)),
    "Neg": lambda _, sizes: -sizes,
    "ReduceProd": _product,
    "Transpose": lambda node, sizes: sizes.transpose(attribute(node, "perm")),
}


def computed_sizes(scope: Scope, node: ir.Node) -> Array | None:
    """Returns the node's output if it is arithmetic on sizes, or None if it has to be computed on tensors."""
    if kind(node) not in _ARITHMETIC or all(value.const_value is not None for value in operands(node)):
        return None
    arrays = [None if value is None else scope.known(value) for value in node.inputs]
    if sum(array is not None and array.dtype.kind in "Oib" for array in arrays) < len(operands(node)):
        return None
    try:
        result = _ARITHMETIC[node.op_type](node, *arrays)
    except (TypeError, ValueError):
        return None
    return result if isinstance(result, np.ndarray) else np.array(result, object)
