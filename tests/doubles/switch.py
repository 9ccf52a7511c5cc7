"""Puts the stand-ins in the place of the libraries, for this process and those that it starts."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from enginetune.backends import tensorrt as package
from enginetune.backends.onnxruntime.backend import OnnxRuntime
from enginetune.runtime.cuda import exchange
from tests.doubles.host_cuda import HostCuda, install

FOLDER = Path(__file__).parent / "stand_in"
_WITHOUT_LIBRARY = {"backend", "options", "rewrites"}


@contextmanager
def unloaded_tensorrt():
    """The back end looks for its library anew, and afterwards goes back to the one that it had."""

    def unload():
        prefix = f"{package.__name__}."
        own = [name for name in sys.modules if name.startswith(prefix) and name[len(prefix) :] not in _WITHOUT_LIBRARY]
        for name in own:
            vars(package).pop(name[len(prefix) :], None)
        return {name: sys.modules.pop(name) for name in [*own, "tensorrt"] if name in sys.modules}

    before = unload()
    try:
        with pytest.MonkeyPatch.context() as patch:
            yield patch
    finally:
        unload()
        sys.modules.update(before)


@contextmanager
def stand_in_tensorrt(*, on_host=False):
    """`on_host` also replaces the CUDA runtime, in this process only."""
    with unloaded_tensorrt() as patch:
        patch.syspath_prepend(FOLDER)
        patch.setenv("PYTHONPATH", str(FOLDER), prepend=os.pathsep)
        if on_host:
            install(patch.setattr, HostCuda())
            patch.setattr(OnnxRuntime, "version", lambda *_: "0")  # Every search space asks, for its baseline.
            patch.setattr(exchange, "baseline_runs_on_gpu", bool)
        yield patch


def pretend_gpu(patch, **gpu):
    """Gives this process and those that it starts a HostCuda with these arguments."""
    install(patch.setattr, HostCuda(**gpu))
    patch.setenv("HOST_CUDA", json.dumps(gpu))
    folders = (FOLDER.with_name("on_host"), FOLDER.parents[2])
    patch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)), prepend=os.pathsep)
