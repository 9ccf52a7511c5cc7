"""Tells, before any compiling, whether the lowering covers a model."""

import onnx_ir as ir

from enginetune.backends.inductor.operators import OPERATORS
from enginetune.backends.rewriting.declarations import USUAL_OPSET
from enginetune.graph.ir.edit import kind
from enginetune.graph.passes.normalize import normalize
from enginetune.model.prepared import PreparedModel


def why_not_lowered(model: PreparedModel) -> str | None:
    """An attribute or a type that is not covered shows later, in the first trial. That too is before it compiles."""
    signature = model.info.signature
    if signature.data_dependent_shapes:
        return "Inductor needs shapes that do not depend on the data, and that of an output does."
    if not model.info.facts.operators.keys() - OPERATORS.keys() - {"Constant"}:
        return None
    # Functions are inlined, old operators are replaced, and much is folded away.
    graph = ir.load(model.path)
    normalize(graph, USUAL_OPSET, {name: dim.max for name, dim in signature.dims.items()})
    lacking = {kind(node): node.name for node in reversed(graph.graph) if kind(node) not in OPERATORS}
    named = ", ".join(f"{operator} (node {name})" for operator, name in sorted(lacking.items()))
    return f"Inductor has no lowering for {named}." if lacking else None
