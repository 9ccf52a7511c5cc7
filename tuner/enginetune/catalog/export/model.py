"""The entry point of a model for Triton's Python back end. An export puts a copy beside the engine's folder."""

from enginetune.catalog.export.instance import TritonPythonModel

__all__ = ["TritonPythonModel"]
