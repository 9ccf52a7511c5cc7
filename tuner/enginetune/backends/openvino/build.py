"""Builds a graph for OpenVINO, around the operators that it computes otherwise than ONNX says."""

from pathlib import Path

import onnx_ir as ir

from enginetune.api.base import fingerprint
from enginetune.api.errors import LackingNodesError
from enginetune.backends.base import BuildRequest
from enginetune.graph.cache import StepCache
from enginetune.graph.cut import draws_noise
from enginetune.graph.ir.edit import Editor, attribute, constant, kind, made_by, operands, typed
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.stages import save
from enginetune.model.inputs.flow import RANDOM_OPERATORS

_DIVISIONS = ("Div", "Mod")
_POOLS = ("AveragePool", "MaxPool")
_SUSPECTS = {*_POOLS, *_DIVISIONS, *RANDOM_OPERATORS, "Dropout", "Resize"}
# OpenVINO computes with integers as fp32 does, and cuts those of 64 bits to 32.
_LARGEST_EXACT = 2**24
_PADS_AS_INPUT_OPSET = 11


def build(request: BuildRequest) -> Path:
    model, path = request.model, request.graph.path
    ranged = {name for rung in model.calls.rungs for name in rung.low | rung.high}
    integers = {spec.name for spec in model.info.signature.inputs if spec.name in ranged and "int" in spec.dtype}
    if not integers and not model.info.facts.operators.keys() & _SUSPECTS:
        return path.parent
    graph = ir.load(path)
    # Its normal noise is biased and 5% too wide. At fixed sizes, it may also keep its first draw for every call.
    if random := [str(node.name) for node in graph.graph if draws_noise(node)]:
        raise LackingNodesError("OpenVINO draws other noise than ONNX says", random)
    if divisions := _integer_divisions(graph):
        raise LackingNodesError("OpenVINO answers a division by zero", [str(node.name) for node in divisions])
    if inexact := _inexact_nodes(graph, request, integers):
        raise LackingNodesError("OpenVINO rounds large integers", [str(node.name) for node in inexact])
    # At fixed sizes the check sees every place. Over a range, only some sizes have one that is rounded otherwise.
    is_ranged = not all(dim.is_fixed for dim in model.info.signature.dims.values())
    if is_ranged and (resizes := [str(node.name) for node in graph.graph if _picks_by_last_bit(node)]):
        raise LackingNodesError("OpenVINO may pick another nearest element", resizes)
    if not (pools := [node for node in graph.graph.all_nodes() if _rounds_up(node)]):
        return path.parent

    def write(folder: Path) -> None:
        editor = Editor(graph)
        for node in pools:
            _round_down(editor, node)
        editor.finish()
        save(graph, folder)

    return StepCache(request.folder / "pools", model.info.facts.weight_bytes).get(fingerprint(str(path)), write)


def _integer_divisions(graph: ir.Model) -> list[ir.Node]:
    """Lists the nodes that divide by an integer which the inputs' values decide. At zero the original fails."""
    decided = set(graph.graph.inputs)
    for node in graph.graph:
        if kind(node) not in ("Shape", "Size") and not decided.isdisjoint(operands(node)):
            decided.update(node.outputs)
    divisors = {node: operands(node)[1] for node in graph.graph if kind(node) in _DIVISIONS}
    # Inferring types takes a while, and most models divide only by constants and by the roots in their norms.
    divisors = {node: value for node, value in divisors.items() if value in decided and not made_by(value, "Sqrt")}
    if any(value.dtype is None for value in divisors.values()):
        Shapes(graph)
    return [node for node, value in divisors.items() if value.dtype is not None and value.dtype.is_integer()]


def _inexact_nodes(graph: ir.Model, request: BuildRequest, integers: set[str]) -> list[ir.Node]:
    """Lists the nodes that hash an input of any integers, or that read one whose samples are too large already.

    Any other node may meet large integers too, but hardly in most calls. The engine's guard takes care of those.
    """
    seen = request.model.calls.values
    large = {name for name in integers if max(-(seen[name].min or 0), seen[name].max or 0) > _LARGEST_EXACT}
    # For each integer that may be large: the nodes that led to it, and whether it is large in the samples.
    paths = {value: (list[ir.Node](), value.name in large) for value in graph.graph.inputs if value.name in integers}
    found: dict[ir.Node, None] = {}
    for node in graph.graph:
        if not (read := [paths[value] for value in operands(node) if value in paths]) or kind(node) in (
            "Shape",
            "Size",
        ):
            continue
        before = list(dict.fromkeys([*(each for nodes, _ in read for each in nodes), node]))
        is_large, is_lookup = any(each for _, each in read), kind(node) == "Gather" and node.inputs[0] not in paths
        if kind(node) == "Mod" or is_large:
            found |= dict.fromkeys(before)
        stays_integer = kind(node) != "Cast" or ir.DataType(attribute(node, "to")).is_integer()
        if kind(node) != "Mod" and stays_integer and not is_lookup:
            outputs = (value for value in node.outputs if value.dtype is None or value.dtype.is_integer())
            paths |= dict.fromkeys(outputs, (before, is_large))
    return list(found)


def _picks_by_last_bit(node: ir.Node) -> bool:
    """True for a nearest Resize, unless its scales are whole or it is PyTorch's, which OpenVINO rounds alike."""
    if kind(node) != "Resize" or attribute(node, "mode", "nearest") != "nearest" or len(node.inputs) < 3:
        return False
    transform = attribute(node, "coordinate_transformation_mode", "half_pixel")
    scales, rounding = constant(node.inputs[2]), attribute(node, "nearest_mode", "round_prefer_floor")
    is_whole = scales is not None and scales.size > 0 and not (scales % 1).any() and transform != "align_corners"
    return not is_whole and (transform, rounding) != ("asymmetric", "floor")


def _rounds_up(node: ir.Node) -> bool:
    return (
        kind(node) in _POOLS and attribute(node, "ceil_mode", 0) and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    )


def _round_down(editor: Editor, node: ir.Node) -> None:
    """Spells ceil_mode as more padding at the end, which gives the same windows at every size.

    OpenVINO keeps a last window that begins in the padding, and counts what a window has beyond the padding.
    """
    kernel = attribute(node, "kernel_shape")
    count = len(kernel)
    pads = list(attribute(node, "pads", [0] * 2 * count))
    strides, dilations = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
    axes = zip(pads[count:], strides, kernel, dilations, strict=True)
    before, after = pads[:count], [min(pad + stride - 1, (size - 1) * apart) for pad, stride, size, apart in axes]
    if attribute(node, "count_include_pad", 0):
        if any(pads):
            x, amounts = operands(node)[0], [0, 0, *pads[:count], 0, 0, *pads[count:]]
            if editor.opset < _PADS_AS_INPUT_OPSET:
                return
            node.replace_input_with(0, typed(editor.add(node, "Pad", x, editor.integers(amounts)), x))
        before, after = [0] * count, [whole - own for whole, own in zip(after, pads[count:], strict=True)]
        del node.attributes["count_include_pad"]
    del node.attributes["ceil_mode"]
    node.attributes["pads"] = ir.AttrInt64s("pads", before + after)
