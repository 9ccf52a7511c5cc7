"""GPU memory for a session's own use. Unlike a Buffer it has no pinned twin, which scratch space would waste."""

import weakref

from cuda.bindings import runtime

from enginetune.device.cuda import CudaError

_SMALLEST = 256  # An empty tensor still needs an address.


class DeviceMemory:
    def __init__(self, size: int) -> None:
        self.size = max(size, _SMALLEST)
        status, pointer = runtime.cudaMalloc(self.size)
        if status:
            runtime.cudaGetLastError()
            raise CudaError(f"{status.name}: cannot allocate {self.size} bytes")
        self.pointer = int(pointer)
        weakref.finalize(self, runtime.cudaFree, self.pointer).atexit = False


def copy(target: int, source: int, size: int, stream: int) -> None:
    (status,) = runtime.cudaMemcpyAsync(target, source, size, runtime.cudaMemcpyKind.cudaMemcpyDefault, stream)
    if status:
        raise CudaError(f"{status.name}: cannot copy {size} bytes")
