"""A tensor in GPU memory."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from enginetune.model.prepared import Array

DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13


@dataclass(frozen=True)
class DeviceTensor:
    """Contiguous GPU memory. PyTorch, CuPy and Numba wrap it without a copy, as in `torch.as_tensor(tensor)`."""

    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object = field(default=None, repr=False, compare=False)
    """Keeps the memory alive."""
    host: Array | None = field(default=None, repr=False, compare=False)
    """The tensor's pinned buffer on the host, if any. That of an input holds its last values from the host."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def onnx_type(self) -> int:
        return _onnx_type(self.dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "data": (self.pointer, False), "shape": self.shape, "typestr": self.dtype.str}


def is_on_gpu(value: Any) -> bool:
    """Returns whether a caller's value is a DLPack tensor in GPU memory."""
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in (DLPACK_CUDA, _DLPACK_CUDA_MANAGED)


@functools.cache
def _onnx_type(dtype: np.dtype[Any]) -> int:
    from onnx import helper

    return int(helper.np_dtype_to_tensor_dtype(dtype))


@functools.lru_cache(4096)
def dense_strides(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Returns the strides of a contiguous array, in bytes."""
    return tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
