"""Gives a failure in the child process a kind for the parent to act on, and a line that a person can read."""

import re

from enginetune.api.errors import CandidateError, EnginetuneError, OutOfTimeError, RuntimeFailedError
from enginetune.api.spec import DeviceKind
from enginetune.child import FailureKind, is_disk_full

# The C++ function and source line that ONNX Runtime puts before its message.
_SOURCE_LOCATION = re.compile(r"\S*/\S+\.(cc|cu|h):\d+ [^()]*\((?:[^()]|\([^()]*\))*\)( const)?( \[with [^]]*\])? ?")


class BaselineError(CandidateError):
    """The baseline could not be loaded beside a winner."""


def kind_of(error: BaseException, device: DeviceKind) -> FailureKind:
    """Classifies an error by its type and by asking the GPU, never by a runtime's wording."""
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
