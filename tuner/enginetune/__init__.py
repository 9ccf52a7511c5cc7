"""Finds the fastest correct way to run an ONNX model.

status = enginetune.tune("model.onnx", trials=20, goal="throughput")
engine = enginetune.load(status.best.uri)
outputs = engine.run({"input_ids": ids})
"""

import importlib
import os
from typing import TYPE_CHECKING

from enginetune.api.errors import EnginetuneError

if TYPE_CHECKING:
    from enginetune.cli.python.catalog import Catalog, load
    from enginetune.cli.python.comparing import compare
    from enginetune.cli.python.tuning import tune, validate
    from enginetune.pipelines.engine import PipelineEngine
    from enginetune.runtime.engine import Engine
    from enginetune.tuning.search.trial import Observer

__all__ = ["Catalog", "Engine", "EnginetuneError", "Observer", "PipelineEngine", "compare", "load", "tune", "validate"]
__version__ = "0.2.0"

# ONNX Runtime reports usage unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use: the operator imports this package, and has neither NumPy nor ONNX.
_HOMES = {
    "Engine": "runtime.engine",
    "PipelineEngine": "pipelines.engine",
    "load": "cli.python.catalog",
    "tune": "cli.python.tuning",
    "validate": "cli.python.tuning",
    "compare": "cli.python.comparing",
    "Catalog": "cli.python.catalog",
    "Observer": "tuning.search.trial",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from enginetune.api.errors import tuner_installed

    with tuner_installed():
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
