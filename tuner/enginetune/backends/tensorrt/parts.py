"""Finds the nodes that a part of a cut graph leaves to ONNX Runtime, although TensorRT could parse them."""

from pathlib import Path

import onnx_ir as ir

from enginetune.api.errors import LackingNodesError
from enginetune.graph.ir.edit import kind, operands, subgraphs

_SELECTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
# The inputs whose values decide the shape of an operator's output.
_SIZE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(None)),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"), slice(1, 2)),
    **dict.fromkeys(("Resize", "Slice"), slice(1, None)),
}


def check_static(part: Path) -> None:
    """Raises LackingNodesError unless the shapes of the part's inputs decide all others.

    The engine captures a compiled part as a CUDA graph, and expects sizes that vary with the data only from the rest.
    """
    sizes: set[ir.Node | None] = set()

    def is_settled(value: ir.Value | None) -> bool:
        return value is None or value.const_value is not None or value.producer() in sizes

    found = []
    for node in ir.load(part).graph:
        deciding = node.inputs[_SIZE_INPUTS.get(kind(node), slice(0))]
        if kind(node) in _SELECTING or any(True for _ in subgraphs(node)) or not all(map(is_settled, deciding)):
            found.append(str(node.name))
        elif kind(node) in ("Shape", "Size") or all(map(is_settled, operands(node))):
            sizes.add(node)
    if found:
        raise LackingNodesError(f"the data decides what node {found[0]} gives", found)
