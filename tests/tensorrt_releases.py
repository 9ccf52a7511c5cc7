"""The real TensorRT releases that the tests use without a GPU."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from enginetune.api.figures import DeviceInfo

RTX_GPU = DeviceInfo(kind="cuda", name="NVIDIA GeForce RTX 4090", compute_capability="8.9")
H100 = DeviceInfo(kind="cuda", name="NVIDIA H100 80GB HBM3", compute_capability="9.0")
# The oldest release that is supported, the last of 10, and the one in constraints.txt.
BINDINGS = ("10.13.3.9", "10.16.1.11", "11.4.0.106")

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "enginetune-tests")
_LIBRARIES = ("nvinfer", "nvinfer_plugin", "nvonnxparser")
_ENTRY_POINTS = (
    *(f"create{kind}_INTERNAL" for kind in ("InferBuilder", "InferRefitter", "InferRuntime")),
    *(f"create{kind}_INTERNAL" for kind in ("NvOnnxParser", "NvOnnxParserRefitter")),
    *("getBuilderPluginRegistry", "getNvOnnxParserVersion", "getPluginRegistry", "initLibNvInferPlugins"),
)


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_rtx():
    if not importlib.util.find_spec("tensorrt_rtx_bindings"):
        unavailable("needs TensorRT-RTX, which the dev extra installs")


def bindings(version):
    """A folder with the bindings of a release, and empty libraries that let them import but do nothing."""
    folder = _CACHE / f"tensorrt-{version}-{sys.implementation.cache_tag}"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = Path(f"{folder}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            package = f"tensorrt-cu13-bindings=={version}"
            _run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", draft, package)
            (draft / "empty.c").write_text("".join(f"void {name}(void) {{}}\n" for name in _ENTRY_POINTS))
            for name in _LIBRARIES:
                _run("cc", "-shared", "-o", draft / f"lib{name}.so.{version.split('.')[0]}", draft / "empty.c")
            draft.rename(folder)
    return folder


def _run(*command):
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        unavailable(f"needs TensorRT's bindings, from pip and a C compiler: {getattr(error, 'stderr', error)}")
