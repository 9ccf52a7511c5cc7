"""Checks the driver, and whether the GPU is shared. A process of its own does that, as a bad driver can hang it."""

from pathlib import Path

from enginetune.api.base import Record
from enginetune.api.errors import DeviceUnavailableError
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import DeviceKind
from enginetune.child import ChildFailure, run_in_child
from enginetune.device.discover import describe
from enginetune.tuning.doctor.findings import Finding, Status

_DEVICE_FILE = Path("/dev/nvidiactl")
_DRIVER_FIX = "Check the GPU with nvidia-smi, and reinstall its driver or restart the node."


class GpuFindings(Record):
    """The GPU, if one can be used, and the findings about it."""

    device: DeviceInfo | None = None
    findings: list[Finding]


def check_gpu(*, required: bool, seconds: float) -> GpuFindings:
    """Checks the GPU. Having none is a failure only if one is `required`, or if the machine shows that it has one."""
    try:
        found = run_in_child(_look, seconds)
    except ChildFailure as failure:
        if failure.timed_out:
            return _without_gpu(Status.FAILED, f"The driver gave no answer in {seconds:g} s. {_DRIVER_FIX}")
        return _without_gpu(Status.FAILED, f"Asking the driver failed: {failure}. {_DRIVER_FIX}", failure.log)
    except OSError as error:  # The check of tuning meets the same error, and names the fix.
        return _without_gpu(Status.SKIPPED, f"No process could be started to ask the driver: {error}.")
    if found.device or required or _DEVICE_FILE.exists():
        return found
    return _without_gpu(Status.SKIPPED, found.findings[0].message)


def _without_gpu(status: Status, message: str, log: str | None = None) -> GpuFindings:
    return GpuFindings(findings=[Finding(check="driver", status=status, message=message, log=log or None)])


def _look() -> GpuFindings:
    try:
        device = describe(DeviceKind.CUDA)
    except DeviceUnavailableError as error:
        return _without_gpu(Status.FAILED, str(error))
    from enginetune.device.cuda import driver_version

    version = ".".join(map(str, driver_version() or ()))
    message = f"{device.name}, compute capability {device.compute_capability}, with a driver for CUDA {version}."
    driver = Finding(check="driver", status=Status.PASSED, message=message)
    return GpuFindings(device=device, findings=[driver, _check_sharing(device)])


def _check_sharing(device: DeviceInfo) -> Finding:
    from enginetune.device.sharing import is_mig, memory_taken, why_shared

    if warning := why_shared(device):
        status, message = Status.WARNING, f"{warning}."
    elif is_mig(device):
        status, message = Status.PASSED, "This is a MIG instance. Engines tuned here are tuned for its size."
    elif memory_taken() is None:
        status = Status.SKIPPED
        message = "NVML does not tell who else uses the GPU. In a container, add utility to NVIDIA_DRIVER_CAPABILITIES."
    else:
        status, message = (
            Status.PASSED,
            "Nothing else uses the GPU now. One that is time-sliced but idle looks the same.",
        )
    return Finding(check="sharing", status=status, message=message)
