"""An array on the GPU that can be cut, joined and padded like one of NumPy's. Importing this needs the gpu extra."""

import contextlib
import functools
import itertools
import math
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from enginetune.device.cuda import CudaError, DeviceMemory, Event, PinnedMemory, Stream
from enginetune.device.tensor import DeviceTensor, dense_strides
from enginetune.model.prepared import Array

Block = DeviceMemory | PinnedMemory
_SPARE_BYTES = 1 << 29  # Of each size of block.
_LARGEST_PITCH = (1 << 31) - 1
_ALIGNMENT = 16

_thread = threading.local()
_forks = 0
# Pinned memory is shared with a forked process, and not copied for it. So what it may read is never used again.
_shared_with_children: list[Block] = []


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class PooledBlock:
    """A block of memory that returns to its pool when this object is dropped."""

    __slots__ = ("_block", "_forks", "_pool", "pointer", "streams")

    def __init__(self, block: Block, pool: "weakref.ref[BlockPool]") -> None:
        self._block, self._pool, self.pointer = block, pool, block.pointer
        self._forks = _forks
        self.streams: set[int] = set()
        """The caller's streams that use the block. They may still have kernels queued for it when it is dropped."""

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Returns the block to its pool. Without a pool the block is freed, before which CUDA waits for all streams."""
        if is_exiting():
            return
        if self._forks != _forks and isinstance(self._block, PinnedMemory):
            _shared_with_children.append(self._block)
        elif pool := self._pool():
            pool.give_back(self._block, self.streams)


class BlockPool:
    """A pool of blocks of one size, since allocating a block takes longer than running many a model does."""

    def __init__(self, allocate: Callable[[], Block], most_spare: int, ready: int = 0) -> None:
        self._allocate, self._self = allocate, weakref.ref(self)
        self._spares: deque[tuple[Block, list[Event]]] = deque(((allocate(), []) for _ in range(ready)), most_spare)
        # Held here too, or the garbage collector would free a block along with the PooledBlock that gives it back.
        self._in_use: set[Block] = set()

    @property
    def in_use(self) -> int:
        return len(self._in_use)

    def take(self) -> PooledBlock:
        try:
            block, ends = self._spares.popleft()
        except IndexError:
            block, ends = self._allocate(), []
        for end in ends:
            end.wait()
        self._in_use.add(block)
        return PooledBlock(block, self._self)

    def give_back(self, block: Block, streams: set[int]) -> None:
        self._in_use.discard(block)
        with contextlib.suppress(CudaError):
            self._spares.append((block, [Event(stream) for stream in streams]))


@dataclass(eq=False, slots=True)  # Not frozen, as a call makes dozens, and frozen ones are slow to make.
class GpuArray:
    """A strided array in GPU memory. A slice is a view, and only `queue_copy` returns before it has ended."""

    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    """The strides in bytes."""
    owner: object = field(default=None, repr=False)

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: np.dtype[Any]) -> "GpuArray":
        block = _pool(cls.allocated(math.prod(shape) * dtype.itemsize)).take()
        return cls.at(block.pointer, tuple(shape), dtype, block)

    @staticmethod
    def allocated(size: int) -> int:
        """Returns the bytes that an array of so many takes: the next power of two."""
        return 1 << max(size - 1, 255).bit_length()

    @classmethod
    def at(cls, pointer: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object) -> "GpuArray":
        """Returns a dense array at an address. It may lie on the host, as CUDA's copies reach there too."""
        return cls(pointer, shape, dtype, dense_strides(shape, dtype), owner)

    @classmethod
    def of(cls, tensor: DeviceTensor) -> "GpuArray":
        return cls.at(tensor.pointer, tensor.shape, tensor.dtype, tensor)

    @classmethod
    def holding(cls, array: "GpuArray | Array") -> "GpuArray":
        """Returns the array itself if it is on the GPU, and else a copy there."""
        if isinstance(array, GpuArray):
            return array
        copy = cls.empty(array.shape, array.dtype)
        copy[()] = array
        return copy

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape, self.dtype)

    def contiguous(self) -> "GpuArray":
        return self if self.is_dense and not self.pointer % _ALIGNMENT else self.copy()

    def copy(self) -> "GpuArray":
        duplicate = GpuArray.empty(self.shape, self.dtype)
        duplicate[()] = self
        return duplicate

    def tensor(self) -> DeviceTensor:
        dense = self.contiguous()
        return DeviceTensor(dense.pointer, self.shape, self.dtype, owner=dense)

    def queue_copy(self, source: "GpuArray", stream: Stream) -> None:
        """Fill this from an array of the same shape and type, in as few copies as their strides allow."""
        if not (size := self.size):
            return
        if self.strides == source.strides and self.is_dense:
            stream.copy(self.pointer, source.pointer, size * self.dtype.itemsize)
            return
        axes = _merged([axis for axis in zip(self.shape, self.strides, source.strides, strict=True) if axis[0] > 1])
        run = self.dtype.itemsize
        if axes and axes[-1][1:] == (run, run):
            run *= axes.pop()[0]
        rows = max((axis for axis in axes if run <= min(axis[1:]) <= max(axis[1:]) <= _LARGEST_PITCH), default=None)
        if rows:
            axes.remove(rows)
        for index in itertools.product(*(range(axis[0]) for axis in axes)):
            to = self.pointer + sum(place * axis[1] for place, axis in zip(index, axes, strict=True))
            start = source.pointer + sum(place * axis[2] for place, axis in zip(index, axes, strict=True))
            if rows:
                stream.copy_rows(to, rows[1], start, rows[2], run, rows[0])
            else:
                stream.copy(to, start, run)

    def __getitem__(self, key: tuple[slice | Array, ...]) -> "GpuArray":
        """Takes a slice for each of the first axes. The last of them may be an array of indices instead."""
        pointer, shape = self.pointer, list(self.shape)
        for axis, part in enumerate(key):
            if not isinstance(part, slice):
                runs = np.split(part, np.flatnonzero(np.diff(part) != 1) + 1)
                return _concatenate([self[(*key[:axis], slice(run[0], run[-1] + 1))] for run in runs], axis)
            start, stop, _ = part.indices(shape[axis])
            pointer, shape[axis] = pointer + start * self.strides[axis], stop - start
        return replace(self, pointer=pointer, shape=tuple(shape))

    def __setitem__(self, key: tuple[slice, ...], source: "GpuArray | Array") -> None:
        if not isinstance(source, GpuArray):
            source = _addressed(np.asarray(source, self.dtype, order="C"))
        self[key].queue_copy(source, stream := own_stream())
        stream.wait()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("An array on the GPU cannot be read on the host without a copy.")
        array = np.empty(self.shape, self.dtype)
        _addressed(array)[()] = self.contiguous()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __array_function__(
        self, function: Callable[..., Any], _: object, given: Sequence[Any], named: Mapping[str, Any]
    ) -> Any:
        """The NumPy calls with which an engine joins and pads."""
        if function is np.concatenate:
            return _concatenate(*given)
        if function is np.full_like:
            return _full(named["shape"], given[1], self.dtype)
        return NotImplemented


