"""The software that a run was measured with."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import enginetune

_PACKAGES = (
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt-cu13-libs",
    "nvidia-cuda-runtime",
    "nvidia-cudnn-cu13",
    "onnx",
)
_DRIVER = Path("/proc/driver/nvidia/version")


def installed_versions() -> dict[str, str]:
    versions = {"enginetune": enginetune.__version__}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    with suppress(OSError):
        if found := re.search(r"\s(\d{3}\.[\d.]+)\s", _DRIVER.read_text()):
            versions["NVIDIA driver"] = found[1]
    return versions | {"Python": platform.python_version(), "System": platform.platform(terse=True)}
