"""Operators that slide a window: convolutions and pooling. Most convolutions are lowered as layers, in `fused`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from enginetune.backends.inductor.operators.table import lowers
from enginetune.backends.inductor.scope import NodeCall
from enginetune.backends.inductor.tensors import UnsupportedError, sliced, widened

_LARGEST_DIRECT_POOL = 3


@dataclass(frozen=True)
class Window:
    """A window's geometry, with a number for each spatial axis."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @classmethod
    def given(cls, call: NodeCall, kernel: Sequence[int]) -> Self:
        """Returns the window with the node's explicit pads."""
        count = len(kernel)
        pads = tuple(call.attribute("pads", [0] * 2 * count))
        strides, dilations = (tuple(call.attribute(name, [1] * count)) for name in ("strides", "dilations"))
        return cls(tuple(call.attribute("kernel_shape", kernel)), strides, dilations, pads[:count], pads[count:])

    @classmethod
    def over(cls, call: NodeCall, sizes: Sequence[int], kernel: Sequence[int]) -> Self:
        window, automatic = cls.given(call, kernel), call.attribute("auto_pad", "NOTSET")
        if not automatic.startswith("SAME"):
            return window
        axes = zip(sizes, window.strides, window.reach, strict=True)
        return window.padded_by([torch.sym_max(0, (n - 1) // s * s + reach - n) for n, s, reach in axes], automatic)

    @property
    def reach(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def is_even(self) -> bool:
        """Whether both ends of each axis have the same padding, which ATen can apply by itself."""
        return all(isinstance(n, int) for n in self.before + self.after) and self.before == self.after

    def padded_by(self, totals: Sequence[int], automatic: str) -> Self:
        less, more = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
        return (
            replace(self, before=less, after=more)
            if automatic == "SAME_UPPER"
            else replace(self, before=more, after=less)
        )

    def unpadded(self) -> Self:
        return replace(self, before=(0,) * len(self.kernel), after=(0,) * len(self.kernel))

    def pad(self, x: Tensor, value: float = 0) -> Tensor:
        amounts = [n for pair in zip(self.before[::-1], self.after[::-1], strict=True) for n in pair]
        return x if all(statically_known_true(n == 0) for n in amounts) else functional.pad(x, amounts, value=value)

    def output_sizes(self, sizes: Sequence[int]) -> list[int]:
        axes = zip(sizes, self.before, self.after, self.reach, self.strides, strict=True)
        return [(size + before + after - reach) // stride + 1 for size, before, after, reach, stride in axes]

    def unfolded(self, x: Tensor) -> Tensor:
        """A view of a padded tensor, with the elements of each window on further axes at the end."""
        for axis, (reach, stride, dilation) in enumerate(zip(self.reach, self.strides, self.dilations, strict=True)):
            x = x.unfold(2 + axis, reach, stride)[..., ::dilation]
        return x


@lowers("Conv")
def convolution(call: NodeCall) -> Tensor:
    x, weight = call[0], call[1]
    window = Window.over(call, x.shape[2:], weight.shape[2:])
    if not window.is_even:
        x, window = window.pad(x), window.unpadded()
    settings = window.strides, window.before, window.dilations, False, [0] * len(window.kernel)
    return torch.convolution(x, weight, call.optional(2), *settings, call.attribute("group", 1))


@lowers("ConvTranspose")
def transposed_convolution(call: NodeCall) -> Tensor:
    x, weight, bias = call[0], call[1], call.optional(2)
    window, automatic = Window.given(call, weight.shape[2:]), call.attribute("auto_pad", "NOTSET")
    none = [0] * len(window.kernel)
    extra, wanted = call.attribute("output_padding", none), call.attribute("output_shape")
    if wanted or automatic.startswith("SAME"):
        sizes = wanted[-len(none) :] if wanted else [n * s for n, s in zip(x.shape[2:], window.strides, strict=True)]
        axes = zip(x.shape[2:], window.strides, extra, window.reach, sizes, strict=True)
        totals = [s * (n - 1) + more + reach - size for n, s, more, reach, size in axes]
        window = window.padded_by([max(0, total) for total in totals], automatic)
        extra = [more - min(0, total) for more, total in zip(extra, totals, strict=True)]
    groups = call.attribute("group", 1)
    if window.is_even and all(more < stride for more, stride in zip(extra, window.strides, strict=True)):
        return torch.convolution(x, weight, bias, window.strides, window.before, window.dilations, True, extra, groups)
    whole = torch.convolution(x, weight, None, window.strides, none, window.dilations, True, none, groups)
    after = tuple(more - cut for more, cut in zip(extra, window.after, strict=True))
    result = replace(window, before=tuple(-cut for cut in window.before), after=after).pad(whole)
    return result if bias is None else result + bias.reshape(-1, *[1] * len(none))


def _pooling(call: NodeCall) -> tuple[Window, Window]:
    """Returns the node's window, and a copy with the padding that ceil_mode needs for a last, partial window."""
    sizes = call[0].shape[2:]
    window = Window.over(call, sizes, call.attribute("kernel_shape"))
    if not call.attribute("ceil_mode", 0):
        return window, window
    after = []
    for size, first, last, reach, stride in zip(
        sizes, window.before, window.after, window.reach, window.strides, strict=True
    ):
        # A window that would begin in the padding at the end is left out.
        steps = torch.sym_min(-((reach - size - first - last) // stride), (size + first - 1) // stride)
        after.append(steps * stride + reach - size - first)
    return window, replace(window, after=tuple(after))


@lowers("MaxPool")
def max_pool(call: NodeCall) -> Tensor:
    call.ignore("storage_order")
    x, (_, window) = call[0], _pooling(call)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    if x.is_cuda and len(window.kernel) == 2 and min(window.kernel) > _LARGEST_DIRECT_POOL:
        return _max_by_axes(x, window, lowest)
    has_thin_pads = all(2 * pad <= size for pad, size in zip(window.before, window.kernel, strict=True))
    if len(window.kernel) == 2 and window.is_even and has_thin_pads and x.is_floating_point():
        return torch.max_pool2d(x, window.kernel, window.strides, window.before, window.dilations)
    return window.unfolded(window.pad(x, lowest)).amax(_inner_axes(window))


def _max_by_axes(x: Tensor, window: Window, lowest: float) -> Tensor:
    """Takes the maximum down the columns and then along the rows, with channels last. That reads far fewer numbers."""
    sizes, pixels = window.output_sizes(x.shape[2:]), x.permute(0, 2, 3, 1)
    for axis, size in enumerate(sizes):
        padded = functional.pad(pixels, (*[0, 0] * (2 - axis), window.before[axis], window.after[axis]), value=lowest)
        starts, stride = range(0, window.reach[axis], window.dilations[axis]), window.strides[axis]
        taps = (sliced(padded, axis + 1, start, start + (size - 1) * stride + 1, stride) for start in starts)
        pixels = functools.reduce(torch.maximum, taps)
    return pixels.permute(0, 3, 1, 2)


@lowers("AveragePool")
def average_pool(call: NodeCall) -> Tensor:
    x, (given, window), counts_pads = widened(call[0]), _pooling(call), call.attribute("count_include_pad", 0)
    beyond = tuple(whole - part for whole, part in zip(window.after, given.after, strict=True))
    if counts_pads and max(window.dilations) > 1 and not all(statically_known_true(more <= 0) for more in beyond):
        raise UnsupportedError("count_include_pad is not supported for a dilated partial window: runtimes disagree")
    counted = given.pad(x.new_ones(1, 1, *x.shape[2:]), counts_pads)
    counts = window.unfolded(replace(window.unpadded(), after=beyond).pad(counted)).sum(_inner_axes(window))
    return (window.unfolded(window.pad(x)).sum(_inner_axes(window)) / counts).to(call[0].dtype)


@lowers("LpPool")
def norm_pool(call: NodeCall) -> Tensor:
    (given, window), p = _pooling(call), call.attribute("p", 2)
    if given != window:
        raise UnsupportedError("ceil_mode is not supported")
    powers = window.unfolded(window.pad(widened(call[0]).abs().pow(p)))
    return powers.sum(_inner_axes(window)).pow(1 / p).to(call[0].dtype)


def _inner_axes(window: Window) -> list[int]:
    return list(range(-len(window.kernel), 0))


@lowers("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: NodeCall) -> Tensor:
    x, axes = call[0], list(range(2, call[0].ndim))
    return x.mean(axes, keepdim=True) if call.node.op_type == "GlobalAveragePool" else x.amax(axes, keepdim=True)
