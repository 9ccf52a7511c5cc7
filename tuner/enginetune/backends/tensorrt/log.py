"""TensorRT reports a failure by returning nothing and logging why. This turns the two into an error."""

import logging
import re
from collections import deque

from enginetune.api.errors import RuntimeFailedError
from enginetune.backends.tensorrt.library import trt

logger = logging.getLogger(__name__)

_KEPT_ERRORS = 16
_SOURCE_LOCATION = re.compile(r"\[\w+\.\w+:+[^\]]*\] ?| ?In \S+ at \S+:\d+|Error Code \d+: ")


class _Log(trt.ILogger):  # type: ignore[misc]
    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: deque[str] = deque(maxlen=_KEPT_ERRORS)

    def log(self, severity: trt.ILogger.Severity, msg: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self.errors.append(msg)
        if int(severity) <= int(trt.ILogger.Severity.WARNING):
            logger.warning("TensorRT: %s", plain(msg))


# TensorRT keeps the first logger of a process for everything.
LOG = _Log()
# Some ONNX operators are plugins, which the parser and the runtime both look up.
trt.init_libnvinfer_plugins(LOG, "")


def failure(what: str) -> RuntimeFailedError:
    """Returns the error for a call that has just failed."""
    reasons = dict.fromkeys(plain(message) for message in list(LOG.errors))
    LOG.errors.clear()
    # The last one is the call's own. Those before it may hold the cause, and a long text is cut at its end.
    return RuntimeFailedError(f"TensorRT could not {what}: {'; '.join(reversed(reasons)) or 'it gave no reason'}")


def plain(message: str) -> str:
    """Returns one of TensorRT's messages without its error code and its locations in TensorRT's source."""
    return " ".join(_SOURCE_LOCATION.sub("", message).split())
