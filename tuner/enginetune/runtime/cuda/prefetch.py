"""Fetches a captured CUDA graph's weights into the GPU's cache ahead of use. Importing this needs the gpu extra.

At a small batch each kernel is over in microseconds, and spends much of that waiting for its weights to come from
memory. The fetches run beside the graph's own kernels. None of those waits for one, and a fetch writes nothing.

No runtime says where it keeps its weights. But an activation's address is given to at least two kernels, its writer and
its reader, and a weight's to one. A wrong guess costs time, and changes no result.
"""

import ctypes
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from cuda.bindings import driver

from enginetune.runtime.cuda.driver import KERNEL, THREADS, add_kernel, arguments_of, call, compiled, kind_of, listed

MOST_SPANS = 64
# Shares of the cache. One group is read while the next arrives, and the activations need room too.
_GROUP = 1 / 32
_LARGEST = 1 / 4
# How many kernels before its first reader a group sets off.
_LEAD = 2
_BLOCKS = 8
_LINE = 128
# Each row of blocks takes one span, given as its start and its end.
_FETCH = f"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry enginetune_prefetch(.param .align 8 .b8 spans[{16 * MOST_SPANS}]) {{
    .reg .pred past;
    .reg .u32 row, block, thread, index;
    .reg .u64 span, address, end;
    mov.u32 row, %ctaid.y;
    mov.u64 span, spans;
    mad.wide.u32 span, row, 16, span;
    ld.param.u64 address, [span];
    ld.param.u64 end, [span + 8];
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 index, block, {THREADS}, thread;
    mad.wide.u32 address, index, {_LINE}, address;
next:
    setp.ge.u64 past, address, end;
    @past ret;
    prefetch.global.L2 [address];
    add.u64 address, address, {_BLOCKS * THREADS * _LINE};
    bra next;
}}
"""


def prefetch_weights(captured: Any) -> int:
    """Returns how many bytes a replay fetches: none, where the driver cannot compile the kernel."""
    if not (fetch := compiled(_FETCH, "enginetune_prefetch")):
        return 0
    graph = driver.CUgraph(int(captured))
    kernels = [node for node in listed(driver.cuGraphGetNodes, graph) if kind_of(node) == KERNEL]
    groups = schedule([_addresses(node) for node in kernels], _cache_bytes())
    for index, spans in groups:
        bounds = (ctypes.c_uint64 * (2 * MOST_SPANS))(*(at for s in spans for at in (s.start, s.stop)))
        add_kernel(graph, [kernels[index]], fetch, (_BLOCKS, len(spans)), bounds)
    return sum(len(span) for _, spans in groups for span in spans)


def _addresses(node: Any) -> dict[int, int]:
    """Maps each argument of a kernel that points into GPU memory to the end of its allocation."""
    words = {word for data in arguments_of(node) for word in np.frombuffer(data, np.uint64, len(data) // 8).tolist()}
    allocations = {word: driver.cuMemGetAddressRange(word) for word in words if word}
    return {word: int(start) + size for word, (status, start, size) in allocations.items() if not status}


def _cache_bytes() -> int:
    (device,) = call(driver.cuCtxGetDevice)
    return int(
        call(driver.cuDeviceGetAttribute, driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, device)[0]
    )


def schedule(kernels: Sequence[Mapping[int, int]], cache_bytes: int) -> list[tuple[int, list[range]]]:
    """Returns groups of spans to fetch, each with the index of the kernel that it follows.

    `kernels` has the addresses that each kernel is given, in order, and where the allocation around each one ends.
    """
    users = Counter(address for kernel in kernels for address in kernel)
    following = dict(pairwise(sorted(users)))
    groups: list[tuple[int, list[range]]] = []
    for index, kernel in enumerate(kernels[_LEAD:]):
        for address, end in sorted(kernel.items()):
            span = range(address, min(end, following.get(address, end)))
            # What is larger would push itself out of the cache, or is a table of which a few rows are read.
            if users[address] > 1 or len(span) > _LARGEST * cache_bytes:
                continue
            if not groups or _is_full(groups[-1][1], cache_bytes):
                groups.append((index, []))
            groups[-1][1].append(span)
    return groups


def _is_full(spans: list[range], cache_bytes: int) -> bool:
    return len(spans) == MOST_SPANS or sum(map(len, spans)) >= _GROUP * cache_bytes
