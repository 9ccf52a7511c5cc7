"""Finds out whether other processes use the GPU. Importing this needs the gpu extra.

A container is not told that its GPU is time-sliced, and does not see the other processes. It does see their memory.
"""

from enginetune.api.figures import DeviceInfo
from enginetune.api.units import format_bytes
from enginetune.device import cuda

# Less than the smallest CUDA context, and more than an idle driver holds.
_IDLE_BYTES = 64 * 2**20
_ADVICE = "Others' work then enters the timings. Tune on a GPU that is not shared, or on a MIG instance"


def is_mig(device: DeviceInfo) -> bool:
    """Returns whether the GPU is a MIG instance, which CUDA names like NVIDIA A100-SXM4-40GB MIG 1g.5gb."""
    return " MIG " in device.name


def why_shared(device: DeviceInfo) -> str | None:
    """Returns a warning if the GPU is shared. Call it before this process uses the GPU."""
    if cuda.is_under_mps():
        return f"The GPU is shared through MPS. {_ADVICE}"
    if not is_mig(device) and (taken := memory_taken()) is not None and taken > _IDLE_BYTES:
        return f"The GPU seems to be shared or time-sliced: {format_bytes(taken)} of it were already in use. {_ADVICE}"
    return None


def memory_taken() -> int | None:
    """Returns the bytes that all processes hold, or None if NVML cannot tell. Asking CUDA would take some."""
    try:
        from cuda.bindings import nvml
    except ImportError:  # The first releases for CUDA 13 lack it.
        return None
    try:
        nvml.init_v2()
        try:
            memory = nvml.device_get_memory_info_v2(nvml.device_get_handle_by_pci_bus_id_v2(cuda.pci_address()))
        finally:
            nvml.shutdown()
    except (RuntimeError, nvml.NvmlError):
        return None
    return int(memory.total - memory.free - memory.reserved)
