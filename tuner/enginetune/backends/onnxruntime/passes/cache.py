"""Has a decoder write its cache in place, and attend to the filled part, with GroupQueryAttention.

The graph's own masks become the kernel's bias, so padding, windows and position biases keep their meaning.
"""

import numpy as np
import onnx_ir as ir

from enginetune.backends.onnxruntime.caches import CACHES_KEY, CacheLayout
from enginetune.backends.onnxruntime.passes.attention import bias_of, rows_with_keys
from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import CONTRIB, Editor, attribute, kind, operands, typed
from enginetune.graph.ir.fold import fold
from enginetune.graph.ir.shapes import Shapes, Size
from enginetune.graph.passes import fusion
from enginetune.graph.patterns.attention import Attention
from enginetune.graph.patterns.cache import Cache, match_cache
from enginetune.graph.stages import PassInput
from enginetune.model.prepared import ExampleKind, Purpose

_GROUPED = f"{CONTRIB}::GroupQueryAttention"
_HEAD_SIZE_STEP = 8
_TOKENS = 2
# The nodes between a cache and its attention.
_MOVING = ("Concat", "Div", "Expand", "Mul", "Reshape", "Transpose", "Unsqueeze")


def fuse_caches(graph: ir.Model, given: PassInput) -> int:
    """Fuses each cache with its attention. The graph still takes and gives caches of their exact lengths."""
    draft, state = graph.clone(), given.model.calls.rules.state
    shapes = given.shapes(draft)
    if fusion.split_heads(draft, shapes):
        shapes = fold(draft, given.ranges)
    matched: dict[ir.Value, tuple[Cache, Cache]] = {}

    def accepts(found: Attention) -> bool:
        keys = match_cache(shapes, found.key, state, is_swapped=found.key_is_swapped)
        if not (keys and (values := match_cache(shapes, found.value, state)) and _fits(shapes, found, keys, values)):
            return False
        matched[found.value] = keys, values
        return True

    count = fusion.fuse_attention(draft, shapes, accepts, takes_caps=True)
    caches = [cache for pair in matched.values() for cache in pair]
    lengths = {(shapes.of(cache.past) or ())[_TOKENS] for cache in caches}
    if 2 * count != len({cache.past for cache in caches}) or len(lengths) != 1:
        return 0
    [past], tokens, editor = lengths, (shapes.of(caches[0].new) or ())[_TOKENS], Editor(draft)
    axes = _axes_of_new_tokens(draft, given, [str(cache.past.name) for cache in caches])
    # An axis that is known to have that size comes first, and one that only always had it is the next best.
    axes.sort(key=lambda found: (shapes.of(found[0]) or ())[found[1]] != tokens)
    first, rows, signature = draft.graph[0], (shapes.of(caches[0].past) or ())[0], given.model.info.signature
    if isinstance(past, int) or not axes or str(rows) not in (signature.batch_dim, "1"):
        return 0
    specs = (*signature.inputs, *signature.outputs)
    sizes = {
        rows: _size(editor, first, caches[0].past, 0),
        past: _size(editor, first, caches[0].past, _TOKENS),
        tokens: _size(editor, first, *axes[0]),
    }
    sizes[past + tokens] = editor.add(first, "Add", sizes[past], sizes[tokens])
    _measure_from_inputs(editor, shapes, [cache.present for cache in caches], sizes)
    counts = _counts(editor, first, sizes[rows], sizes[past + tokens])
    biases: dict[object, ir.Value] = {}
    for node in editor.nodes(neutral.ATTENTION):
        if (masks := (*node.inputs[3:], *attribute(node, "masks"))) and masks not in biases:
            biases[masks] = bias_of(editor, node, (sizes[tokens], sizes[past + tokens]))
        _lower(editor, shapes, node, *matched[operands(node)[2]], counts, biases.get(masks))
    editor.finish()
    # Any other reader would see the spare room of a cache that has a fixed size.
    if any(sum(kind(reader) != "Shape" for reader, _ in cache.past.uses()) != 1 for cache in caches):
        return 0
    layout = CacheLayout(
        feeds={str(cache.past.name): state[str(cache.past.name)] for cache in caches},
        length=str(editor.value("cache_length").name),
        tokens=(str(axes[0][0].name), axes[0][1]),
        batch_axes={spec.name: spec.batch_axis for spec in specs if spec.batch_axis is not None},
    )
    graph.graph, graph.metadata_props[CACHES_KEY] = draft.graph, layout.to_json()
    fold(graph, given.ranges)
    return count


def give_caches_room(graph: ir.Model, _: PassInput) -> int:
    """Lets the fused caches be longer than their content, whose length becomes an input."""
    if CACHES_KEY not in graph.metadata_props:
        return 0
    layout, editor = CacheLayout.model_validate_json(graph.metadata_props[CACHES_KEY]), Editor(graph)
    graph.graph.inputs.append(length := ir.val(layout.length, ir.DataType.INT64, [1]))
    for value in (*graph.graph.inputs, *graph.graph.outputs):
        if value.name not in (*layout.feeds, *layout.feeds.values()) or value.shape is None:
            continue
        value.shape = ir.Shape([*value.shape[:_TOKENS], "cache_capacity", *value.shape[_TOKENS + 1 :]])
        for node in [reader for reader in value.consumers() if kind(reader) == "Shape"]:
            parts = [length if axis == _TOKENS else _size(editor, node, value, axis) for axis in _axes_read(node, 4)]
            editor.replace(node.outputs[0], editor.add(node, "Concat", *parts, axis=0))
    editor.finish()
    return 0


