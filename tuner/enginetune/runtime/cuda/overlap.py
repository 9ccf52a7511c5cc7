"""Lets kernels of a captured CUDA graph start while the one before them ends. Importing this needs the gpu extra.

Between two small kernels a GPU stands idle for about a microsecond. From compute capability 9.0, a kernel that begins
by waiting for the one before it can be launched ahead, which CUDA calls a programmatic dependent launch.
"""

from collections.abc import Collection
from typing import Any

from cuda.bindings import driver

from enginetune.runtime.cuda.driver import KERNEL, call, depend_loosely, editable_nodes, kind_of, listed

_PORT = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC


def overlap_launches(captured: Any, waiting: Collection[str]) -> int:
    """`waiting` names the kernels that begin with the wait. Returns how many launches now overlap."""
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
