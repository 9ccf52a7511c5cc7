"""Finds and describes the devices of this machine."""

from enginetune.api.errors import DeviceUnavailableError
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import DeviceKind
from enginetune.device import host


def describe(kind: DeviceKind) -> DeviceInfo:
    """The CPU, or the first GPU that CUDA_VISIBLE_DEVICES leaves. Takes no GPU memory."""
    if kind is DeviceKind.CPU:
        return DeviceInfo(kind=kind, name=host.cpu_name(), cores=host.usable_cores())
    try:
        from enginetune.device import cuda
    except ModuleNotFoundError:
        raise DeviceUnavailableError(
            "CUDA support is not installed. Install enginetune[gpu] in place of enginetune[cpu], or use the CPU."
        ) from None
    try:
        name, capability = cuda.identify()
    except RuntimeError as error:  # The bindings raise their own when there is no driver at all.
        raise DeviceUnavailableError(
            f"No NVIDIA GPU can be used here ({str(error).splitlines()[0][:160]}). "
            "It needs a driver for CUDA 13 and, in a pod, the NVIDIA device plugin. Or use the CPU."
        ) from None
    return DeviceInfo(kind=kind, name=name, compute_capability=capability)
