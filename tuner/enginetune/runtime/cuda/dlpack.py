"""Shares GPU memory with PyTorch, CuPy, JAX and others through DLPack. Importing this needs the gpu extra."""

import ctypes
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from enginetune.device.cuda import wait_for
from enginetune.device.tensor import DLPACK_CUDA, dense_strides
from enginetune.model.prepared import Array
from enginetune.runtime.cuda.array import GpuArray, PooledBlock, own_stream

_DEFAULT_STREAM, _NO_STREAM = 1, -1
_TYPES = {(6, 8): np.dtype(bool), (4, 16): np.dtype(ml_dtypes.bfloat16)} | {
    (code, 8 * size): np.dtype(f"{kind}{size}")
    for code, kind, sizes in ((0, "i", (1, 2, 4, 8)), (1, "u", (1, 2, 4, 8)), (2, "f", (2, 4, 8)))
    for size in sizes
}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Header(ctypes.Structure):
    """DLTensor, with its device and its type spelled out."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _ExchangeApi(ctypes.Structure):
    """DLPackExchangeAPI, of major version 1."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("earlier_api", ctypes.c_void_p),
        ("conversions", ctypes.c_void_p * 4),
        ("current_work_stream", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int32, ctypes.c_void_p)),
    )


class GpuTensor:
    """An output in GPU memory. `torch.from_dlpack` wraps it, and `numpy.asarray` copies it to the host."""

    def __init__(self, array: GpuArray) -> None:
        self._array = array.contiguous()
        self.shape, self.dtype = array.shape, array.dtype

    def __repr__(self) -> str:
        return f"GpuTensor(shape={self.shape}, dtype={self.dtype})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self._array.__array__(dtype, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Returns a DLPack capsule. The values are complete, so `stream` has nothing to wait for."""
        if dl_device not in (None, (DLPACK_CUDA, 0)):
            raise BufferError("This tensor is on the first GPU. Copy it to the host with numpy.asarray.")
        array = self._array.copy() if copy else self._array
        if isinstance(array.owner, PooledBlock) and stream != _NO_STREAM:
            array.owner.streams.add(stream or _DEFAULT_STREAM)
        # NumPy makes the capsule and its deleter, and never reads the memory. A deleter in Python could run after exit.
        interface = {"version": 3, "data": (array.pointer, False), "shape": array.shape, "typestr": array.dtype.str}
        capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).__dlpack__()
        header_of(capsule).device_type = DLPACK_CUDA
        return capsule


def header_of(capsule: object) -> Header:
    return Header.from_address(_capsule_pointer(capsule, b"dltensor"))


@functools.cache
def _stream_query(kind: type) -> Callable[..., int] | None:
    if (capsule := getattr(kind, "__dlpack_c_exchange_api__", None)) is None:
        return None
    api = _ExchangeApi.from_address(_capsule_pointer(capsule, b"dlpack_exchange_api"))
    return api.current_work_stream if api.major == 1 and api.current_work_stream else None


def borrow(value: Any) -> GpuArray:
    """Returns a view of another library's tensor. Its values are there once `own_stream` has been waited for."""
    if isinstance(value, GpuTensor):
        return value._array
    if number := value.__dlpack_device__()[1]:
        raise BufferError(f"it is on GPU {number}, and the engine on GPU 0 of those in CUDA_VISIBLE_DEVICES")
    kind: type = type(value)
    if ask_for_stream := _stream_query(kind):  # Several times quicker than having it order two streams.
        if ask_for_stream(DLPACK_CUDA, 0, ctypes.byref(stream := ctypes.c_void_p())):
            raise BufferError("its library did not name its current stream")
        capsule = value.__dlpack__(stream=_NO_STREAM)
        wait_for(stream.value or 0)
    else:
        capsule = value.__dlpack__(stream=own_stream().handle)
    header = header_of(capsule)
    dtype = _TYPES.get((header.code, header.bits))
    if dtype is None or header.lanes != 1:
        raise BufferError(f"its type, {getattr(value, 'dtype', header.code)}, is none that an engine takes")
    shape = tuple(header.shape[: header.ndim]) if header.ndim else ()
    strides = (
        tuple(dtype.itemsize * stride for stride in header.strides[: header.ndim])
        if header.strides
        else dense_strides(shape, dtype)
    )
    # The capsule is never renamed as used, so it gives the tensor back when it is dropped.
    return GpuArray(header.data + header.byte_offset, shape, dtype, strides, owner=capsule)
