"""The few CUDA calls that all back ends share. Importing this needs the gpu extra."""

import ctypes
import math
import threading
import weakref
from typing import Any

import numpy as np
from cuda.bindings import runtime

from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Array

CAPTURE_LOCK = threading.RLock()
"""A lock that is held during a capture, which a wait for the whole GPU on any thread would spoil."""


class CudaError(RuntimeError):
    """A CUDA call failed. After many of these the process cannot use the GPU again."""


def checked(result: tuple[Any, ...]) -> Any:
    """Returns what a call of the bindings gave after its status, or raises CudaError if it failed."""
    if result[0]:
        runtime.cudaGetLastError()  # Else the next library to ask would take this error for its own.
        raise CudaError(f"{result[0].name}: {runtime.cudaGetErrorString(result[0])[1].decode()}")
    return result[1] if len(result) == 2 else result[1:]


def identify() -> tuple[str, str]:
    """The GPU's name and compute capability."""
    properties = checked(runtime.cudaGetDeviceProperties(0))
    return properties.name.decode().rstrip("\0"), f"{properties.major}.{properties.minor}"


def driver_version() -> tuple[int, int] | None:
    """The latest CUDA that the driver supports, or None if no driver is found."""
    number = checked(runtime.cudaDriverGetVersion())
    return (number // 1000, number % 1000 // 10) if number else None


def pci_address() -> str:
    properties = checked(runtime.cudaGetDeviceProperties(0))
    return f"{properties.pciDomainID:x}:{properties.pciBusID:x}:{properties.pciDeviceID:x}.0"


def is_under_mps() -> bool:
    return bool(checked(runtime.cudaGetDeviceProperties(0)).mpsEnabled)


def memory_in_use() -> int:
    free, total = checked(runtime.cudaMemGetInfo())
    return int(total - free)


def memory_size() -> int:
    return int(checked(runtime.cudaMemGetInfo())[1])


def is_broken() -> bool:
    """Whether a kernel has faulted. From then on every CUDA call of this process fails."""
    try:
        runtime.cudaGetLastError()  # Clears an error that does not last.
        return bool(runtime.cudaDeviceSynchronize()[0])
    except RuntimeError:  # The bindings raise their own when there is no driver at all.
        return True


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Queue a copy between any two of pinned and GPU memory."""
    checked(runtime.cudaMemcpyAsync(target, source, size, runtime.cudaMemcpyKind.cudaMemcpyDefault, stream))


def wait_for(stream: int) -> None:
    checked(runtime.cudaStreamSynchronize(stream))


def wait_for_all_streams() -> None:
    with CAPTURE_LOCK:
        checked(runtime.cudaDeviceSynchronize())


class Event:
    """The end of the work that a stream holds now."""

    def __init__(self, stream: int) -> None:
        self._event = checked(runtime.cudaEventCreateWithFlags(runtime.cudaEventDisableTiming))
        weakref.finalize(self, runtime.cudaEventDestroy, self._event).atexit = False
        checked(runtime.cudaEventRecord(self._event, stream))

    def wait(self) -> None:
        checked(runtime.cudaEventSynchronize(self._event))


class Stream:
    """A queue of GPU work that runs beside every other, the default stream included.

    None is ever destroyed, but used again: ONNX Runtime waits for a session's stream when that session is freed.
    """

    spare: list[Any] = []

    def __init__(self) -> None:
        try:
            self.native = self.spare.pop(0)
        except IndexError:
            self.native = checked(runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking))
        self.handle = int(self.native)
        weakref.finalize(self, self.spare.append, self.native).atexit = False

    def copy(self, target: int, source: int, size: int) -> None:
        copy(target, source, size, self.handle)

    def copy_rows(self, target: int, target_pitch: int, source: int, source_pitch: int, size: int, rows: int) -> None:
        """Queue a copy of rows of `size` bytes, each of which starts a pitch after the one before."""
        kind = runtime.cudaMemcpyKind.cudaMemcpyDefault
        checked(runtime.cudaMemcpy2DAsync(target, target_pitch, source, source_pitch, size, rows, kind, self.handle))

    def clear(self, target: int, size: int) -> None:
        checked(runtime.cudaMemsetAsync(target, 0, size, self.handle))

    def wait(self) -> None:
        checked(runtime.cudaStreamSynchronize(self.native))


class DeviceMemory:
    """An allocation of GPU memory, which is freed with this object."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 256)  # An empty tensor still needs an address.
        self.pointer = int(checked(runtime.cudaMalloc(self.size)))
        weakref.finalize(self, runtime.cudaFree, self.pointer).atexit = False


class PinnedMemory:
    """Host memory that the GPU copies to directly, which is freed with this object."""

    def __init__(self, size: int) -> None:
        self.pointer = int(checked(runtime.cudaMallocHost(size)))
        weakref.finalize(self, runtime.cudaFreeHost, self.pointer).atexit = False


class Buffer(DeviceMemory):
    """GPU memory, and as much pinned host memory to copy it through."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        pinned = PinnedMemory(self.size)
        self._host = bytes_at(pinned.pointer, self.size, owner=pinned)

    @classmethod
    def holding(cls, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceTensor:
        """A tensor in a buffer of its own."""
        return cls(math.prod(shape) * dtype.itemsize).tensor(shape, dtype)

    def tensor(self, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int = 0) -> DeviceTensor:
        host = self._host[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
        return DeviceTensor(self.pointer + offset, shape, dtype, owner=self, host=host)


def bytes_at(pointer: int, size: int, owner: object) -> Array:
    """An array on host memory. It and its views keep `owner` alive."""
    memory: Any = (ctypes.c_byte * size).from_address(pointer)
    memory.owner = owner
    return np.frombuffer(memoryview(memory), np.uint8)
