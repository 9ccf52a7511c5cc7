"""Computes on shapes without making tensors of them, so that sizes stay symbolic for the compiler."""

import contextlib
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

_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_OF_RATIOS = ("Add", "Cast", "Ceil", "Div", "Floor", "Mul", "Sub")
# A product of a size with a multiple of one over this is exact in fp32, so that it rounds as the ratio does.
_FINEST = 64
_MOST_SIZES = 8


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
    "GreaterOrEqual": _comparison(operator.ge, operator.lt),
    "LessOrEqual": _comparison(operator.le, operator.gt),
    "Less": _comparison(operator.lt, operator.ge),
    "Max": _elementwise(torch.sym_max),
    "Min": _elementwise(torch.sym_min),
    "Mod": _elementwise(lambda first, second: first - second * _divide(first, second)),
    "Neg": lambda _, sizes: -sizes,
    "ReduceProd": _product,
    "Transpose": lambda node, sizes: sizes.transpose(attribute(node, "perm")),
}


def _ratio(scope: Scope, value: ir.Value) -> tuple[Array, int] | None:
    """Returns a float that is worked out from sizes, as in ceil(height / 8), as numerators over one denominator."""
    if value.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return None
    if value.const_value is not None:
        numbers = value.const_value.numpy() * _FINEST if value.const_value.size <= _MOST_SIZES else np.array(np.nan)
        is_exact = value.name not in scope.refittable and np.all(np.abs(numbers) < 2**31) and not np.any(numbers % 1)
        return _reduced(numbers.astype(np.int64), _FINEST) if is_exact else None
    if (node := value.producer()) is None or kind(node) not in _OF_RATIOS:
        return None
    if node.op_type == "Cast" and operands(node)[0].dtype in _INTEGERS:
        sizes = scope.results.get(operands(node)[0])
        return (sizes.astype(object), 1) if isinstance(sizes, np.ndarray) else None
    parts = []
    for each in operands(node):
        if (part := _ratio(scope, each)) is None:
            return None
        parts.append(part)
    (first, under), (second, below) = parts[0], parts[-1]
    match node.op_type:
        case "Floor" | "Ceil":
            first, under = (first + (under - 1) * (node.op_type == "Ceil")) // under, 1
        case "Add" | "Sub":
            first, under = first * below + second * (under if node.op_type == "Add" else -under), under * below
        case "Mul":
            first, under = first * second, under * below
        case "Div" if second.size == 1 and isinstance(second.item(), int) and second.item() > 0:
            # A quotient is exact in floats only after it has been rounded to a whole number.
            if not all(kind(reader) in ("Cast", "Ceil", "Floor") for reader in value.consumers()):
                return None
            first, under = first * below + 0 * second, under * second.item()
        case "Div":
            return None
    return np.asarray(first, object), under


def _reduced(numerators: Array, denominator: int) -> tuple[Array, int]:
    common = math.gcd(denominator, *numerators.ravel().tolist())
    return np.asarray(numerators // common).astype(object), denominator // common


def computed_sizes(scope: Scope, node: ir.Node) -> Array | None:
    """Returns the node's output if it is arithmetic on sizes, or None if it has to be computed on tensors."""
    if kind(node) == "Cast" and node.outputs[0].dtype in _INTEGERS and (ratio := _ratio(scope, operands(node)[0])):
        with contextlib.suppress(ValueError):
            return np.asarray(np.frompyfunc(_divide, 2, 1)(*ratio), object)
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