def _axes_of_new_tokens(graph: ir.Model, given: PassInput, caches: list[str]) -> list[tuple[ir.Value, int]]:
    """Returns the inputs' axes by which all caches grow. Examples tell that also where a Slice hides it."""
    model, state = given.model, given.model.calls.rules.state
    examples = [each for point in model.info.points for each in model.examples(Purpose.SEARCH, point)[:1]]
    examples += model.examples_of(Purpose.SEARCH, ExampleKind.TRAFFIC)
    growths = [
        {each.outputs[state[c]].shape[_TOKENS] - each.inputs[c].shape[_TOKENS] for c in caches} for each in examples
    ]
    inputs = {value.name: value for value in graph.graph.inputs}
    return [
        (inputs[spec.name], axis)
        for spec in model.info.signature.inputs
        for axis in range(len(spec.shape))
        if axis != spec.batch_axis and [{each.inputs[spec.name].shape[axis]} for each in examples] == growths
    ]


def _fits(shapes: Shapes, found: Attention, keys: Cache, values: Cache) -> bool:
    rows, heads, tokens, size = shapes.of(found.query) or ()
    new = shapes.of(keys.new) or (None,) * 4
    if found.query.dtype != ir.DataType.FLOAT or not all(isinstance(each, int) for each in (heads, size, new[1])):
        return False
    is_alike = new == shapes.of(values.new) == (rows, new[1], tokens, size) and shapes.same(keys.past, values.past)
    return is_alike and not heads % new[1] and not size % _HEAD_SIZE_STEP and keys.past is not values.past


def _size(editor: Editor, near: ir.Node, value: ir.Value, axis: int) -> ir.Value:
    return editor.add(near, "Shape", value, start=axis, end=axis + 1)


def _counts(editor: Editor, near: ir.Node, rows: ir.Value, total: ir.Value) -> list[ir.Value]:
    """Returns each row's last place, and the length of the cache after the call."""
    last = editor.add(near, "Sub", total, editor.integers([1]))
    counts = (editor.add(near, "Expand", last, rows), total)
    return [editor.add(near, "Cast", each, to=ir.DataType.INT32) for each in counts]


def _axes_read(shape: ir.Node, rank: int) -> range:
    return range(rank)[attribute(shape, "start", 0) : attribute(shape, "end")]


def _measure_from_inputs(editor: Editor, shapes: Shapes, values: list[ir.Value], sizes: dict[Size, ir.Value]) -> None:
    """Has the nodes that read the shapes of these tensors, or of those made by moving them, use `sizes` instead."""
    for value in values:
        shape = shapes.of(value) or ()
        for node in value.consumers():
            if kind(node) in _MOVING:
                values.append(node.outputs[0])
            elif kind(node) == "Shape" and (own := [shape[axis] for axis in _axes_read(node, len(shape))]):
                parts = [editor.integers([size]) if isinstance(size, int) else sizes.get(size) for size in own]
                if None not in parts:
                    editor.replace(node.outputs[0], editor.add(node, "Concat", *parts, axis=0))


def _lower(
    editor: Editor,
    shapes: Shapes,
    node: ir.Node,
    keys: Cache,
    values: Cache,
    counts: list[ir.Value],
    bias: ir.Value | None,
) -> None:
    query, kept_heads = operands(node)[0], (shapes.of(keys.new) or ())[1]
    _, heads, _, size = shapes.of(query) or ()
    rows = [
        editor.reshape(node, editor.add(node, "Transpose", tensor, perm=(0, 2, 1, 3)), [0, 0, count * size])
        for tensor, count in ((query, heads), (keys.new, kept_heads), (values.new, kept_heads))
    ]
    settings = {"num_heads": heads, "kv_num_heads": kept_heads, "scale": attribute(node, "scale", size**-0.5)}
    settings["softcap"] = attribute(node, "cap")
    others = [*counts, None, None, None, bias] if bias else counts
    fused = editor.add(node, _GROUPED, *rows, keys.past, values.past, *others, causal=0, **settings)
    maker = typed(fused, query).producer()
    assert maker
    maker.resize_outputs(3)
    for cache, output in zip((keys, values), maker.outputs[1:], strict=True):
        output.name = editor.value(f"{maker.name}/present").name
        # Its old readers keep the old tensor, so that `fuse_caches` can tell whether any is still needed.
        readers = tuple(cache.present.uses())
        editor.replace(cache.present, typed(output, query))
        for reader, index in readers:
            reader.replace_input_with(index, cache.present)
    result = editor.add(node, "Transpose", editor.reshape(node, fused, [0, 0, heads, size]), perm=(0, 2, 1, 3))
    if attribute(node, "guarded") and -np.inf in attribute(node, "fills"):
        result = editor.add(node, "Mul", result, rows_with_keys(editor, node))
    editor.replace(node.outputs[0], result)
