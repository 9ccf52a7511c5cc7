"""Gives a failure in the child process a kind for the parent to act on, and a line that a person can read."""

from enginetune.api.errors import (
    CallFailedError,
    CandidateError,
    EnginetuneError,
    OutOfTimeError,
    RuntimeFailedError,
    in_one_line,
)
from enginetune.api.spec import DeviceKind
from enginetune.child import FailureKind, is_disk_full


class BaselineError(CandidateError):
    """The baseline could not be loaded beside a winner."""


def kind_of(error: BaseException, device: DeviceKind) -> FailureKind:
    """Classifies an error by its type and by asking the GPU, never by a runtime's wording."""
    error = _unwrapped(error)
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
    return in_one_line(_unwrapped(error))


def _unwrapped(error: BaseException) -> BaseException:
    return error.__cause__ or error if isinstance(error, CallFailedError) else error
