"""Operators that convert to and from 8 bits. The compiler fuses each into the kernel before or after it."""

import torch
from torch import Tensor

from enginetune.backends.inductor.operators.elementwise import saturated
from enginetune.backends.inductor.operators.table import lowers
from enginetune.backends.inductor.scope import NodeCall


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
