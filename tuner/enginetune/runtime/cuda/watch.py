"""Looks for values outside their range while the GPU runs the call. Importing this needs the gpu extra.

A call does not wait for the result, which nearly always is that all is well. It is dropped afterwards if not.
"""

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from cuda.bindings import driver

from enginetune.device.cuda import PinnedMemory, Stream
from enginetune.device.tensor import DeviceTensor
from enginetune.runtime.cuda.array import GpuArray
from enginetune.runtime.cuda.driver import THREADS, add_kernel, call, compiled
from enginetune.runtime.guard import Bounds, is_within

# The host searches this many bytes in less time than it takes to launch a kernel.
_MOST_HOST_BYTES = 1 << 16
_VALUES_PER_THREAD = 8
_NAME = "enginetune_watch"
# For each type: the one in which it is compared, and how a value at `address` gets into the register `value`.
_READS = {
    "float16": ("f32", "ld.global.b16 half, [address]; cvt.f32.f16 value, half;"),
    "bfloat16": ("f32", "ld.global.u16 word, [address]; shl.b32 word, word, 16; mov.b32 value, word;"),
    "float32": ("f32", "ld.global.f32 value, [address];"),
    "float64": ("f64", "ld.global.f64 value, [address];"),
    **{f"int{bits}": ("s64", f"ld.global.s{bits} value, [address];") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": ("u64", f"ld.global.u{bits} value, [address];") for bits in (8, 16, 32, 64)},
}
_C_TYPES: dict[str, Any] = {
    "f32": ctypes.c_float,
    "f64": ctypes.c_double,
    "s64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
}
# A thread past the end reads the last value again. NaN fails both comparisons.
_STEP = """
    min.u64 place, index, last;
    mad.lo.u64 address, place, {size}, start;
    {read}
    setp.ge.and.{kind} inside, value, low, inside;
    setp.le.and.{kind} inside, value, high, inside;
    add.u64 index, index, {threads};
"""
_KERNEL = """
.version 7.8
.target sm_75
.address_size 64
.visible .entry enginetune_watch(
    .param .u64 values, .param .u64 last_index, .param .u64 flag, .param .{kind} lowest, .param .{kind} highest
) {{
    .reg .pred inside;
    .reg .b16 half;
    .reg .b32 block, thread, word;
    .reg .u64 start, last, index, place, address;
    .reg .{kind} value, low, high;
    ld.param.u64 start, [values];
    cvta.to.global.u64 start, start;
    ld.param.u64 last, [last_index];
    ld.param.{kind} low, [lowest];
    ld.param.{kind} high, [highest];
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    cvt.u64.u32 index, thread;
    mad.wide.u32 index, block, {per_block}, index;
    setp.eq.u32 inside, thread, thread;
    {steps}
    @inside ret;
    ld.param.u64 address, [flag];
    st.u32 [address], 1;
    ret;
}}
"""


def source_for(dtype: np.dtype[Any]) -> str:
    """Returns the PTX of the kernel that sets a flag if any value of this type is out of bounds."""
    kind, read = _READS[dtype.name]
    step = _STEP.format(size=dtype.itemsize, read=read, kind=kind, threads=THREADS)
    return _KERNEL.format(kind=kind, per_block=THREADS * _VALUES_PER_THREAD, steps=step * _VALUES_PER_THREAD)


@functools.cache
def _kernel_for(dtype: np.dtype[Any]) -> Any:
    return compiled(source_for(dtype), _NAME) if dtype.name in _READS else None


class _Launch:
    """The arguments of the kernel for one input in one type. The driver copies them at each launch."""

    def __init__(self, dtype: np.dtype[Any], bounds: tuple[float, float], flag: int) -> None:
        self.kernel = _kernel_for(dtype)
        self.start, self.last = ctypes.c_uint64(), ctypes.c_uint64()
        ends = map(_C_TYPES[_READS[dtype.name][0]], bounds) if self.kernel else ()
        self.values = (self.start, self.last, ctypes.c_uint64(flag), *ends)
        self._addresses = (ctypes.c_void_p * len(self.values))(*map(ctypes.addressof, self.values))
        self.arguments = ctypes.addressof(self._addresses)

    def aim_at(self, array: DeviceTensor | GpuArray) -> int:
        """Sets the arguments for an array, and returns the number of blocks that it takes."""
        count = array.size if isinstance(array, GpuArray) else array.nbytes // array.dtype.itemsize
        self.start.value, self.last.value = array.pointer, count - 1
        return -(-count // (THREADS * _VALUES_PER_THREAD))


class Watch:
    """Raises a flag in pinned memory if an input of one runner's calls leaves its bounds."""

    def __init__(self, bounds: Bounds, types: Mapping[str, np.dtype[Any]]) -> None:
        """`types` are those of the session's inputs. Their kernels are compiled now, and not in a call."""
        self._bounds = {name: ends for name, ends in bounds.items() if name in types}
        self._memory, self._beside, self._is_beside = PinnedMemory(4), Stream(), False
        self._flag = ctypes.c_uint32.from_address(self._memory.pointer)
        self._flag.value = 0
        self._launches = {
            (name, types[name]): _Launch(types[name], ends, self._memory.pointer) for name, ends in self._bounds.items()
        }

    def fits_graph(self, given: Mapping[str, Any], tensors: Mapping[str, DeviceTensor]) -> bool:
        """True if a graph's own tensors show all that `given` could. An integer that was narrowed may have wrapped."""
        return all(
            self._launches[name, tensors[name].dtype].kernel
            and (given[name].dtype.kind == "f" or given[name].dtype == tensors[name].dtype)
            for name in self._bounds
        )

    def add_to(self, tensors: Mapping[str, DeviceTensor], captured: Any) -> None:
        """Makes the search a branch of a CUDA graph, so that it costs a call no launch."""
        for name in self._bounds:
            launch = self._launches[name, tensors[name].dtype]
            if blocks := launch.aim_at(tensors[name]):
                add_kernel(driver.CUgraph(int(captured)), [], launch.kernel, (blocks, 1), *launch.values)

    def queue(self, given: Mapping[str, Any], tensors: Mapping[str, DeviceTensor], stream: Stream) -> None:
        """Starts the search, once the run has been queued on `stream`. `tensors` are its copies of `given`."""
        for name, bounds in self._bounds.items():
            array = given[name]
            if type(array) is np.ndarray and array.nbytes <= _MOST_HOST_BYTES:
                if not is_within(array, *bounds):
                    self._flag.value = 1
            elif type(array) is DeviceTensor or (type(array) is GpuArray and array.is_dense):
                # It was complete before the call, so the search can run beside the model.
                self._is_beside = True
                self._launch(name, array, self._beside)
            else:
                self._launch(name, tensors[name], stream)

    def wait(self) -> None:
        if self._is_beside:
            self._is_beside = False
            self._beside.wait()

    def take_flag(self) -> bool:
        """Returns whether a value may have been outside since this was last asked. The runs must have ended."""
        if not self._flag.value:
            return False
        self._flag.value = 0
        return True

    def _launch(self, name: str, array: DeviceTensor | GpuArray, stream: Stream) -> None:
        if not (launch := self._launches.get((name, array.dtype))):
            launch = self._launches[name, array.dtype] = _Launch(array.dtype, self._bounds[name], self._memory.pointer)
        if not launch.kernel:  # The host then decides.
            self._flag.value = 1
        elif blocks := launch.aim_at(array):
            call(
                driver.cuLaunchKernel, launch.kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream.handle, launch.arguments, 0
            )
