"""Finds the fastest correct way to run an ONNX model.

status = enginetune.tune("job.yaml", output="out")
engine = enginetune.load(status.targets[0].best.uri)
outputs = engine.run({"input_ids": ids})
"""

import importlib
import os
from typing import TYPE_CHECKING

from enginetune.api.errors import EnginetuneError

if TYPE_CHECKING:
    from enginetune.pipeline.local import tune
    from enginetune.runtime.engine import Engine
    from enginetune.runtime.loading import load

__all__ = ["Engine", "EnginetuneError", "load", "tune"]
__version__ = "0.1.0"

# ONNX Runtime reports usage unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use: the operator imports this package, and has neither NumPy nor ONNX.
_HOMES = {"Engine": "runtime.engine", "load": "runtime.loading", "tune": "pipeline.local"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from enginetune.api.extras import tuner_installed

    with tuner_installed():
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
