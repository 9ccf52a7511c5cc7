"""A stand-in for the CUDA runtime on host memory, so that a machine without a GPU can run the code that drives one."""

# ruff: noqa: N802, N815

import ctypes
import functools
import itertools
from types import SimpleNamespace

import cuda.bindings
import numpy as np
from cuda.bindings.runtime import cudaError_t, cudaGetErrorString

import enginetune.device.cuda
from enginetune.runtime.cuda import capture, watch

_OK = 0


class HostCuda:
    """Work runs at once, or is recorded while its stream is being captured."""

    cudaStreamNonBlocking, cudaEventDisableTiming = 1, 2
    cudaMemcpyKind = SimpleNamespace(cudaMemcpyDefault=4)
    cudaStreamCaptureMode = SimpleNamespace(cudaStreamCaptureModeThreadLocal=1)

    def __init__(self, name="Host memory", capability=(9, 0), driver=13000, mps=False, captures=True):
        major, minor = capability
        place = {"pciDomainID": 0, "pciBusID": 59, "pciDeviceID": 0}
        self._properties = SimpleNamespace(name=name.encode(), major=major, minor=minor, mpsEnabled=mps, **place)
        self._driver, self._captures = driver, captures
        self._blocks, self._recordings, self._streams = {}, {}, itertools.count(3)
        self.late_work = {}
        """By stream: what is queued there, and runs only when it is waited for or later work needs it."""

    def launch(self, work, stream):
        if stream in self._recordings:
            self._recordings[stream].append(work)
        else:
            self.cudaEventSynchronize(self.late_work.pop(stream, []))
            work()
        return (_OK,)

    def cudaGetDeviceProperties(self, device):
        return (_OK, self._properties) if self._driver >= 13000 else (cudaError_t.cudaErrorInsufficientDriver, None)

    def cudaDriverGetVersion(self):
        return _OK, self._driver

    cudaGetErrorString = staticmethod(cudaGetErrorString)

    def cudaGetLastError(self):
        return (0,)

    def cudaDeviceSynchronize(self):
        for stream in list(self.late_work):
            self.cudaStreamSynchronize(stream)
        return (_OK,)

    def cudaMemGetInfo(self):
        return _OK, 2**40 - sum(block.size for block in list(self._blocks.values())), 2**40

    def cudaMalloc(self, size):
        block = np.full(size + 256, 0xFF, np.uint8)
        pointer = -(-block.ctypes.data // 256) * 256
        self._blocks[pointer] = block
        return _OK, pointer

    def cudaFree(self, pointer):
        self._blocks.pop(pointer).fill(0xFF)  # NaN, for whoever still reads it.

    cudaMallocHost, cudaFreeHost = cudaMalloc, cudaFree

    def cudaMemcpyAsync(self, target, source, size, kind, stream):
        return self.launch(functools.partial(ctypes.memmove, target, source, size), stream)

    def cudaMemcpy2DAsync(self, target, target_pitch, source, source_pitch, size, rows, kind, stream):
        if size > min(target_pitch, source_pitch):
            return (cudaError_t.cudaErrorInvalidPitchValue,)
        for row in range(rows):
            self.cudaMemcpyAsync(target + row * target_pitch, source + row * source_pitch, size, kind, stream)
        return (_OK,)

    def cudaMemsetAsync(self, target, value, size, stream):
        return self.launch(functools.partial(ctypes.memset, target, value, size), stream)

    def cudaEventCreateWithFlags(self, flags):
        return _OK, []

    def cudaEventRecord(self, event, stream):
        event[:] = self.late_work.pop(stream, [])
        return (_OK,)

    def cudaEventSynchronize(self, event):
        while event:
            event.pop(0)()
        return (_OK,)

    def cudaStreamCreateWithFlags(self, flags):
        return _OK, next(self._streams)

    def cudaStreamSynchronize(self, stream):
        assert stream not in self._recordings
        return self.cudaEventSynchronize(self.late_work.pop(stream, []))

    def cudaStreamBeginCapture(self, stream, mode):
        if not self._captures:
            return (cudaError_t.cudaErrorNotSupported,)
        self._recordings[stream] = []
        return (_OK,)

    def cudaStreamIsCapturing(self, stream):
        return _OK, stream in self._recordings

    def cudaStreamEndCapture(self, stream):
        return _OK, self._recordings.pop(stream)

    def cudaGraphInstantiate(self, graph, flags):
        return _OK, graph

    def cudaGraphLaunch(self, graph, stream):
        for work in graph:
            work()
        return (_OK,)

    def cudaGraphDestroy(self, handle): ...

    cudaEventDestroy = cudaGraphExecDestroy = cudaGraphDestroy


def install(assign, runtime):
    """`assign` is setattr, or that of a MonkeyPatch."""
    assign(cuda.bindings, "runtime", runtime)
    assign(enginetune.device.cuda, "runtime", runtime)
    assign(enginetune.device.cuda.Stream, "spare", [])
    assign(capture, "runtime", runtime)
    assign(watch, "_kernel_for", lambda _: None)  # As on a driver without a compiler: the host then decides.
    assign(capture, "replace_memsets", lambda _: 0)
