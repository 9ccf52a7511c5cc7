"""Turning the small memsets of a captured CUDA graph into kernels. Importing this needs the gpu extra.

cuBLAS and cuDNN zero a counter before some of their kernels. A graph hands a memset to another part of the GPU than its
kernels, and going there and back takes longer than a kernel that does the same.
"""

import ctypes
import functools
from typing import Any

from cuda.bindings import driver

_KINDS = driver.CUgraphNodeType
# No node can be removed from a graph that allocates, as some large matrix products of cuBLAS do.
_PLAIN_KINDS = (_KINDS.CU_GRAPH_NODE_TYPE_KERNEL, _KINDS.CU_GRAPH_NODE_TYPE_MEMCPY, _KINDS.CU_GRAPH_NODE_TYPE_MEMSET)
_THREADS = 256
# Beyond this, a thread for each byte is no match for a memset.
_MOST_BYTES = 4096
_ZERO_BYTES = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry enginetune_zero(.param .u64 target, .param .u32 size) {
    .reg .pred past;
    .reg .u32 block, threads, thread, index, end;
    .reg .u64 address, offset;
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
}
\0"""


def replace_memsets(captured: Any) -> int:
    """Returns how many were replaced: none, where the driver cannot compile the kernel."""
    graph = driver.CUgraph(int(captured))
    nodes = [(node, _call(driver.cuGraphNodeGetType, node)[0]) for node in _listed(driver.cuGraphGetNodes, graph)]
    if any(kind not in _PLAIN_KINDS for _, kind in nodes):
        return 0
    replaced = 0
    for node in (node for node, kind in nodes if kind == _KINDS.CU_GRAPH_NODE_TYPE_MEMSET):
        (memset,) = _call(driver.cuGraphMemsetNodeGetParams, node)
        size = memset.width * memset.elementSize
        if memset.value == 0 and memset.height <= 1 and 0 < size <= _MOST_BYTES and (kernel := _kernel()):
            _swap(graph, node, kernel, int(memset.dst), size)
            replaced += 1
    return replaced


def _swap(graph: Any, node: Any, kernel: Any, target: int, size: int) -> None:
    arguments = ctypes.c_uint64(target), ctypes.c_uint32(size)
    addresses = (ctypes.c_void_p * 2)(*map(ctypes.addressof, arguments))
    launch = driver.CUDA_KERNEL_NODE_PARAMS()
    launch.func, launch.kernelParams = kernel, ctypes.addressof(addresses)
    launch.gridDimX, launch.blockDimX = -(-size // _THREADS), _THREADS
    launch.gridDimY = launch.gridDimZ = launch.blockDimY = launch.blockDimZ = 1
    before = _listed(driver.cuGraphNodeGetDependencies, node)
    (twin,) = _call(driver.cuGraphAddKernelNode, graph, before, len(before), launch)
    for after in _listed(driver.cuGraphNodeGetDependentNodes, node):
        _call(driver.cuGraphAddDependencies, graph, [twin], [after], None, 1)
    _call(driver.cuGraphDestroyNode, node)


@functools.cache
def _kernel() -> Any:
    """A container may lack the driver's compiler, which is a library of its own."""
    status, module = driver.cuModuleLoadData(_ZERO_BYTES)
    return None if status else _call(driver.cuModuleGetFunction, module, b"enginetune_zero")[0]


def _listed(function: Any, owner: Any) -> list[Any]:
    """These calls give the count when asked for nothing, and the nodes when asked for that many."""
    count = _call(function, owner)[-1]
    return list(_call(function, owner, count)[0]) if count else []


def _call(function: Any, *arguments: object) -> list[Any]:
    status, *values = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return list(values)
