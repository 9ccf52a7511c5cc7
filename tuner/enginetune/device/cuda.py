"""The few CUDA calls that all back ends share. Importing this needs the gpu extra."""

import ctypes
import gc
import logging
import math
import weakref
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from cuda.bindings import runtime

from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Array
from enginetune.runtime.cuda.memsets import replace_memsets
from enginetune.runtime.cuda.overlap import overlap_launches
from enginetune.runtime.cuda.prefetch import prefetch_weights

logger = logging.getLogger(__name__)


class CudaError(RuntimeError):
    """A CUDA call failed. After many of these the process cannot use the GPU again."""


def _value(result: tuple[Any, ...]) -> Any:
    """The bindings return the status first, then what the call gives."""
    if result[0]:
        runtime.cudaGetLastError()  # Else the next library to ask would take this error for its own.
        raise CudaError(f"{result[0].name}: {runtime.cudaGetErrorString(result[0])[1].decode()}")
    return result[1] if len(result) == 2 else result[1:]


def identify() -> tuple[str, str]:
    """The GPU's name and compute capability."""
    properties = _value(runtime.cudaGetDeviceProperties(0))
    return properties.name.decode().rstrip("\0"), f"{properties.major}.{properties.minor}"


def driver_version() -> tuple[int, int] | None:
    """The latest CUDA that the driver supports, or None if no driver is found."""
    number = _value(runtime.cudaDriverGetVersion())
    return (number // 1000, number % 1000 // 10) if number else None


def pci_address() -> str:
    properties = _value(runtime.cudaGetDeviceProperties(0))
    return f"{properties.pciDomainID:x}:{properties.pciBusID:x}:{properties.pciDeviceID:x}.0"


def is_under_mps() -> bool:
    return bool(_value(runtime.cudaGetDeviceProperties(0)).mpsEnabled)


def memory_in_use() -> int:
    free, total = _value(runtime.cudaMemGetInfo())
    return int(total - free)


def is_broken() -> bool:
    """Whether a kernel has faulted. From then on every CUDA call of this process fails."""
    try:
        runtime.cudaGetLastError()  # Clears an error that does not last.
        return bool(runtime.cudaDeviceSynchronize()[0])
    except RuntimeError:  # The bindings raise their own when there is no driver at all.
        return True


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Queue a copy between any two of pinned and GPU memory."""
    _value(runtime.cudaMemcpyAsync(target, source, size, runtime.cudaMemcpyKind.cudaMemcpyDefault, stream))


def wait_for(stream: int) -> None:
    _value(runtime.cudaStreamSynchronize(stream))


def wait_for_default_stream() -> None:
    wait_for(0)


class Event:
    """The end of the work that a stream holds now."""

    def __init__(self, stream: int) -> None:
        self._event = _value(runtime.cudaEventCreateWithFlags(runtime.cudaEventDisableTiming))
        weakref.finalize(self, runtime.cudaEventDestroy, self._event).atexit = False
        _value(runtime.cudaEventRecord(self._event, stream))

    def wait(self) -> None:
        _value(runtime.cudaEventSynchronize(self._event))


class Stream:
    """A queue of GPU work that runs beside every other, the default stream included.

    None is ever destroyed, but used again: ONNX Runtime waits for a session's stream when that session is freed.
    """

    spare: list[Any] = []

    def __init__(self) -> None:
        try:
            self._stream = self.spare.pop(0)
        except IndexError:
            self._stream = _value(runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking))
        self.handle = int(self._stream)
        weakref.finalize(self, self.spare.append, self._stream).atexit = False

    def copy(self, target: int, source: int, size: int) -> None:
        copy(target, source, size, self.handle)

    def copy_rows(self, target: int, target_pitch: int, source: int, source_pitch: int, size: int, rows: int) -> None:
        """Each row has `size` bytes, and starts a pitch after the one before."""
        kind = runtime.cudaMemcpyKind.cudaMemcpyDefault
        _value(runtime.cudaMemcpy2DAsync(target, target_pitch, source, source_pitch, size, rows, kind, self.handle))

    def clear(self, target: int, size: int) -> None:
        _value(runtime.cudaMemsetAsync(target, 0, size, self.handle))

    def wait(self) -> None:
        _value(runtime.cudaStreamSynchronize(self._stream))

    def capture(
        self, enqueue: Callable[[], None], *, prefetch: bool = False, overlap: Collection[str] = ()
    ) -> Callable[[], None]:
        """Record what `enqueue` queues here as a CUDA graph, and return a call that queues all of it at once.

        `overlap` names the kernels that may start before the one ahead of them has ended.
        """
        graph = self._record(enqueue)
        try:
            if prefetch:  # First, while the nodes are still listed in the order of their capture.
                prefetch_weights(graph)
            replace_memsets(graph)
            if overlap:
                overlap_launches(graph, overlap)
            executable = _value(runtime.cudaGraphInstantiate(graph, 0))
        except RuntimeError as error:
            logger.warning("The CUDA graph stays as it was captured, as %s", error)
            runtime.cudaGraphDestroy(graph)  # It may be half edited.
            executable = _value(runtime.cudaGraphInstantiate(graph := self._record(enqueue), 0))
        runtime.cudaGraphDestroy(graph)
        stream = self._stream

        def replay() -> None:
            _value(runtime.cudaGraphLaunch(executable, stream))

        weakref.finalize(replay, runtime.cudaGraphExecDestroy, executable).atexit = False
        return replay

    def _record(self, enqueue: Callable[[], None]) -> Any:
        collecting = gc.isenabled()
        gc.disable()  # Freeing GPU memory on this thread would spoil the recording.
        try:
            mode = runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
            _value(runtime.cudaStreamBeginCapture(self._stream, mode))
            try:
                enqueue()
            finally:
                ended = runtime.cudaStreamEndCapture(self._stream)
        finally:
            if collecting:
                gc.enable()
        return _value(ended)


class DeviceMemory:
    """An allocation of GPU memory, which is freed with this object."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 256)  # An empty tensor still needs an address.
        self.pointer = int(_value(runtime.cudaMalloc(self.size)))
        weakref.finalize(self, runtime.cudaFree, self.pointer).atexit = False


class PinnedMemory:
    """Host memory that the GPU copies to directly, which is freed with this object."""

    def __init__(self, size: int) -> None:
        self.pointer = int(_value(runtime.cudaMallocHost(size)))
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
