"""Lowers neutral attention nodes to ONNX Runtime's MultiHeadAttention, or to the standard operator."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from enginetune.api.spec import DeviceKind
from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import CONTRIB, Editor, attribute, kind, operands, typed
from enginetune.graph.ir.fold import fold
from enginetune.graph.ir.neutral import MaskKind
from enginetune.graph.ir.shapes import Ranges, Shapes
from enginetune.graph.passes import fusion
from enginetune.graph.passes.fusion import split_heads
from enginetune.graph.passes.normalize import raise_opset
from enginetune.graph.patterns.attention import Attention
from enginetune.graph.precision.probe import reduce
from enginetune.graph.stages import PassInput

MULTI_HEAD = f"{CONTRIB}::MultiHeadAttention"
FUSED_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_SWAP_HEADS = (0, 2, 1, 3)
# Low enough to drown any score, and finite, so that a row with no visible key does not turn into NaN.
_HIDDEN = -1e30
_STANDARD_OPSET = 23
# Without a mask, MultiHeadAttention has a tiled kernel, which is the faster one beyond so many keys.
_MOST_UNTILED_KEYS = 512


def fuse_attention(graph: ir.Model, given: PassInput) -> int:
    shapes = given.shapes(graph)
    if split_heads(graph, shapes):
        shapes = fold(graph, given.ranges)
    # On a CPU, bringing a decoder's given keys into the kernel's layout would take longer than attending to them.
    skips_given = given.device is DeviceKind.CPU and bool(given.model.calls.rules.state)

    def accepts(found: Attention) -> bool:
        return _has_kernel(shapes, found) and not (skips_given and found.value.is_graph_input())

    if count := fusion.fuse_attention(graph, shapes, accepts):
        _lower(graph, given.shapes(graph))
    # This cancels the transposes and reshapes around each new node against the model's own.
    fold(graph, given.ranges)
    return count


def _has_kernel(shapes: Shapes, found: Attention) -> bool:
    query, key, value = (shapes.of(tensor) or () for tensor in (found.query, found.key, found.value))
    key = (*key[:2], key[3], key[2]) if found.key_is_swapped else key
    _, heads, _, size = query
    is_static = isinstance(heads, int) and isinstance(size, int)
    return found.query.dtype in FUSED_TYPES and is_static and key == value and key[:2] == query[:2] and key[3] == size


def _lower(graph: ir.Model, shapes: Shapes) -> None:
    editor = Editor(graph)
    biases: dict[object, ir.Value] = {}
    # All sizes are read first, since one attention may feed the next.
    sizes = {node: [shapes.of(tensor) or () for tensor in node.inputs[:3]] for node in editor.nodes(neutral.ATTENTION)}
    for node, ((_, heads, queries, size), _, (_, _, keys, _)) in sizes.items():
        query, key, value, *masks = operands(node)
        orders = (_SWAP_HEADS, (0, 3, 1, 2) if attribute(node, "key_is_swapped") else _SWAP_HEADS, _SWAP_HEADS)
        rows = [
            editor.reshape(node, editor.add(node, "Transpose", tensor, perm=order), [0, 0, heads * size])
            for tensor, order in zip((query, key, value), orders, strict=True)
        ]
        extras: list[ir.Value | None] = []
        if masks:
            shared = (*masks, *attribute(node, "masks"), queries, keys)
            if shared not in biases:
                lengths = [_token_count(editor, shapes, node, tensor) for tensor in (query, value)]
                biases[shared] = bias_of(editor, node, lengths)
            extras = [None, None, biases[shared]]
        scale = attribute(node, "scale", size**-0.5)
        fused = typed(editor.add(node, MULTI_HEAD, *rows, *extras, num_heads=heads, scale=scale), query)
        has_keys = None
        if attribute(node, "guarded") and -np.inf in attribute(node, "fills"):
            if (rule := (*masks, *attribute(node, "masks"))) not in biases:
                biases[rule] = rows_with_keys(editor, node)
            has_keys = biases[rule]
        # Where all heads have one mask, the zeros go in before the heads are split, so that the split folds away.
        if has_keys and all((shapes.of(mask) or ())[-3:-2] in ((), (1,)) for mask in masks):
            fused, has_keys = (
                editor.add(node, "Mul", fused, editor.add(node, "Squeeze", has_keys, editor.integers([1]))),
                None,
            )
        split = editor.reshape(node, fused, [0, 0, heads, size])
        if has_keys:
            split = editor.add(node, "Mul", split, editor.add(node, "Transpose", has_keys, perm=_SWAP_HEADS))
        editor.replace(node.outputs[0], editor.add(node, "Transpose", split, perm=_SWAP_HEADS))
    editor.finish()


def use_standard_attention(graph: ir.Model, given: PassInput) -> int:
    """Replaces MultiHeadAttention by ONNX's Attention, whose CPU kernel reads the heads in place and copies none."""

    def gaining(shapes: Shapes) -> list[ir.Node]:
        return [node for node in graph.graph if is_plain_attention(node) and _is_untiled(node, shapes, given.ranges)]

    if not gaining(shapes := given.shapes(graph)):
        return 0
    if graph.opset_imports[""] < _STANDARD_OPSET:
        raise_opset(graph, _STANDARD_OPSET, shapes)
    editor = Editor(graph)
    nodes = gaining(given.shapes(graph)) if editor.opset >= _STANDARD_OPSET else []
    for node in nodes:
        heads, scale = attribute(node, "num_heads"), attribute(node, "scale")
        editor.fuse(node, "Attention", *operands(node), q_num_heads=heads, kv_num_heads=heads, scale=scale)
    editor.finish()
    return len(nodes)


