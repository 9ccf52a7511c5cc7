"""Captures the work of a stream as a CUDA graph, and edits that graph for speed. Importing this needs the gpu extra."""

import ctypes
import gc
import logging
import weakref
from collections.abc import Callable, Collection
from typing import Any

from cuda.bindings import driver, runtime

from enginetune.device.cuda import CAPTURE_LOCK, Stream, checked
from enginetune.runtime.cuda.driver import (
    KERNEL,
    MEMSET,
    THREADS,
    add_kernel,
    call,
    compiled,
    depend_loosely,
    editable_nodes,
    kind_of,
    listed,
)
from enginetune.runtime.cuda.prefetch import prefetch_weights

logger = logging.getLogger(__name__)
_PORT = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
# Beyond this, a thread for each byte is no match for a memset.
_MOST_BYTES = 4096
_NAME = "enginetune_zero"
_ZERO_BYTES = """
.version 7.8
.target {target}
.address_size 64
.visible .entry enginetune_zero(.param .u64 target, .param .u32 size) {{
    .reg .pred past;
    .reg .u32 block, threads, thread, index, end;
    .reg .u64 address, offset;
    {wait}
    mov.u32 block, %ctaid.x;
    mov.u32 threads, %ntid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 index, block, threads, thread;
    ld.param.u32 end, [size];
    setp.ge.u32 past, index, end;
    @past ret;
    ld.param.u64 address, [target];
    cvt.u64.u32 offset, index;
    add.u64 address, address, offset;
    st.u8 [address], 0;
    ret;
}}
"""
_PLAIN = _ZERO_BYTES.format(target="sm_75", wait="")
# From compute capability 9.0 it can start beside the kernel before it, and wait on the GPU until that one has ended.
_WAITING = _ZERO_BYTES.format(target="sm_90", wait="griddepcontrol.wait;")


def capture(
    stream: Stream,
    enqueue: Callable[[], None],
    *,
    prefetch: bool = False,
    overlap: Collection[str] = (),
    add_to: Callable[[Any], None] | None = None,
) -> Callable[[], None]:
    """Records what `enqueue` queues on the stream as a CUDA graph, and returns a call that queues all of it at once.

    `overlap` names the kernels that may start before the one ahead of them has ended. `add_to` adds further nodes.
    """
    native, add_to = stream.native, add_to or (lambda _: None)
    graph = _record(native, enqueue)
    try:
        if prefetch:  # First, while the nodes are still listed in the order of their capture.
            prefetch_weights(graph)
        replace_memsets(graph)
        if overlap:
            overlap_launches(graph, overlap)
        add_to(graph)
        executable = checked(runtime.cudaGraphInstantiate(graph, 0))
    except RuntimeError as error:
        logger.warning("The CUDA graph stays as it was captured, as %s", error)
        runtime.cudaGraphDestroy(graph)  # It may be half edited.
        add_to(graph := _record(native, enqueue))
        executable = checked(runtime.cudaGraphInstantiate(graph, 0))
    runtime.cudaGraphDestroy(graph)

    def replay() -> None:
        checked(runtime.cudaGraphLaunch(executable, native))

    weakref.finalize(replay, runtime.cudaGraphExecDestroy, executable).atexit = False
    return replay


def _record(stream: Any, enqueue: Callable[[], None]) -> Any:
    mode = runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
    with CAPTURE_LOCK:
        collecting = gc.isenabled()
        gc.disable()  # Freeing GPU memory on this thread would spoil the recording.
        try:
            checked(runtime.cudaStreamBeginCapture(stream, mode))
            try:
                enqueue()
            finally:
                ended = runtime.cudaStreamEndCapture(stream)
        finally:
            if collecting:
                gc.enable()
    return checked(ended)


def overlap_launches(captured: Any, waiting: Collection[str]) -> int:
    """Lets the kernels named in `waiting` start while the one before them ends, and returns how many now do.

    Between two small kernels a GPU does nothing for about a microsecond. From compute capability 9.0, a kernel that
    begins by waiting for the one before it can be launched ahead, which CUDA calls a programmatic dependent launch.
    """
    graph, count = driver.CUgraph(int(captured)), 0
    for node, kind in editable_nodes(graph):
        if kind == KERNEL and _name_of(node) in waiting:
            before = listed(driver.cuGraphNodeGetDependencies, node)
            if [kind_of(each) for each in before] == [KERNEL]:
                call(driver.cuGraphRemoveDependencies, graph, before, [node], None, 1)
                depend_loosely(graph, before[0], node, _PORT)
                count += 1
    return count


def _name_of(node: Any) -> str | None:
    status, name = driver.cuFuncGetName(call(driver.cuGraphKernelNodeGetParams, node)[0].func)
    return None if status else name.decode()


def replace_memsets(captured: Any) -> int:
    """Turns small memsets into kernels, and returns how many: none, where the driver cannot compile the kernel.

    cuBLAS and cuDNN zero a counter before some of their kernels. A graph hands a memset to another part of the GPU than
    its kernels, and going there and back takes longer than a kernel that does the same.
    """
    graph, replaced = driver.CUgraph(int(captured)), 0
    for node in (node for node, kind in editable_nodes(graph) if kind == MEMSET):
        (memset,) = call(driver.cuGraphMemsetNodeGetParams, node)
        size = memset.width * memset.elementSize
        if memset.value == 0 and memset.height <= 1 and 0 < size <= _MOST_BYTES and compiled(_PLAIN, _NAME):
            _swap(graph, node, int(memset.dst), size)
            replaced += 1
    return replaced


def _swap(graph: Any, node: Any, target: int, size: int) -> None:
    launch = (-(-size // THREADS), 1), ctypes.c_uint64(target), ctypes.c_uint32(size)
    before = listed(driver.cuGraphNodeGetDependencies, node)
    if [kind_of(each) for each in before] == [KERNEL] and (waiting := compiled(_WAITING, _NAME)):
        zeroing = add_kernel(graph, [], waiting, *launch)
        depend_loosely(graph, before[0], zeroing, driver.CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER)
    else:
        zeroing = add_kernel(graph, before, compiled(_PLAIN, _NAME), *launch)
    for after in listed(driver.cuGraphNodeGetDependentNodes, node):
        call(driver.cuGraphAddDependencies, graph, [zeroing], [after], None, 1)
    call(driver.cuGraphDestroyNode, node)
