"""Puts what a runtime raised into a line that a person can read."""

import errno
import re

from enginetune.api.errors import DiskFullError, EnginetuneError

# The C++ function and source line that ONNX Runtime puts before its message.
_SOURCE_LOCATION = re.compile(r"\S*/\S+\.(cc|cu|h):\d+ [^()]*\((?:[^()]|\([^()]*\))*\)( const)?( \[with [^]]*\])? ?")


def describe_failure(error: BaseException) -> str:
    text = _SOURCE_LOCATION.sub("", " ".join(str(error).split()))
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : (FAIL : )?", "", text)
    if not isinstance(error, EnginetuneError) and type(error).__module__ == "builtins":
        text = f"{type(error).__name__}: {text}"
    return text[:600]


def is_disk_full(error: BaseException | None) -> bool:
    """A full disk is not the fault of the configuration that met it."""
    while error is not None:
        if isinstance(error, DiskFullError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return True
        error = error.__cause__
    return False
