"""The installed TensorRT, and all that differs between 11, 10 and RTX.

Importing this raises BackendUnavailableError if there is none. It takes no GPU memory.
"""

import importlib
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING

from enginetune.api.errors import BackendMissingError, BackendUnavailableError, is_absent
from enginetune.api.figures import DeviceInfo

# Each product's usual name, then that of its bindings, which can be installed without the package that wraps them.
_MODULES = ("tensorrt", "tensorrt_bindings", "tensorrt_rtx", "tensorrt_rtx_bindings")
_OLDEST = (10, 13)  # The first release for CUDA 13, which ONNX Runtime needs.
_OLDEST_GPU = (7, 5)


def _find() -> ModuleType:
    for name in _MODULES:
        try:
            module = importlib.import_module(name)
        except (ImportError, OSError) as error:
            if is_absent(error, name):
                continue
            raise BackendUnavailableError(
                f"TensorRT is installed but does not load ({error}). Reinstall enginetune[gpu,tensorrt]."
            ) from None
        if not hasattr(module, "Builder"):  # A mere folder of that name imports too.
            continue
        if "rtx" not in name and tuple(map(int, module.__version__.split(".")[:2])) < _OLDEST:
            raise BackendUnavailableError(
                "TensorRT {} is too old. Install {}.{} or later.".format(module.__version__, *_OLDEST)
            )
        return module
    raise BackendMissingError("TensorRT is not installed. Install enginetune[gpu,tensorrt].")


if TYPE_CHECKING:
    import tensorrt as trt  # type: ignore[import-not-found, import-untyped, unused-ignore]
else:
    trt = _find()

__all__ = ["trt"]

IS_RTX = "rtx" in trt.__name__
_NUMBER = str(trt.__version__)
VERSION = f"rtx-{_NUMBER}" if IS_RTX else _NUMBER
TITLE = f"TensorRT-RTX {_NUMBER}" if IS_RTX else f"TensorRT {_NUMBER}"
HAS_TIMING_CACHE = not IS_RTX
HAS_BUILD_ROUTES = not IS_RTX and hasattr(trt.IBuilderConfig, "build_route")


def why_unsupported(device: DeviceInfo) -> str | None:
    gpu = f"{device.name} (compute capability {device.compute_capability})"
    if IS_RTX:
        supported = _rtx_name(device) in trt.ComputeCapability.__members__
        return None if supported else f"{TITLE} does not support {gpu}. Install enginetune[gpu,tensorrt]."
    if device.capability < _OLDEST_GPU:
        return "{} does not support {}. Use a GPU from compute capability {}.{}.".format(TITLE, gpu, *_OLDEST_GPU)
    return None


def create_network(builder: trt.Builder) -> trt.INetworkDefinition:
    """Returns a network that computes in the graph's own types. Only TensorRT 10 has another kind."""
    return builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))


def aim(config: trt.IBuilderConfig, device: DeviceInfo) -> None:
    """Makes RTX build for this GPU alone, as TensorRT does, and not for all GPUs that it supports."""
    if IS_RTX:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.__members__[_rtx_name(device)], 0)
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Else it may allocate while being captured.


def all_build_routes(config: trt.IBuilderConfig) -> str:
    return str(config.all_build_routes) if HAS_BUILD_ROUTES else ""


def set_build_route(config: trt.IBuilderConfig, route: str) -> None:
    config.build_route = route


def load_lean_runtime() -> None:
    """Imports the runtime that a version-compatible plan embeds. The builder finds pip's copy only after that."""
    with suppress(ImportError):
        importlib.import_module("tensorrt_lean_libs")


def tune_runtime(config: trt.IRuntimeConfig) -> object:
    """Returns what has to live as long as the contexts that are made with this configuration."""
    if not IS_RTX:
        return None
    # RTX compiles on the GPU's machine. By default it swaps kernels in the background, under timings and captures.
    config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    kernels = config.create_runtime_cache()
    config.set_runtime_cache(kernels)
    return kernels


def _rtx_name(device: DeviceInfo) -> str:
    return "SM{}{}".format(*device.capability)
