"""Selects the weights of a model that a job wants to be refittable."""

from fnmatch import fnmatchcase
from pathlib import Path

import onnx

from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import spec_field
from enginetune.api.spec import Refit
from enginetune.api.validation import suggestion

_FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE}


def chosen_weights(refit: Refit, model: Path) -> list[str]:
    """Returns the floating-point weights that match. Shapes, indices and a Resize's scales are never refittable."""
    graph = onnx.load(model, load_external_data=False).graph
    scales = {name for node in graph.node if node.op_type in ("Resize", "Upsample") for name in node.input[1:]}
    names = [t.name for t in graph.initializer if t.data_type in _FLOATS and t.dims and t.name not in scales]
    chosen: set[str] = set()
    for pattern in refit.weights:
        # Exporters often number the weights, and keep the layers' names on the nodes.
        read = {name for node in graph.node if _matches(node.name, pattern) for name in node.input}
        if not (matches := {name for name in names if _matches(name, pattern)} or read.intersection(names)):
            raise InvalidSpecError(
                spec_field("refit.weights") + f": no weight matches {pattern!r}; {suggestion(pattern, names)}"
            )
        chosen |= matches
    return [name for name in names if name in chosen]


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