def own_stream() -> Stream:
    """This thread's stream for such arrays."""
    if not hasattr(_thread, "stream"):
        _thread.stream = Stream()
    stream: Stream = _thread.stream
    return stream


def free_spare_memory() -> None:
    _pool.cache_clear()


@functools.cache
def _pool(size: int) -> BlockPool:
    return BlockPool(functools.partial(DeviceMemory, size), most_spare=max(4, _SPARE_BYTES // size))


def _addressed(array: Array) -> GpuArray:
    return GpuArray.at(array.ctypes.data, array.shape, array.dtype, array)


def _merged(axes: Sequence[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Joins neighbouring axes that step evenly in both arrays. Each axis is a size and two strides."""
    merged: list[tuple[int, int, int]] = []
    for size, first, second in axes:
        outer = merged.pop()[0] if merged and merged[-1][1:] == (size * first, size * second) else 1
        merged.append((outer * size, first, second))
    return merged


def _concatenate(parts: Sequence[GpuArray], axis: int) -> GpuArray:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    whole, stream, start = GpuArray.empty(shape, parts[0].dtype), own_stream(), 0
    for part in parts:
        place = whole[(*[slice(None)] * axis, slice(start, start := start + part.shape[axis]))]
        if place.shape != part.shape:
            raise ValueError(f"Shapes {parts[0].shape} and {part.shape} cannot be joined along axis {axis}.")
        place.queue_copy(part, stream)
    stream.wait()
    return whole


def _full(shape: Sequence[int], value: int, dtype: np.dtype[Any]) -> GpuArray:
    array = GpuArray.empty(shape, dtype)
    if value:
        array[()] = np.full(shape, value, dtype)
    else:
        own_stream().clear(array.pointer, array.size * dtype.itemsize)
        own_stream().wait()
    return array
