"""Operators that reduce, rank or accumulate along axes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from enginetune.backends.inductor.operators.table import OPERATORS, Lowering, lowers
from enginetune.backends.inductor.scope import NodeCall
from enginetune.backends.inductor.tensors import widened

Reduction = Callable[[Tensor, list[int]], Tensor]


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, keepdim=True)


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


def _extreme(function: Callable[..., Tensor], sign: int) -> Reduction:
    def reduce(x: Tensor, axes: list[int]) -> Tensor:
        if not any(isinstance(x.shape[axis], int) and x.shape[axis] == 0 for axis in axes):
            return function(x, axes, keepdim=True)
        if x.is_floating_point() or x.dtype == torch.bool:
            start = -sign * torch.inf if x.is_floating_point() else sign < 0
        else:
            start = torch.iinfo(x.dtype).min if sign > 0 else torch.iinfo(x.dtype).max
        return torch.full_like(_sum(x, axes), start, dtype=x.dtype)

    return reduce


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: _sum(x.abs(), axes),
    "ReduceL2": lambda x, axes: _sum(x * x, axes).sqrt(),
    "ReduceLogSum": lambda x, axes: _sum(x, axes).log(),
    "ReduceLogSumExp": lambda x, axes: x.logsumexp(axes, keepdim=True),
    "ReduceMax": _extreme(torch.amax, 1),
    "ReduceMean": lambda x, axes: (x if x.is_floating_point() else x.double()).mean(axes, keepdim=True),
    "ReduceMin": _extreme(torch.amin, -1),
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def _reducing(reduction: Reduction) -> Lowering:
    def reduce(call: NodeCall) -> Tensor:
        x, keep, stays = call[0], call.attribute("keepdims", 1), call.attribute("noop_with_empty_axes", 0)
        axes: Sequence[int] = call.axes() or (() if stays else range(x.ndim))
        if not axes:  # Each element is reduced by itself, which still squares it or takes its logarithm.
            return reduction(widened(x)[None], [0])[0].to(x.dtype)
        result = reduction(widened(x), list(axes)).to(x.dtype)
        return result if keep else result.squeeze(tuple(axes))

    return reduce


OPERATORS.update({name: _reducing(reduction) for name, reduction in _REDUCTIONS.items()})


@lowers("ArgMax", "ArgMin")
def position_of_extreme(call: NodeCall) -> Tensor:
    x, axis, keep = call[0], call.attribute("axis", 0), bool(call.attribute("keepdims", 1))
    find = torch.argmax if call.node.op_type == "ArgMax" else torch.argmin
    if call.attribute("select_last_index", 0):
        return torch.rsub(find(x.flip(axis), axis, keep), x.shape[axis] - 1)
    return find(x, axis, keep)


@lowers("CumSum", "CumProd")
def accumulate(call: NodeCall) -> Tensor:
    x, (axis,), backwards = call[0], call.numbers(1), call.attribute("reverse", 0)
    function, start = (torch.cumsum, 0) if call.node.op_type == "CumSum" else (torch.cumprod, 1)
    result = function(widened(x.flip(axis) if backwards else x), axis).to(x.dtype)
    if call.attribute("exclusive", 0):
        first = torch.full_like(result.narrow(axis, 0, 1), start)
        result = torch.cat([first, result.narrow(axis, 0, x.shape[axis] - 1)], axis)
    return result.flip(axis) if backwards else result


@lowers("Softmax", "LogSoftmax")
def softmax(call: NodeCall) -> Tensor:
    function = torch.softmax if call.node.op_type == "Softmax" else torch.log_softmax
    return function(call[0], call.attribute("axis", -1))


@lowers("Hardmax")
def hardmax(call: NodeCall) -> Tensor:
    x, axis = call[0], call.attribute("axis", -1)
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


@lowers("TopK")
def top(call: NodeCall) -> tuple[Tensor, Tensor]:
    """Computes TopK by a stable sort, since ONNX gives ties to the lower index and torch.topk to any."""
    (count,), axis = call.numbers(1), call.attribute("axis", -1)
    call.ignore("sorted")
    values, indices = torch.sort(call[0], dim=axis, descending=bool(call.attribute("largest", 1)), stable=True)
    return values.narrow(axis, 0, count), indices.narrow(axis, 0, count)
