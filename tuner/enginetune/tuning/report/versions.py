"""The software that a run was measured with."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import enginetune
from enginetune.backends.registry import backend, backend_names

_DRIVER = Path("/proc/driver/nvidia/version")


def installed_versions() -> dict[str, str]:
    versions = {"enginetune": enginetune.__version__}
    packages: list[str] = []
    for name in backend_names():
        with suppress(Exception):  # A plug-in that does not import is no reason to withhold a report.
            packages += backend(name).packages
    for package in (*packages, "onnx"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    with suppress(OSError):
        if found := re.search(r"\s(\d{3}\.[\d.]+)\s", _DRIVER.read_text()):
            versions["NVIDIA driver"] = found[1]
    return versions | {"Python": platform.python_version(), "System": platform.platform(terse=True)}
