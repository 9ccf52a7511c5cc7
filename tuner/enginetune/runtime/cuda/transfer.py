"""Moves arrays between ordinary host memory and the GPU, through pinned memory."""

import functools
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from enginetune.device.cuda import PinnedMemory, Stream, bytes_at
from enginetune.device.host import usable_cores
from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.cuda.array import BlockPool, GpuArray, own_stream

# One core fills pinned memory several times slower than the bus empties it. So a large array is
# staged in pieces by a few threads, and each piece leaves for the GPU as soon as it is there.
_PIECE_BYTES = 1 << 20
_THREADS = min(4, usable_cores())
_stagers = ThreadPoolExecutor(_THREADS, thread_name_prefix="enginetune-stage")

# Pinned memory is scarce, so smaller outputs are copied, as are those of a caller who keeps more.
_HANDOVER_BYTES = 1 << 18
_MOST_IN_USE = 4
_READY_BYTES = 1 << 27

_thread = threading.local()

Collect = Callable[[np.dtype[Any]], Array]


def upload(array: Array, tensor: DeviceTensor, stream: Stream) -> None:
    """Queue the copy of an array into a tensor with a pinned buffer, casting it to the tensor's type."""
    assert tensor.host is not None
    pieces = min(_THREADS, tensor.nbytes // _PIECE_BYTES)
    if pieces < 2:
        np.copyto(tensor.host, array, casting="unsafe")
        stream.copy(tensor.pointer, tensor.host.ctypes.data, tensor.nbytes)
        return
    source, pinned = array.reshape(-1), tensor.host.reshape(-1)
    step = -(-pinned.size // pieces)
    parts = [slice(start, start + step) for start in range(0, pinned.size, step)]
    staged = [_stagers.submit(np.copyto, pinned[part], source[part], casting="unsafe") for part in parts[1:]]
    np.copyto(pinned[parts[0]], source[parts[0]], casting="unsafe")
    for index, part in enumerate(parts):
        if index:
            staged[index - 1].result()
        stream.copy(tensor.pointer + part.start * pinned.itemsize, pinned[part].ctypes.data, pinned[part].nbytes)


def download(source: DeviceTensor, through: DeviceTensor, stream: Stream) -> None:
    """Queue the copy of a tensor into the pinned buffer of another, or of itself."""
    assert through.host is not None
    stream.copy(through.host.ctypes.data, source.pointer, source.nbytes)


def collect(tensor: DeviceTensor, dtype: np.dtype[Any]) -> Array:
    """Returns a downloaded tensor as an array that the caller may keep. The stream must have finished."""
    assert tensor.host is not None
    return tensor.host.astype(dtype)


def read_back(arrays: Mapping[str, GpuArray]) -> Arrays:
    """Copies arrays to the host, after the work on this thread's stream. Small ones share one wait."""
    stream, start, views = own_stream(), 0, {}
    if not hasattr(_thread, "pinned"):
        _thread.pinned = _Pinned(_PIECE_BYTES)
    pinned: _Pinned = _thread.pinned
    for name, array in arrays.items():
        size = array.size * array.dtype.itemsize
        if array.is_dense and 0 < size <= pinned.size - start:
            stream.copy(pinned.pointer + start, array.pointer, size)
            views[name], start = np.ndarray(array.shape, array.dtype, pinned.bytes, start), start + size
    stream.wait()
    return {name: views[name].copy() if name in views else np.asarray(array) for name, array in arrays.items()}


class Downloads:
    """The pinned memory in which one thread receives one output. A large output is handed over without a copy."""

    def __init__(self) -> None:
        self._size = 0
        self._pool: BlockPool | None = None
        self._staging = _Pinned(256)

    def reserve(self, size: int) -> None:
        """Pins memory ahead of a call, since that takes milliseconds."""
        if size < _HANDOVER_BYTES:
            self._stage(size)
        elif size > self._size:
            self._size = size = max(size, 2 * self._size)
            self._pool = BlockPool(functools.partial(PinnedMemory, size), _MOST_IN_USE, min(2, _READY_BYTES // size))

    def target(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[GpuArray, Collect]:
        """Returns where to copy the output, and a function that then gives an array that the caller may keep."""
        self.reserve(size := math.prod(shape) * dtype.itemsize)
        if size >= _HANDOVER_BYTES and self._pool and self._pool.in_use < _MOST_IN_USE:
            block = self._pool.take()
            array = np.ndarray(shape, dtype, bytes_at(block.pointer, size, owner=block))
            return GpuArray.at(block.pointer, shape, dtype, block), functools.partial(array.astype, copy=False)
        staging = self._stage(size)
        return GpuArray.at(staging.pointer, shape, dtype, staging), np.ndarray(shape, dtype, staging.bytes).astype

    def _stage(self, size: int) -> "_Pinned":
        if size > self._staging.size:
            self._staging = _Pinned(max(size, 2 * self._staging.size))
        return self._staging


class _Pinned:
    def __init__(self, size: int) -> None:
        memory = PinnedMemory(size)
        self.pointer, self.size, self.bytes = memory.pointer, size, bytes_at(memory.pointer, size, owner=memory)
