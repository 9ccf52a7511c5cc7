"""Operators that read or write at the indices that a tensor gives.

A compiled kernel that meets an index out of range ends the process, or spoils the GPU for it. So such an index reads
zeros, as on ONNX Runtime's CUDA provider, and writes at the nearest end.
"""

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from enginetune.backends.inductor.operators.table import lowers
from enginetune.backends.inductor.scope import NodeCall
from enginetune.backends.inductor.tensors import UnsupportedError
from enginetune.graph.ir.edit import attribute, constant, operands, sole_reader

_SCATTERS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def within(indices: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns the indices clamped to the axis, and a mask of those that were valid."""
    indices = torch.where(indices < 0, indices.long() + size, indices.long())
    return indices.clamp(0, size - 1), (indices >= 0) & (indices < size)


def _or_zero(found: Tensor, valid: Tensor, trailing: int) -> Tensor:
    return torch.where(valid[(..., *[None] * trailing)], found, found.new_zeros(()))


@lowers("Gather")
def gather(call: NodeCall) -> Tensor:
    x, given = call[0], call.value(1)
    axis, known = call.attribute("axis", 0) % x.ndim, call.scope.known(given) if given else None
    if known is not None and known.ndim == 0:
        return x.select(axis, known.item())
    indices, valid = within(call[1], x.shape[axis])
    found = x.index_select(axis, indices.reshape(-1)).reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    return _or_zero(found, valid, x.ndim - axis - 1)


@lowers("GatherElements")
def gather_elements(call: NodeCall) -> Tensor:
    x, axis = call[0], call.attribute("axis", 0)
    indices, valid = within(call[1], x.shape[axis])
    if x.is_cuda and x.is_floating_point() and axis % x.ndim == x.ndim - 1 and _shares_indices(call):
        from enginetune.backends.inductor.operators.triton_gather import gathered

        reader, swap = sole_reader(call.node.outputs[0], "Transpose"), [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
        is_swapped = reader is not None and list(attribute(reader, "perm", ())) == swap
        return gathered(x, call[1][(0,) * (x.ndim - 2)], for_transposing=is_swapped)
    return _or_zero(x.gather(axis, indices), valid, 0)


def _shares_indices(call: NodeCall) -> bool:
    """True if all matrices of a stack are gathered with the same indices."""
    x, indices, given = call[0], call[1], operands(call.node)[1]
    if x.ndim < 3:
        return False
    is_whole = all(statically_known_true(a == b) for a, b in zip(x.shape[:-1], indices.shape[:-1], strict=True))
    if (known := constant(given)) is not None:
        return is_whole and bool((known == known[(0,) * (x.ndim - 2)]).all())
    return is_whole and all(isinstance(stride, int) and stride == 0 for stride in indices.stride()[:-2])


@lowers("GatherND")
def gather_tuples(call: NodeCall) -> Tensor:
    x, tuples, shared = call[0], call[1], call.attribute("batch_dims", 0)
    leading = [
        torch.arange(x.shape[axis], device=call.device)[(..., *[None] * (tuples.ndim - 2 - axis))]
        for axis in range(shared)
    ]
    indices, valid = zip(*(within(part, x.shape[shared + i]) for i, part in enumerate(tuples.unbind(-1))), strict=True)
    return _or_zero(x[(*leading, *indices)], torch.stack(valid).all(0), x.ndim - shared - len(indices))


@lowers("ScatterElements")
def scatter_elements(call: NodeCall) -> Tensor:
    x, axis = call[0], call.attribute("axis", 0)
    return _scattered(call, x, axis, within(call[1], x.shape[axis])[0], call[2])


@lowers("ScatterND")
def scatter_tuples(call: NodeCall) -> Tensor:
    x, parts = call[0], call[1].unbind(-1)
    rows = sum(within(part, x.shape[i])[0] * math.prod(x.shape[i + 1 : len(parts)]) for i, part in enumerate(parts))
    table = x.reshape(-1, math.prod(x.shape[len(parts) :]))
    updates = call[2].reshape(-1, table.shape[1])
    assert isinstance(rows, Tensor)
    return _scattered(call, table, 0, rows.reshape(-1, 1).expand_as(updates), updates).reshape(x.shape)


def _scattered(call: NodeCall, x: Tensor, axis: int, indices: Tensor, updates: Tensor) -> Tensor:
    reduction = call.attribute("reduction", "none")
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction not in _SCATTERS:
        raise UnsupportedError(f"reduction={reduction} is not supported")
    return x.scatter_reduce(axis, indices, updates, _SCATTERS[reduction])


@lowers("OneHot")
def one_hot(call: NodeCall) -> Tensor:
    (depth,), values = call.numbers(1), call[2]
    indices, valid = within(call[0], int(depth))
    hot = (indices[..., None] == torch.arange(int(depth), device=call.device)) & valid[..., None]
    return torch.where(hot, values[1], values[0]).movedim(-1, call.attribute("axis", -1))
