"""Turns the small memsets of a captured CUDA graph into kernels. Importing this needs the gpu extra.

cuBLAS and cuDNN zero a counter before some of their kernels. A graph hands a memset to another part of the GPU than its
kernels, and going there and back takes longer than a kernel that does the same.
"""

import ctypes
from typing import Any

from cuda.bindings import driver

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


def replace_memsets(captured: Any) -> int:
    """Returns how many were replaced: none, where the driver cannot compile the kernel."""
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
