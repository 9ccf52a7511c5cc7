"""Operators that read a tensor between its elements."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from enginetune.backends.inductor.operators.table import lowers
from enginetune.backends.inductor.scope import NodeCall
from enginetune.backends.inductor.tensors import UnsupportedError, widened

# ONNX Runtime takes a coordinate that is this near the middle between two elements for a tie.
_HALFWAY = 1e-6
_ROUNDINGS: dict[object, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda at: at.floor() + (at - at.floor() - 0.5 > _HALFWAY),
    "round_prefer_ceil": lambda at: at.floor() + (at - at.floor() - 0.5 >= -_HALFWAY),
    "floor": torch.floor,
    "ceil": torch.ceil,
}
# With these, a whole scale repeats each element that many times.
_REPEATING = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil")}
_LARGEST_SIZE = 2**20


@lowers("Resize")
def resize(call: NodeCall) -> Tensor:
    """Resizes one axis after the other. The compiler fuses them, and computes the coordinates inside the kernel."""
    call.expect(antialias=0, keep_aspect_ratio_policy="stretch")
    call.ignore("extrapolation_value")  # Only for cropping, as is the second input.
    call.value(1)
    x, scales, sizes = call[0], call.numbers(2), call.numbers(3)
    mode, rounding = call.attribute("mode", "nearest"), call.attribute("nearest_mode", "round_prefer_floor")
    transform = call.attribute("coordinate_transformation_mode", "half_pixel")
    sharpness, inside_only = call.attribute("cubic_coeff_a", -0.75), call.attribute("exclude_outside", 0)
    result = x if mode == "nearest" else widened(x if x.is_floating_point() else _refuse(mode))
    for index, axis in enumerate(call.attribute("axes", range(x.ndim))):
        old = x.shape[axis]
        new = sizes[index] if sizes else _scaled(old, scales[index])
        if (new is old or (isinstance(new, int) and isinstance(old, int) and new == old)) and (
            sizes or scales[index] == 1
        ):
            continue
        if mode == "nearest" and not sizes and scales[index].is_integer() and (transform, rounding) in _REPEATING:
            result = result.index_select(axis, torch.arange(new, device=call.device) // int(scales[index]))
            continue
        coordinates = _coordinates(call, transform, old, new, None if sizes else scales[index])
        if mode == "nearest":
            result = result.index_select(axis, _ROUNDINGS[rounding](coordinates).long().clamp(0, old - 1))
            continue
        taps = [coordinates.floor() + offset for offset in ((0, 1) if mode == "linear" else (-1, 0, 1, 2))]
        shares = [_share((coordinates - tap).abs(), mode, sharpness) for tap in taps]
        if inside_only:
            shares = [share * ((tap >= 0) & (tap < old)) for share, tap in zip(shares, taps, strict=True)]
            shares = [share / sum(shares) for share in shares]
        spread = (-1, *[1] * (x.ndim - 1 - axis % x.ndim))
        parts = [
            result.index_select(axis, tap.long().clamp(0, old - 1)) * share.reshape(spread)
            for tap, share in zip(taps, shares, strict=True)
        ]
        result = sum(parts[1:], parts[0])
    is_channels_last = x.ndim == 4 and isinstance(x.stride(1), int) and x.stride(1) == 1
    return result.to(x.dtype).contiguous(memory_format=torch.channels_last) if is_channels_last else result.to(x.dtype)


def _refuse(mode: str) -> Tensor:
    raise UnsupportedError(f"mode={mode} is not supported for integers")


def _scaled(size: int, scale: float) -> int:
    """Returns a size times a scale, rounded as ONNX Runtime does: to fp32 first, and then down. So 10 by 0.7 is 7."""
    if scale.is_integer():
        return size if scale == 1 else size * int(scale)
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    # A size that varies needs a formula in integers, which has to give the same at every size that it can have.
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    sizes = np.arange(int(max(bounds.lower, 0)), int(min(bounds.upper, _LARGEST_SIZE)) + 1)
    wanted = (sizes.astype(np.float32) * np.float32(scale)).astype(np.int64)
    for ratio in (Fraction(scale).limit_denominator(10**digits) for digits in range(1, 10)):
        if np.array_equal(sizes * ratio.numerator // ratio.denominator, wanted):
            return size * ratio.numerator // ratio.denominator
    raise UnsupportedError(f"a scale of {scale:g} is not supported for a size that varies")


def _coordinates(call: NodeCall, transform: str, old: int, new: int, scale: float | None) -> Tensor:
    """Returns the input coordinate of each output element.

    Each step is rounded to fp32 as ONNX Runtime's is, since the last bit decides which element is the nearest.
    """
    steps = torch.arange(new, device=call.device).float()
    length, count = steps.new_full((), old), steps.new_full((), new)
    factor = _divided(count, length) if scale is None else steps.new_full((), scale)
    centred = _divided(steps + 0.5, factor) - 0.5
    match transform:
        case "asymmetric":
            return _divided(steps, factor)
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            offset = length / 2 * (1 - _divided(count, factor * length))
            return (offset.double() + (steps.double() + 0.5) / factor.abs().double() - 0.5).float()
        case "pytorch_half_pixel":
            return torch.where(count > 1, centred, 0)
        case "align_corners":
            return _divided(steps * (length - 1), (count - 1).clamp(min=1))
    raise UnsupportedError(f"coordinate_transformation_mode={transform} is not supported")


def _divided(first: Tensor, second: Tensor) -> Tensor:
    """Divides with the right rounding, which a GPU's fp32 lacks. `abs` keeps the compiler from dropping a cast."""
    return (first.double() / second.abs().double()).float()


def _share(distance: Tensor, mode: str, a: float) -> Tensor:
    if mode == "linear":
        return 1 - distance
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return torch.where(distance <= 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a)


@lowers("GridSample")
def grid_sample(call: NodeCall) -> Tensor:
    mode, padding = call.attribute("mode", "linear"), call.attribute("padding_mode", "zeros")
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    if call[0].ndim not in ((4,) if mode == "bicubic" else (4, 5)):
        raise UnsupportedError(f"{call[0].ndim} axes are not supported")
    corners = bool(call.attribute("align_corners", 0))
    return functional.grid_sample(widened(call[0]), widened(call[1]), mode, padding, corners).to(call[0].dtype)