def is_plain_attention(node: ir.Node) -> bool:
    """Whether the node is as fuse_attention makes it. A model may bring its own, with caches and other masks."""
    is_bare = len(node.outputs) == 1 and len(node.inputs) in (3, 6) and not any(node.inputs[3:5])
    return kind(node) == MULTI_HEAD and is_bare


def _is_untiled(node: ir.Node, shapes: Shapes, ranges: Ranges) -> bool:
    """Whether the node is one that the standard operator computes alike, and for which it is the faster kernel."""
    key = shapes.of(node.inputs[1]) or ()
    if node.attributes.keys() != {"num_heads", "scale"} or not attribute(node, "scale") or len(key) != 3:
        return False
    most = key[1] if isinstance(key[1], int) else ranges.get(str(key[1]), (1, math.inf))[1]
    return len(operands(node)) > 3 or most <= _MOST_UNTILED_KEYS


def bias_of(editor: Editor, node: ir.Node, lengths: Sequence[ir.Value]) -> ir.Value:
    """Returns the sum of the masks, as [batch or 1, heads or 1, queries, keys]. `lengths` has the last two."""
    (query, _, _, *masks), kinds = operands(node), attribute(node, "masks")
    dtype = (query.dtype or ir.DataType.FLOAT).numpy()
    hidden = editor.constant(np.array(max(_HIDDEN, float(np.finfo(dtype).min) / 2), dtype), "hidden_score")
    zero = editor.constant(np.zeros((), dtype), "visible_score")
    fillings = {MaskKind.VISIBLE_WHERE_TRUE: (zero, hidden), MaskKind.VISIBLE_WHERE_FALSE: (hidden, zero)}
    terms = [
        editor.add(node, "Where", mask, *fillings[meaning]) if meaning in fillings else mask
        for mask, meaning in zip(masks, kinds, strict=True)
    ]
    total = terms[0]
    for term in terms[1:]:
        total = editor.add(node, "Add", total, term)
    if len(terms) > 1 or kinds[0] == MaskKind.ADDED:
        total = editor.add(node, "Max", total, hidden)
    return editor.add(node, "Expand", total, editor.add(node, "Concat", editor.integers([1, 1]), *lengths, axis=0))


def rows_with_keys(editor: Editor, node: ir.Node) -> ir.Value:
    """Returns [batch, heads, queries, 1], with 0 where all scores are minus infinity and the original gives zeros."""
    query, _, _, *masks = operands(node)
    dtype = query.dtype or ir.DataType.FLOAT
    visible = []
    for mask, meaning, fill in zip(masks, attribute(node, "masks"), attribute(node, "fills"), strict=True):
        if meaning == MaskKind.ADDED:
            visible.append(editor.add(node, "Greater", mask, editor.constant(np.array(fill, dtype.numpy()), "hidden")))
        elif fill == -np.inf:
            visible.append(mask if meaning == MaskKind.VISIBLE_WHERE_TRUE else editor.add(node, "Not", mask))
    shown = functools.reduce(lambda first, second: editor.add(node, "And", first, second), visible)
    ones = editor.add(node, "Expand", editor.add(node, "Cast", shown, to=dtype), editor.integers([1, 1, 1, 1]))
    return reduce(editor, node, "ReduceMax", ones, -1)


def _token_count(editor: Editor, shapes: Shapes, near: ir.Node, tensor: ir.Value) -> ir.Value:
    """Returns the number of tokens, from an input if possible: a tensor that is measured cannot be fused away."""
    count = (shapes.of(tensor) or ())[2]
    if isinstance(count, int):
        return editor.integers([count])
    axes = [
        (value, axis)
        for value in editor.model.graph.inputs
        for axis, n in enumerate(shapes.of(value) or ())
        if n == count
    ]
    source, axis = axes[0] if axes else (tensor, 2)
    return editor.add(near, "Gather", editor.add(near, "Shape", source), editor.integers([axis]))
