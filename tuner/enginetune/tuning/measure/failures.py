"""Gives a failure in the child process a kind for the parent to act on, and a line that a person can read."""

import errno
import re
from enum import StrEnum

from enginetune.api.errors import CandidateError, DiskFullError, EnginetuneError, OutOfTimeError, RuntimeFailedError
from enginetune.api.spec import DeviceKind

# The C++ function and source line that ONNX Runtime puts before its message.
_SOURCE_LOCATION = re.compile(r"\S*/\S+\.(cc|cu|h):\d+ [^()]*\((?:[^()]|\([^()]*\))*\)( const)?( \[with [^]]*\])? ?")


class FailureKind(StrEnum):
    """The kind of a failure, which decides what becomes of the child process and the job."""

    REFUSED = "refused"
    """Our own code refused the candidate. Only after this kind is the process used again."""
    RUNTIME = "runtime"
    """A runtime raised an error or crashed, and may have been left in any state."""
    DEVICE = "device"
    """The process can no longer use its GPU."""
    MEMORY = "memory"
    DISK = "disk"
    """The disk is full, which is not the fault of the candidate that met it."""
    TIMEOUT = "timeout"
    BASELINE = "baseline"
    """The baseline failed beside a winner, which is not the winner's fault."""

    @property
    def spoils_the_rest(self) -> bool:
        """Whether nothing more is worth trying in this process."""
        return self in (FailureKind.DEVICE, FailureKind.DISK)


class BaselineError(CandidateError):
    """The baseline could not be loaded beside a winner."""


def kind_of(error: BaseException, device: DeviceKind) -> FailureKind:
    """Decided by the error's type and by asking the GPU, never by a runtime's wording."""
    if is_disk_full(error):
        return FailureKind.DISK
    if isinstance(error, OutOfTimeError):
        return FailureKind.TIMEOUT
    if isinstance(error, BaselineError):
        return FailureKind.BASELINE
    if device is DeviceKind.CUDA:
        from enginetune.device import cuda

        if isinstance(error, cuda.CudaError) or cuda.is_broken():
            return FailureKind.DEVICE
    if isinstance(error, MemoryError):
        return FailureKind.MEMORY
    is_ours = isinstance(error, EnginetuneError) and not isinstance(error, RuntimeFailedError)
    return FailureKind.REFUSED if is_ours else FailureKind.RUNTIME


def describe_failure(error: BaseException) -> str:
    text = _SOURCE_LOCATION.sub("", " ".join(str(error).split()))
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : (FAIL : )?", "", text)
    if not isinstance(error, EnginetuneError) and type(error).__module__ == "builtins":
        text = f"{type(error).__name__}: {text}"
    return text[:600]


def is_disk_full(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, DiskFullError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return True
        error = error.__cause__
    return False
