"""Finds and describes the devices of this machine."""

from enginetune.api.errors import DeviceUnavailableError
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import DeviceKind
from enginetune.device import host

_OLDEST_CUDA = (13, 0)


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
            f"No NVIDIA GPU can be used here ({str(error).splitlines()[0][:160]}). {_advice()} Or use the CPU."
        ) from None
    return DeviceInfo(kind=kind, name=name, compute_capability=capability)


def _advice() -> str:
    """Returns what to do about the driver. CUDA gives the same error for one that is too old and for none."""
    from enginetune.device import cuda

    try:
        found = cuda.driver_version()
    except RuntimeError:
        found = None
    if found is None:
        return (
            "No driver was found: install one for CUDA 13. In a pod, ask for nvidia.com/gpu, check runtimeClassName, "
            "and have the driver's folder in LD_LIBRARY_PATH, which on GKE is /usr/local/nvidia/lib64."
        )
    if found < _OLDEST_CUDA:
        return "The driver is for CUDA {}.{}: install one for CUDA 13, which is release 580 or later.".format(*found)
    return "Check CUDA_VISIBLE_DEVICES and nvidia-smi, and in a pod that it asks for nvidia.com/gpu."
