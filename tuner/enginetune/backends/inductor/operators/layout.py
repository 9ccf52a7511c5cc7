"""Operators that make tensors, or move their elements without computing."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from enginetune.backends.inductor.operators.table import lowers
from enginetune.backends.inductor.scope import NodeCall, Result
from enginetune.backends.inductor.tensors import UnsupportedError, sliced, torch_type
from enginetune.model.prepared import Array

_MOST_SIZES = 16


@lowers("Shape")
def shape(call: NodeCall) -> Array:
    return np.array(list(call[0].shape)[call.attribute("start", 0) : call.attribute("end")], object)


@lowers("Size")
def size(call: NodeCall) -> Array:
    return np.array(call[0].numel(), object)


@lowers("ConstantOfShape")
def constant_of_shape(call: NodeCall) -> Result:
    given, sizes = call.attribute("value"), call.numbers(0)
    value = np.zeros(1, np.float32) if given is None else given.numpy()
    if value.dtype == np.int64 and all(isinstance(n, int) for n in sizes) and math.prod(sizes) <= _MOST_SIZES:
        return np.full(sizes, value.item(), object)
    return torch.full(sizes, value.item(), dtype=torch_type(value.dtype), device=call.device)


@lowers("Range")
def count(call: NodeCall) -> Tensor:
    (start,), (limit,), (step,), dtype = call.numbers(0), call.numbers(1), call.numbers(2), call[0].dtype
    call.ignore("stash_type")
    if not dtype.is_floating_point:
        length = torch.sym_max(0, -((start - limit) // step))
    else:
        length = max(0, math.ceil((limit - start) / step))
    numbers: Tensor = torch.arange(length, device=call.device) * step + start
    return numbers.to(dtype)


@lowers("EyeLike")
def eye_like(call: NodeCall) -> Tensor:
    rows, columns = (torch.arange(size, device=call.device) for size in call[0].shape)
    return torch.eq(columns - rows[:, None], call.attribute("k", 0)).to(call.type_attribute("dtype", call[0].dtype))


@lowers("Reshape")
def reshape(call: NodeCall) -> Tensor:
    x, copies = call[0], not call.attribute("allowzero", 0)
    return x.reshape([x.shape[i] if copies and _is(n, 0) else n for i, n in enumerate(call.numbers(1))])


def _is(size: Any, number: int) -> bool:
    """Compares a size without tying a compiled program to the size that it was traced with, as == would."""
    return statically_known_true(size == number)


@lowers("Flatten")
def flatten(call: NodeCall) -> Tensor:
    x, axis = call[0], call.attribute("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@lowers("Squeeze")
def squeeze(call: NodeCall) -> Tensor:
    x, axes = call[0], call.axes()
    return x.squeeze(tuple(i for i, size in enumerate(x.shape) if _is(size, 1)) if axes is None else tuple(axes))


@lowers("Unsqueeze")
def unsqueeze(call: NodeCall) -> Tensor:
    x, axes = call[0], call.axes() or []
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@lowers("Transpose")
def transpose(call: NodeCall) -> Tensor:
    return call[0].permute(list(call.attribute("perm", range(call[0].ndim)[::-1])))


@lowers("Concat")
def concat(call: NodeCall) -> Tensor:
    return torch.cat(call.every(), call.attribute("axis"))


@lowers("Split")
def split(call: NodeCall) -> list[Tensor]:
    x, axis, parts = call[0], call.attribute("axis", 0), call.attribute("num_outputs", len(call.node.outputs))
    if (sizes := call.numbers(1)) is None:
        each = -(-x.shape[axis] // parts)
        sizes = [*[each] * (parts - 1), x.shape[axis] - each * (parts - 1)]
    return list(torch.split_with_sizes(x, sizes, axis))


@lowers("Slice")
def slice_of(call: NodeCall) -> Tensor:
    x, starts, ends = call[0], call.numbers(1), call.numbers(2)
    axes, steps = call.numbers(3, range(len(starts))), call.numbers(4, [1] * len(starts))
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step < 0:  # In the flipped tensor, each place is counted from the other end.
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        x = sliced(x, axis, start, end, step)
    return x


@lowers("Expand")
def expand(call: NodeCall) -> Tensor:
    x, sizes = call[0], call.numbers(1)
    x = x[(None,) * (len(sizes) - x.ndim)]
    return x.expand([-1] * (x.ndim - len(sizes)) + [-1 if _is(size, 1) else size for size in sizes])


@lowers("Tile")
def tile(call: NodeCall) -> Tensor:
    return call[0].repeat(call.numbers(1))


@lowers("Pad")
def pad(call: NodeCall) -> Tensor:
    x, pads, mode = call[0], call.numbers(1), call.attribute("mode", "constant")
    axes, (value,) = call.numbers(3, range(x.ndim)), call.numbers(2) or [0]
    amounts = {axis % x.ndim: (pads[i], pads[len(axes) + i]) for i, axis in enumerate(axes)}
    if mode == "constant":
        flat = [n for axis in reversed(range(x.ndim)) for n in amounts.get(axis, (0, 0))]
        # A negative pad may crop what the other side has added.
        cuts = [n if statically_known_true(n < 0) else 0 for n in flat]
        padded = functional.pad(x, [n - cut for n, cut in zip(flat, cuts, strict=True)], value=value)
        return functional.pad(padded, cuts) if any(cuts) else padded
    for axis, (before, after) in amounts.items():
        if statically_known_true(before < 0) or statically_known_true(after < 0):
            raise UnsupportedError(f"negative pads are not supported with mode={mode}")
        if not (_is(before, 0) and _is(after, 0)):
            indices = torch.arange(-before, x.shape[axis] + after, device=call.device)
            x = x.index_select(axis, _folded(indices, x.shape[axis], mode))
    return x


def _folded(indices: Tensor, size: int, mode: str) -> Tensor:
    """Maps indices beyond the ends of an axis to the indices inside it that the mode of padding reads."""
    if mode == "edge" or _is(size, 1):
        return indices.clamp(0, size - 1)
    if mode == "wrap":
        return indices % size
    # With `abs`, the compiler takes the bounds of an index for floats, and fails.
    turns = indices % (2 * size - 2)
    return torch.minimum(turns, 2 * size - 2 - turns)


@lowers("DepthToSpace")
def depth_to_space(call: NodeCall) -> Tensor:
    x, block = call[0], call.attribute("blocksize")
    batch, channels, height, width = x.shape
    if call.attribute("mode", "DCR") == "DCR":
        x = x.reshape(batch, block, block, -1, height, width).permute(0, 4, 1, 5, 2, 3)
    else:
        x = x.reshape(batch, -1, block, block, height, width).permute(0, 4, 2, 5, 3, 1)
    # Channels last, as the convolutions around it have them.
    return x.reshape(batch, height * block, width * block, channels // block**2).permute(0, 3, 1, 2)


@lowers("SpaceToDepth")
def space_to_depth(call: NodeCall) -> Tensor:
    x, block = call[0], call.attribute("blocksize")
    batch, channels, height, width = x.shape
    order = (0, 2, 4, 3, 5, 1) if call.attribute("mode", "DCR") == "DCR" else (0, 2, 4, 1, 3, 5)
    x = x.reshape(batch, channels, height // block, block, width // block, block).permute(order)
    return x.reshape(batch, height // block, width // block, channels * block**2).permute(0, 3, 1, 2)


@lowers("Trilu")
def triangle(call: NodeCall) -> Tensor:
    x = call[0]
    rows, columns = (torch.arange(size, device=call.device) for size in x.shape[-2:])
    above, diagonal = columns - rows[:, None], 0 if call.value(1) is None else call[1]
    return torch.where(above >= diagonal if call.attribute("upper", 1) else above <= diagonal, x, x.new_zeros(()))
