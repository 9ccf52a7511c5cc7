"""The back ends by name."""

from enginetune.api.errors import BackendUnavailableError
from enginetune.api.spec import BackendName
from enginetune.backends.base import Backend
from enginetune.backends.onnxruntime.backend import OnnxRuntime
from enginetune.backends.tensorrt.backend import TensorRt

BACKENDS: dict[BackendName, Backend] = {BackendName.ONNXRUNTIME: OnnxRuntime(), BackendName.TENSORRT: TensorRt()}


def backend(name: BackendName) -> Backend:
    if name not in BACKENDS:
        raise BackendUnavailableError(f"this release of enginetune has no {name} back end")
    return BACKENDS[name]
