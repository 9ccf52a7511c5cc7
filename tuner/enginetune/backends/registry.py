"""Finds back ends by name, and imports each when it is first used."""

import functools
import pkgutil
from importlib import metadata

from enginetune.api.engine import Result
from enginetune.api.errors import BackendUnavailableError
from enginetune.api.spec import BackendName
from enginetune.backends.base import Backend

BASELINE = BackendName.ONNXRUNTIME
"""The back end whose defaults every speed-up is measured against, if it has code for the GPU. It is the only one that
shared code names."""
ENTRY_POINTS = "enginetune.backends"
"""The group under which another package registers a back end's class."""

_BUILT_IN = {
    "onnxruntime": "enginetune.backends.onnxruntime.backend:OnnxRuntime",
    "tensorrt": "enginetune.backends.tensorrt.backend:TensorRt",
    "openvino": "enginetune.backends.openvino.backend:OpenVino",
    "inductor": "enginetune.backends.inductor.backend:Inductor",
}


def backend_names() -> list[BackendName]:
    """Every back end that a job may name, whether or not its runtime is installed."""
    return [BackendName(name) for name in _BUILT_IN | _plugins()]


def exact_options() -> dict[str, str]:
    """Returns the options with which the baseline runs a quantized model rightly on any CPU."""
    return {option.name: "1" for option in backend(BASELINE).runtime_options if option.mends_quantized_models}


def as_written_options() -> dict[str, str]:
    """Returns the options with which the baseline's runtime applies none of its own rewrites."""
    return {option.name: option.as_written for option in backend(BASELINE).runtime_options if option.as_written}


def backend(name: str) -> Backend:
    if not (place := _BUILT_IN.get(name) or _plugins().get(name)):
        raise BackendUnavailableError(f"This release of enginetune has no {name} back end. Upgrade it.")
    return _instance(place)


def baseline_title(result: Result) -> str:
    """The runtime whose defaults a result was measured against."""
    return backend(result.baseline_backend or BASELINE).title


def _plugins() -> dict[str, str]:
    return {entry.name: entry.value for entry in metadata.entry_points(group=ENTRY_POINTS)}


@functools.cache
def _instance(place: str) -> Backend:
    instance: Backend = pkgutil.resolve_name(place)()
    return instance
