"""Converts between NumPy's, ONNX's and our own tensors and PyTorch's."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from enginetune.api.errors import CandidateError
from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Array

# PyTorch names the wider unsigned integers too, but has few kernels for them.
_NAMES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
)
HALVES = (torch.float16, torch.bfloat16)
_ENDLESS = 2**31 - 2  # Exporters write the largest integer of 32 or 64 bits for the end of an axis.


class UnsupportedError(CandidateError):
    """The lowering does not cover something in the graph."""


def torch_type(dtype: np.dtype[Any] | str) -> torch.dtype:
    name = dtype if isinstance(dtype, str) else dtype.name
    if name not in _NAMES:
        raise UnsupportedError(f"the type {name} is not supported")
    result: torch.dtype = getattr(torch, name)
    return result


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def from_array(array: Array) -> Tensor:
    """Returns a contiguous copy. It goes by way of bytes, as PyTorch does not know NumPy's bf16 and fp8."""
    dtype = torch_type(array.dtype)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8)).view(dtype).reshape(array.shape)


def to_array(tensor: Tensor) -> Array:
    if not tensor.numel():
        return np.empty(tensor.shape, type_name(tensor.dtype))
    flat = tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().view(type_name(tensor.dtype)).reshape(tensor.shape)


def from_device(tensor: DeviceTensor) -> Tensor:
    """A view of the same GPU memory."""
    dtype = torch_type(tensor.dtype)
    if not tensor.nbytes:
        return torch.empty(tensor.shape, dtype=dtype, device="cuda")
    as_bytes = replace(tensor, shape=(tensor.nbytes,), dtype=np.dtype(np.uint8))
    return torch.as_tensor(as_bytes, device="cuda").view(dtype).view(tensor.shape)


def to_device(tensor: Tensor) -> DeviceTensor:
    tensor = tensor.contiguous()
    return DeviceTensor(tensor.data_ptr(), tuple(tensor.shape), np.dtype(type_name(tensor.dtype)), owner=tensor)


def sliced(x: Tensor, axis: int, start: Any, end: Any, step: int = 1) -> Tensor:
    """Does what x[start:end:step] does on one axis, and keeps the result's size an expression in the known sizes.

    Where PyTorch cannot prove that a slice lies inside its axis, it makes up a symbol that nothing relates to.
    """
    size = x.shape[axis]

    def inside(place: Any) -> Any:
        if isinstance(place, int) and abs(place) >= _ENDLESS:
            return size if place > 0 else 0
        if not statically_known_true(place >= 0) and place < 0:
            place = place + size
        place = place if statically_known_true(place >= 0) else torch.sym_max(place, 0)
        return (
            size
            if statically_known_true(place >= size)
            else place
            if statically_known_true(place <= size)
            else torch.sym_min(place, size)
        )

    start, end = inside(start), inside(end)
    if all(statically_known_true(holds) for holds in (start >= 0, start <= end, end <= size)):
        view: Tensor = torch.ops.aten.slice(x, axis, start, end, step)
        return view
    length = end - start if statically_known_true(start <= end) else torch.sym_max(end - start, 0)
    return x.index_select(axis, torch.arange((length + step - 1) // step, device=x.device) * step + start)


def widened(tensor: Tensor) -> Tensor:
    """Returns a 16-bit tensor in fp32, for sums. Inside a fused kernel that costs nothing."""
    return tensor.float() if tensor.dtype in HALVES else tensor
