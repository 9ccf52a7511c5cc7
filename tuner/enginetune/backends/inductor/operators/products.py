"""Matrix products of any operands, and the conversions to and from their 8-bit operands.

Products with weights are usually lowered as layers, in `fused`. A conversion is fused into the kernel beside it.
"""

import torch
from torch import Tensor

from enginetune.backends.inductor.operators.elementwise import saturated
from enginetune.backends.inductor.operators.table import lowers
from enginetune.backends.inductor.scope import NodeCall


@lowers("MatMul")
def matmul(call: NodeCall) -> Tensor:
    first, second = call[0], call[1]
    return first @ second if first.is_floating_point() else _exactly(first, second).to(first.dtype)


@lowers("MatMulInteger")
def matmul_of_levels(call: NodeCall) -> Tensor:
    first, second, first_zero, second_zero = call[0].int(), call[1].int(), call.optional(2), call.optional(3)
    if first_zero is not None:
        first = first - (first_zero[:, None] if first_zero.ndim == 1 else first_zero)
    return _exactly(first, second if second_zero is None else second - second_zero).int()


def _exactly(first: Tensor, second: Tensor) -> Tensor:
    """Multiplies integers in fp64, which is exact up to 2**53, since a GPU has no general product of integers."""
    return (first.double() @ second.double()).long()


@lowers("Gemm")
def gemm(call: NodeCall) -> Tensor:
    first = call[0].mT if call.attribute("transA", 0) and call[0].ndim > 1 else call[0]
    second = call[1].mT if call.attribute("transB", 0) else call[1]
    alpha, beta, bias = call.attribute("alpha", 1.0), call.attribute("beta", 1.0), call.optional(2)
    product = torch.mul(first @ second, alpha)
    return product if bias is None else torch.add(product, bias, alpha=beta)


@lowers("Einsum")
def einsum(call: NodeCall) -> Tensor:
    return torch.einsum(call.attribute("equation"), *call.every())


def _spread(call: NodeCall, index: int) -> Tensor | float:
    """A scale or a zero point in fp32, shaped for the axis that it belongs to."""
    axis, block, rank = call.attribute("axis", 1), call.attribute("block_size", 0), call[0].ndim
    if (value := call.value(index)) is None:
        return 0.0
    if (known := call.scope.known(value)) is not None and known.size == 1:
        return float(known.item())
    given = call[index].float()
    if block:
        return given.repeat_interleave(block, axis).narrow(axis, 0, call[0].shape[axis])
    return given.reshape(-1, *[1] * (rank - 1 - axis % rank)) if given.numel() > 1 else given.reshape(())


@lowers("QuantizeLinear")
def quantize(call: NodeCall) -> Tensor:
    call.expect(saturate=1, precision=0)
    zero = call.optional(2)
    dtype = call.type_attribute("output_dtype", torch.uint8 if zero is None else zero.dtype)
    levels = call[0].float() / _spread(call, 1)
    return saturated((levels if dtype.is_floating_point else levels.round()) + _spread(call, 2), dtype)


@lowers("DequantizeLinear")
def dequantize(call: NodeCall) -> Tensor:
    result = (call[0].float() - _spread(call, 2)) * _spread(call, 1)
    return result.to(call.type_attribute("output_dtype", call[1].dtype))


@lowers("DynamicQuantizeLinear")
def quantize_by_range(call: NodeCall) -> tuple[Tensor, Tensor, Tensor]:
    x = call[0]
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = (-low / scale).clamp(0, 255).round()
    return saturated((x / scale).round() + zero, torch.uint8), scale, zero.to(torch.uint8)
