"""The calls to the CUDA driver that editing a captured graph takes. Importing this needs the gpu extra."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

KERNEL = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
MEMSET = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET
THREADS = 256


def call(function: Any, *arguments: object) -> list[Any]:
    status, *values = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return list(values)


def listed(function: Any, owner: Any) -> list[Any]:
    """Returns the nodes that a call lists. The driver is asked first for their count, and then for that many."""
    count = call(function, owner)[-1]
    return list(call(function, owner, count)[0]) if count else []


def kind_of(node: Any) -> Any:
    return call(driver.cuGraphNodeGetType, node)[0]


def editable_nodes(graph: Any) -> list[tuple[Any, Any]]:
    """Returns each node with its kind. A graph that allocates, as cuBLAS may, cannot be edited and gives none."""
    nodes = [(node, kind_of(node)) for node in listed(driver.cuGraphGetNodes, graph)]
    plain = (KERNEL, MEMSET, driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMCPY)
    return nodes if all(kind in plain for _, kind in nodes) else []


def depend_loosely(graph: Any, first: Any, second: Any, port: int) -> None:
    """Lets `second` start once `first` has reached `port`. It has to wait for the end of `first` by itself."""
    edge = driver.CUgraphEdgeData()
    edge.type, edge.from_port = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, port
    call(driver.cuGraphAddDependencies, graph, [first], [second], [edge], 1)


@functools.cache
def compiled(ptx: str, name: str) -> Any:
    """Returns the kernel, or None if the GPU is too old for it or a container lacks the driver's compiler."""
    status, module = driver.cuModuleLoadData(f"{ptx}\0".encode())
    return None if status else call(driver.cuModuleGetFunction, module, name.encode())[0]


def add_kernel(graph: Any, after: Sequence[Any], kernel: Any, blocks: tuple[int, int], *arguments: Any) -> Any:
    """Adds a node with THREADS threads in each block. The arguments are ctypes objects, and are copied."""
    addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    launch = driver.CUDA_KERNEL_NODE_PARAMS()
    launch.func, launch.kernelParams = kernel, ctypes.addressof(addresses)
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = *blocks, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = THREADS, 1, 1
    return call(driver.cuGraphAddKernelNode, graph, list(after), len(after), launch)[0]


def arguments_of(node: Any) -> list[bytes]:
    """Returns the arguments of a kernel node, each apart or all in one, as its library gave them."""
    (launch,) = call(driver.cuGraphKernelNodeGetParams, node)
    if launch.extra:  # Pairs of a key and an address, in any order.
        words = ctypes.cast(int(launch.extra), ctypes.POINTER(ctypes.c_size_t))
        entries: dict[int, int] = {}
        while (key := words[2 * len(entries)]) != driver.CU_LAUNCH_PARAM_END_AS_INT and key not in entries:
            entries[key] = words[2 * len(entries) + 1]
        start = entries.get(driver.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT)
        size = entries.get(driver.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT)
        return [ctypes.string_at(start, ctypes.c_size_t.from_address(size).value)] if start and size else []
    starts = ctypes.cast(int(launch.kernelParams), ctypes.POINTER(ctypes.c_size_t))
    found: list[bytes] = []
    while starts and not (info := driver.cuFuncGetParamInfo(launch.func, len(found)))[0]:
        found.append(ctypes.string_at(starts[len(found)], info[2]))
    return found
