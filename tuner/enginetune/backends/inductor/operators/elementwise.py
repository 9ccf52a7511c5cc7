"""Operators that work on each element by itself."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from enginetune.backends.inductor.operators.table import OPERATORS, Lowering, lowers
from enginetune.backends.inductor.scope import NodeCall
from enginetune.backends.inductor.tensors import UnsupportedError
from enginetune.graph.ir import neutral

_SAME_NAME = (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Floor", "IsNaN"),
    *("Log", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sinh", "Sqrt", "Tan", "Tanh"),
    *("Add", "Greater", "Less", "Mul", "Sub", "Where"),
)
_PLAIN: dict[str, Callable[..., Tensor]] = {name: getattr(torch, name.lower()) for name in _SAME_NAME} | {
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseNot": torch.bitwise_not,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "LessOrEqual": torch.le,
    "Max": lambda *parts: functools.reduce(torch.maximum, parts),
    "Mean": lambda *parts: functools.reduce(torch.add, parts) / len(parts),
    "Min": lambda *parts: functools.reduce(torch.minimum, parts),
    "Mish": functional.mish,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Sum": lambda *parts: functools.reduce(torch.add, parts),
    "Xor": torch.logical_xor,
}


def _plain(function: Callable[..., Tensor]) -> Lowering:
    return lambda call: function(*call.every())


def _with_alpha(function: Callable[[Tensor, float], Tensor], default: float) -> Lowering:
    return lambda call: function(call[0], call.attribute("alpha", default))


OPERATORS.update({name: _plain(function) for name, function in _PLAIN.items()})
OPERATORS.update(
    Celu=_with_alpha(functional.celu, 1.0),
    Elu=_with_alpha(functional.elu, 1.0),
    LeakyRelu=_with_alpha(functional.leaky_relu, 0.01),
    Swish=_with_alpha(lambda x, alpha: x * torch.sigmoid(alpha * x), 1.0),
    ThresholdedRelu=_with_alpha(lambda x, alpha: torch.where(x > alpha, x, 0), 1.0),
)


@lowers("Gelu", neutral.GELU)
def gelu(call: NodeCall) -> Tensor:
    return functional.gelu(call[0], approximate=call.attribute("approximate", "none"))


@lowers("HardSigmoid")
def hard_sigmoid(call: NodeCall) -> Tensor:
    return torch.clamp(call[0] * call.attribute("alpha", 0.2) + call.attribute("beta", 0.5), 0, 1)


@lowers("Selu")
def selu(call: NodeCall) -> Tensor:
    alpha, gamma = call.attribute("alpha", 1.6732631921768188), call.attribute("gamma", 1.0507010221481323)
    return torch.mul(functional.elu(call[0], alpha), gamma)


@lowers("Shrink")
def shrink(call: NodeCall) -> Tensor:
    x, bias, limit = call[0], call.attribute("bias", 0.0), call.attribute("lambd", 0.5)
    return torch.where(x < -limit, x + bias, torch.where(x > limit, x - bias, 0)).to(x.dtype)


@lowers("Clip")
def clip(call: NodeCall) -> Tensor:
    x, low, high = call[0], call.optional(1), call.optional(2)
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


@lowers("Pow")
def power(call: NodeCall) -> Tensor:
    base, given = call[0], call.value(1)
    known = call.scope.known(given) if given else None
    # A plain number lets the compiler multiply instead of taking a logarithm.
    if known is not None and known.size == 1 and known.ndim <= base.ndim and known.dtype != object:
        return torch.pow(base, known.item()).to(base.dtype)
    return torch.pow(base, call[1]).to(base.dtype)


@lowers("Mod")
def modulo(call: NodeCall) -> Tensor:
    return torch.fmod(call[0], call[1]) if call.attribute("fmod", 0) else torch.remainder(call[0], call[1])


@lowers("BitShift")
def bit_shift(call: NodeCall) -> Tensor:
    return call[0] << call[1] if call.attribute("direction") == "LEFT" else call[0] >> call[1]


@lowers("IsInf")
def is_infinite(call: NodeCall) -> Tensor:
    above, below = bool(call.attribute("detect_positive", 1)), bool(call.attribute("detect_negative", 1))
    return ((call[0] == torch.inf) & above) | ((call[0] == -torch.inf) & below)


@lowers("Cast", "CastLike")
def cast(call: NodeCall) -> Tensor:
    dtype = call.type_attribute("to", call[len(call.node.inputs) - 1].dtype)
    call.ignore("round_mode")
    if dtype.is_floating_point and dtype.itemsize == 1:
        call.expect(saturate=1)
        return saturated(call[0].float(), dtype)
    call.ignore("saturate")
    return call[0].to(dtype)


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return x.clamp(limits.min, limits.max).to(dtype)


@lowers("Dropout")
def dropout(call: NodeCall) -> tuple[Tensor, Tensor]:
    call.ignore("seed", "ratio")
    call.value(1)
    if any(call.numbers(2, ())):
        raise UnsupportedError("training is not supported")
    return call[0], torch.ones_like(call[0], dtype=torch.bool)
