"""Normalization layers. All compute in fp32, whatever they read and write."""

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from enginetune.backends.inductor.operators.table import lowers
from enginetune.backends.inductor.scope import NodeCall
from enginetune.backends.inductor.tensors import HALVES, widened
from enginetune.graph.ir import neutral

# The most elements of a group that one block of threads sums sooner than two kernels would.
_SMALL_GROUP = 4096
# From this many numbers on, a quicker pass over an image is worth a further kernel.
_LARGE_IMAGE = 1 << 20


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return widened(values).reshape(-1, *[1] * (like.ndim - 2))


def _trailing_axes(call: NodeCall) -> list[int]:
    call.ignore("stash_type")
    return list(range(call.attribute("axis", -1) % call[0].ndim, call[0].ndim))


@lowers("LayerNormalization")
def layer_norm(call: NodeCall) -> tuple[Tensor, Tensor, Tensor]:
    x, bias = widened(call[0]), call.optional(2)
    variance, mean = torch.var_mean(x, _trailing_axes(call), correction=0, keepdim=True)
    factor = torch.rsqrt(variance + call.attribute("epsilon", 1e-5))
    result = (x - mean) * factor * call[1]
    return (result if bias is None else result + bias).to(call[0].dtype), mean, factor


@lowers("RMSNormalization")
def rms_norm(call: NodeCall) -> Tensor:
    x = widened(call[0])
    factor = torch.rsqrt((x * x).mean(_trailing_axes(call), keepdim=True) + call.attribute("epsilon", 1e-5))
    return (x * factor * call[1]).to(call[1].dtype)


@lowers("BatchNormalization")
def batch_norm(call: NodeCall) -> Tensor:
    call.expect(training_mode=0)
    call.ignore("momentum")
    x = call[0]
    scale, bias, mean, variance = (_by_channel(call[index], x) for index in range(1, 5))
    return ((x - mean) * (scale * torch.rsqrt(variance + call.attribute("epsilon", 1e-5))) + bias).to(x.dtype)


@lowers("InstanceNormalization", "GroupNormalization", neutral.GROUP_NORM)
def group_norm(call: NodeCall) -> Tensor:
    """Normalizes groups of channels. Each scale and bias has a value for each channel, or for each group."""
    call.ignore("stash_type")
    groups = call.attribute("num_groups", call[0].shape[1])
    x = widened(call[0]).movedim(1, -1).unflatten(-1, (groups, -1))
    variance, mean = _group_statistics(x)
    scale, bias, *affine = (widened(each).reshape(groups, -1) for each in call.every()[1:])
    if affine:
        scale, bias = scale * affine[0], bias * affine[0] + affine[1]
    scale = scale * torch.rsqrt(variance + call.attribute("epsilon", 1e-5))
    if x.is_cuda and call[0].dtype in HALVES and not statically_known_true(x.numel() < _LARGE_IMAGE):
        # Otherwise each number would look up its own group and take that root again.
        result: Tensor = x * _stored_by_channel(scale, x) + _stored_by_channel(bias - mean * scale, x)
    else:
        result = (x - mean) * scale + bias
    return result.to(call[0].dtype).flatten(-2).movedim(-1, 1)


def _stored_by_channel(values: Tensor, like: Tensor) -> Tensor:
    """Has the compiler write the values out, which it must for a view by strides."""
    values = values.expand(*values.shape[:-1], like.shape[-1]).contiguous()
    return values.as_strided(values.shape, values.stride())


def _group_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """The variance and the mean of [batch, ..., groups, channels of a group]."""
    axes, size = [*range(1, x.ndim - 2), -1], math.prod(x.shape[1:-2]) * x.shape[-1]
    if x.ndim < 4 or (isinstance(size, int) and size <= _SMALL_GROUP):
        return torch.var_mean(x, axes, correction=0, keepdim=True)
    # Each line of each channel by itself first: many short sums keep a GPU busy. They are measured from the group's
    # first element, so that the sum of squares loses no digits.
    first = x[(slice(None), *[slice(1)] * (x.ndim - 3), slice(None), slice(1))]
    sums, squares = (part.sum(-3, keepdim=True) for part in (x - first, (x - first) ** 2))
    offset = sums.sum(axes, keepdim=True) / size
    return (squares - sums * offset).sum(axes, keepdim=True) / size, first + offset


@lowers("LpNormalization")
def unit_norm(call: NodeCall) -> Tensor:
    x, axis = widened(call[0]), call.attribute("axis", -1)
    norm = x.abs().sum(axis, keepdim=True) if call.attribute("p", 2) == 1 else (x * x).sum(axis, keepdim=True).sqrt()
    return torch.where(norm == 0, 0, x / norm).to(call[0].dtype)


@lowers("MeanVarianceNormalization")
def standardize(call: NodeCall) -> Tensor:
    x = widened(call[0])
    variance, mean = torch.var_mean(x, list(call.attribute("axes", (0, 2, 3))), correction=0, keepdim=True)
    return ((x - mean) / (variance.sqrt() + 1e-9)).to(call[0].dtype)


@lowers("LRN")
def local_response_norm(call: NodeCall) -> Tensor:
    x, size = widened(call[0]), call.attribute("size")
    squares = functional.pad((x * x).movedim(1, -1), ((size - 1) // 2, size // 2))
    nearby = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
    scale = torch.add(nearby * call.attribute("alpha", 1e-4), call.attribute("bias", 1.0))
    return (x / scale.pow(call.attribute("beta", 0.75))).to(call[0].dtype)
