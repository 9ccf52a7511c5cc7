"""Captures the work of a stream as a CUDA graph, and edits that graph for speed. Importing this needs the gpu extra."""

import gc
import logging
import weakref
from collections.abc import Callable, Collection
from typing import Any

from cuda.bindings import driver, runtime

from enginetune.device.cuda import CAPTURE_LOCK, Stream, checked
from enginetune.runtime.cuda.driver import KERNEL, call, depend_loosely, editable_nodes, kind_of, listed
from enginetune.runtime.cuda.memsets import replace_memsets
from enginetune.runtime.cuda.prefetch import prefetch_weights

logger = logging.getLogger(__name__)
_PORT = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC


def capture(
    stream: Stream, enqueue: Callable[[], None], *, prefetch: bool = False, overlap: Collection[str] = ()
) -> Callable[[], None]:
    """Records what `enqueue` queues on the stream as a CUDA graph, and returns a call that queues all of it at once.

    `overlap` names the kernels that may start before the one ahead of them has ended.
    """
    native = stream.native
    graph = _record(native, enqueue)
    try:
        if prefetch:  # First, while the nodes are still listed in the order of their capture.
            prefetch_weights(graph)
        replace_memsets(graph)
        if overlap:
            overlap_launches(graph, overlap)
        executable = checked(runtime.cudaGraphInstantiate(graph, 0))
    except RuntimeError as error:
        logger.warning("The CUDA graph stays as it was captured, as %s", error)
        runtime.cudaGraphDestroy(graph)  # It may be half edited.
        executable = checked(runtime.cudaGraphInstantiate(graph := _record(native, enqueue), 0))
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
