"""One hierarchy of errors gives both the exit status of a command and the reason of a condition.

A message says what is wrong, where, and what to do about it. It names a field with `spec_field` or `argument`
of enginetune.api.messages, never as plain text.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import ClassVar

from enginetune.api.messages import dotted, mentions_in

# The C++ function and source line that ONNX Runtime puts before its message.
_SOURCE_LOCATION = re.compile(r"\S*/\S+\.(cc|cu|h):\d+ [^()]*\((?:[^()]|\([^()]*\))*\)( const)?( \[with [^]]*\])? ?")

# As g++, clang, nvcc, ptxas and the linker write it.
_COMPILER_ERROR = re.compile(r"(?<= )(fatal error:|error *:|fatal +:|undefined reference|cannot find -l).{0,40}")
# Characters: of a reason, of what it keeps before a compiler's error, and of what it keeps of any other's end.
_LONGEST, _INTRODUCTION, _END = 600, 80, 200


class EnginetuneError(Exception):
    """An expected failure, shown as a message and never as a traceback."""

    reason: ClassVar[str] = "TuningFailed"
    exit_status: ClassVar[int] = 1

    @property
    def fields(self) -> list[str]:
        """The fields and arguments that the message names, such as "spec.budget.trials"."""
        return list(dict.fromkeys(dotted(mention.path) for mention in mentions_in(str(self))))


class BadInputError(EnginetuneError):
    """The user has to change something."""

    reason = "BadInput"
    exit_status = 2


class InvalidSpecError(BadInputError):
    """A job, a flag or a keyword is wrong."""

    reason = "InvalidSpec"


class InvalidModelError(BadInputError):
    """The model is no valid ONNX file, or cannot be run."""

    reason = "InvalidModel"


class InvalidSamplesError(BadInputError):
    """The samples cannot be read, or do not fit the model."""

    reason = "InvalidSamples"


class SourceNotFoundError(BadInputError):
    """A model or samples URI names nothing, or access to it is refused."""

    reason = "SourceNotFound"


class InvalidEngineError(BadInputError):
    """A stored engine is missing, incomplete or damaged."""

    reason = "InvalidEngine"


class IncompatibleEngineError(BadInputError):
    """A stored engine is whole, but was built for other hardware or another runtime."""

    reason = "IncompatibleEngine"


class EngineNotFoundError(BadInputError):
    """The catalog has no engine that fits a name or a model."""

    reason = "EngineNotFound"


class InvalidInputsError(BadInputError, ValueError):
    """The arrays given to an engine do not fit its model, or the ranges that it was tuned for."""

    reason = "InvalidInputs"


class OutsideDomainError(InvalidInputsError):
    """A program was not built for a call. An engine then gives the call to the original model."""


class DamagedStateError(BadInputError):
    """A file of a catalog or a study is missing or damaged, so the command stops for that model."""

    reason = "DamagedState"


class UnsuitableStoreError(BadInputError):
    """The store answers, but refuses access or lacks a feature that tuning relies on."""

    reason = "StoreUnsuitable"


class LimitsNotMetError(EnginetuneError):
    """No configuration met the limits on accuracy, latency and memory."""

    reason = "LimitsNotMet"
    exit_status = 3


class RegressionError(EnginetuneError):
    """An engine is worse than the one that it would replace."""

    reason = "Regressed"
    exit_status = 4


class InconclusiveError(EnginetuneError):
    """A comparison neither showed a regression nor ruled one out."""

    reason = "Inconclusive"
    exit_status = 5


class RegistryError(EnginetuneError):
    """An OCI registry cannot be reached, or refuses a request."""

    reason = "RegistryUnavailable"


class ClusterError(EnginetuneError):
    """The API server cannot be reached, or refuses a request."""

    reason = "ClusterUnavailable"


class StoreUnreachableError(EnginetuneError):
    """The object store does not answer."""

    reason = "StoreUnreachable"


class DownloadFailedError(EnginetuneError):
    """A model or its samples could not be downloaded."""

    reason = "DownloadFailed"


class DiskFullError(EnginetuneError):
    """A disk filled up. The study resumes once there is room."""

    reason = "DiskFull"


class StoreFullError(DiskFullError):
    """The object store answers, but has no room."""

    reason = "StoreFull"


class OutOfMemoryError(EnginetuneError):
    """Memory ran out, even for the untuned model."""

    reason = "OOMKilled"


class DeviceUnavailableError(EnginetuneError):
    """The device that a target names is not present or not usable."""

    reason = "DeviceUnavailable"


class BackendUnavailableError(EnginetuneError):
    """A back end is not installed, or cannot take the device, the model or the job."""

    reason = "BackendUnavailable"


class BackendMissingError(BackendUnavailableError):
    """A back end's runtime is not installed, as opposed to installed and broken."""


class UnsupportedGpuError(BackendUnavailableError):
    """A runtime has no code for the GPU's architecture. Trying again on the same kind of node cannot help."""

    exit_status = 2


class MissingDependencyError(EnginetuneError):
    """An optional package or program is not installed."""

    reason = "MissingDependency"


class CandidateError(EnginetuneError):
    """One configuration cannot be built or run. That costs a trial, not the job."""

    reason = "CandidateFailed"


class LackingNodesError(CandidateError):
    """A back end cannot take some nodes of a graph. The graph can then be cut at those."""

    def __init__(self, message: str, nodes: Collection[str] = ()) -> None:
        super().__init__(message)
        self.nodes = nodes


class OutOfTimeError(CandidateError):
    """A build has stopped itself at its deadline."""


class RuntimeFailedError(CandidateError):
    """A call into a runtime failed, and the runtime may not be usable afterwards."""


class CallFailedError(EnginetuneError, RuntimeError):
    """An engine's runtime failed on a call, as it does on a division by zero. Its own error is the cause."""

    reason = "CallFailed"


class EngineClosedError(EnginetuneError, RuntimeError):
    """An engine was closed, or belongs to the process from which this one was forked."""

    reason = "EngineClosed"


@contextmanager
def installed(purpose: str, extras: str) -> Iterator[None]:
    """Names the extras to install if an import inside the block finds no package."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"{purpose} needs the package {error.name!r}, which is not installed. Install {extras}."
        ) from error


@contextmanager
def tuner_installed() -> Iterator[None]:
    with installed("Tuning or loading an engine", "enginetune[cpu], or enginetune[gpu] for an NVIDIA GPU"):
        yield


def in_one_line(error: BaseException) -> str:
    """Returns the message of any error, without the places in a runtime's source."""
    text = _SOURCE_LOCATION.sub("", " ".join(str(error).split()))
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : (FAIL : )?", "", text)
    if not isinstance(error, EnginetuneError) and type(error).__module__ == "builtins":
        text = f"{type(error).__name__}: {text}"
    return text if len(text) <= _LONGEST else _shortened(text, str(error))


def _shortened(text: str, lines: str) -> str:
    """Leaves out the middle. A compiler's own error follows its whole command line, and a traceback's comes last."""
    if found := _COMPILER_ERROR.search(lines):
        if (start := text.find(" ".join(found[0].split()))) > _INTRODUCTION:
            return f"{text[:_INTRODUCTION]} ... {text[start:]}"[:_LONGEST]
        if start >= 0:
            return text[:_LONGEST]
    return f"{text[: _LONGEST - _END]} ... {text[-_END:]}"


def is_absent(error: Exception, package: str) -> bool:
    """Returns true if an import failed because the package is missing, and false if the package is broken."""
    return isinstance(error, ModuleNotFoundError) and error.name == package
