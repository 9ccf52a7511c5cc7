"""Has each attention of a decoder read its cache at an address, and append to it there."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from enginetune.backends.caches import (
    BIAS_COLUMNS,
    GROUP_COLUMNS,
    LIKELIEST,
    PLAN_KEY,
    SHORTLIST,
    TABLE,
    CacheGroup,
    CachePlan,
    Slot,
)
from enginetune.backends.inductor.caching.prelude import Sizes, split_prelude
from enginetune.backends.inductor.caching.sizes import Axes, Samples, Term
from enginetune.backends.inductor.caching.tracing import NoCacheError, Part, Reading, Tracer, as_lines
from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import Editor, attribute, operands, subgraphs, typed
from enginetune.graph.ir.neutral import MaskKind
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.passes import fusion
from enginetune.graph.stages import PassInput
from enginetune.model.decoding.tensors import LOGITS, TOKENS_AXIS
from enginetune.model.prepared import Array

# Lines begin at multiples of this many numbers, so that a kernel can read 16 bytes at a time.
_VECTOR = 8
_WIDEST_HEAD = 256
# Fewer scores than this are quicker to copy to the host than to sift.
_LONG_VOCABULARY = 8192
# Any prompt of up to 256 tokens is two of these. Launching a call without a graph takes longer than running both.
_PIECES = (*range(2, 16), *range(16, 257, 16))


@dataclass(frozen=True)
class _Attention:
    node: ir.Node
    keys: Reading
    values: Reading
    size: int


def fix_caches(graph: ir.Model, given: PassInput) -> int:
    """Returns how many attentions now read a cache in place. The graph then needs its CachePlan to be called."""
    if not (axes := Axes.of(given.model)) or any(map(subgraphs, graph.graph)):
        return 0
    draft = graph.clone()
    if any(node.op_type == "Softmax" for node in draft.graph):  # Symbolic sizes may have hidden an attention.
        fusion.split_heads(draft, Shapes(draft, sizes=axes.small_call()))
        fusion.fuse_attention(draft, Shapes(draft, sizes=axes.small_call()), takes_caps=True)
    # Splitting the heads has given each layer its own view of a bias, which the host would compute for each.
    fusion.merge_equal_scalars(draft)
    common.CommonSubexpressionEliminationPass()(draft)
    try:
        plan, count = _Rewrite(draft, axes, given).run()
    except NoCacheError:
        return 0
    graph.graph, graph.metadata_props[PLAN_KEY] = draft.graph, plan.to_json()
    return count


class _Rewrite:
    def __init__(self, graph: ir.Model, axes: Axes, given: PassInput) -> None:
        self._graph, self._axes, self._given, self._editor = graph, axes, given, Editor(graph)
        self._small = Shapes(graph, sizes=axes.small_call())
        self._tracer = Tracer(graph, self._small, axes.appended)
        self._outputs = {str(value.name): value for value in graph.graph.outputs}
        self._state = given.model.calls.rules.state

    def run(self) -> tuple[CachePlan, int]:
        graph, editor = self._graph.graph, self._editor
        attentions = [found for node in editor.nodes(neutral.ATTENTION) if (found := self._matched(node))]
        if any(attribute(node, "cap") for node in set(editor.nodes(neutral.ATTENTION)) - {a.node for a in attentions}):
            raise NoCacheError  # Only the kernel for a cache has a cap.
        groups = self._groups(attentions)
        lengths = [axis for axis in groups if isinstance(axis, str)]
        samples = Samples(self._graph, self._axes, lengths, self._small)
        self._check_growth(attentions, samples)
        sizes = Sizes(editor, samples, lengths)
        sizes.detach_from_tensors()

        types = {operands(each.node)[0].dtype for each in attentions}
        dtype = (types.pop() if len(types) == 1 else None) or ir.DataType.FLOAT
        table = ir.val(TABLE, ir.DataType.INT64)
        graph.inputs.append(table)
        biases: dict[object, tuple[ir.Value, int]] = {}
        for each in attentions:
            axis = _length_of(each.keys.cached)
            group, node, column = list(groups).index(axis), each.node, 0
            if node.inputs[3:]:
                key = (*node.inputs[3:], *attribute(node, "masks"), *attribute(node, "fills"), group)
                if key not in biases:
                    keys = Term(1, ((axis, self._axes.tokens) if each.keys.new else (axis,),))
                    biases[key] = _bias_of(editor, node, sizes.tensor([keys])), group
                column = GROUP_COLUMNS * len(groups) + BIAS_COLUMNS * list(biases).index(key)
            self._lower(each, groups[axis], table, (GROUP_COLUMNS * group, column), dtype)
        table.shape = ir.Shape([self._axes.rows or 1, GROUP_COLUMNS * len(groups) + BIAS_COLUMNS * len(biases)])

        slots = [slot for group in groups.values() for slot in group.slots]
        shapes = {name: {each.of(value) or () for each in samples.shapes} for name, value in self._outputs.items()}
        empty = {name: list(own.pop()) for name, own in shapes.items() if len(own) == 1 and 0 in next(iter(own))}
        for name in (*empty, *(slot.present for slot in slots if slot.present)):
            graph.outputs.remove(self._outputs[name])
        self._add_shortlist()
        prelude = split_prelude(editor, sizes, [bias for bias, _ in biases.values()], {slot.name for slot in slots})
        plan = CachePlan(
            dtype=np.dtype(dtype.numpy()).name,
            groups=list(groups.values()),
            tokens=self._axes.tokens,
            past=self._axes.past,
            totals=[axis for axis, terms in self._axes.sums.items() if self._axes.past in terms],
            shapes={str(v.name): [n if isinstance(n, int) else str(n) for n in v.shape or ()] for v in graph.inputs},
            prelude=prelude,
            biases={str(bias.name): group for bias, group in biases.values()},
            pieces=[n for n in _PIECES if n <= self._axes.ranges[TOKENS_AXIS][1]] if self._given.model.decoder else [],
            empty=empty,
            has_shortlist=any(value.name == SHORTLIST for value in graph.outputs),
        )
        return plan, len(attentions)

    def _matched(self, node: ir.Node) -> _Attention | None:
        query, key, value = operands(node)[:3]
        keys = self._tracer.reading(key, is_swapped=bool(attribute(node, "key_is_swapped")))
        if not (keys and (values := self._tracer.reading(value))):
            return None
        rows, heads, tokens, size = self._small.of(query) or ()
        cached, call = (keys.cached, values.cached), self._axes.small_call()
        fits = (
            (rows, tokens) == (call.get(self._axes.rows or "", 1), call.get(str(self._axes.tokens), self._axes.tokens))
            and self._tracer.labels(value).shape[::3] == (rows, size)
            and len(self._tracer.labels(key)) == rows
            and size <= _WIDEST_HEAD
            and not heads % keys.cached.heads
            and len({(part.heads, _length_of(part)) for part in cached}) == 1
        )
        is_kept = all(self._is_left_alone(part.value) for part in cached)
        return _Attention(node, keys, values, size) if fits and ((keys.new and values.new) or is_kept) else None

    def _is_left_alone(self, cache: ir.Value) -> bool:
        """Returns whether a call cannot change an input. A merged decoder gives back nothing for its encoder's keys."""
        after = self._outputs.get(self._state.get(str(cache.name), ""))
        return after is None or 0 in (self._small.of(after) or ()) or self._tracer.is_copy(after, cache)

    def _groups(self, attentions: Sequence[_Attention]) -> dict[str | int, CacheGroup]:
        """Returns the caches by their axis of tokens, those that grow first."""
        parts = {part.value: part for each in attentions for part in (each.keys.cached, each.values.cached)}
        if not self._axes.appended.keys() <= {value.name for value in parts}:
            raise NoCacheError
        groups: dict[str | int, CacheGroup] = {self._axes.past: CacheGroup(slots=[], width=0)}
        for value, part in parts.items():
            name, axis, dims = str(value.name), _length_of(part), list(value.shape or ())
            shape = [1 if n in (part.batch_axis, part.token_axis) else size for n, size in enumerate(dims)]
            grows = name in self._axes.appended
            if not all(isinstance(size, int) for size in shape) or grows != (axis == self._axes.past):
                raise NoCacheError
            after = self._outputs.get(self._state.get(name, ""))
            group = groups.get(axis, CacheGroup(slots=[], width=0))
            slot = Slot(
                name=name,
                present=after.name if after and (grows or self._tracer.is_copy(after, value)) else None,
                shape=shape,
                batch_axis=part.batch_axis,
                token_axis=part.token_axis,
                offset=group.width,
            )
            groups[axis] = CacheGroup(
                slots=[*group.slots, slot], width=group.width + slot.width + -slot.width % _VECTOR
            )
        return groups

    def _check_growth(self, attentions: Sequence[_Attention], samples: Samples) -> None:
        """Checks that attention reads whole caches, and that each output is its cache with just those tokens added."""
        expected: dict[Part, Array] = {}
        for each in attentions:
            for tensor, reading in zip(operands(each.node)[1:3], (each.keys, each.values), strict=True):
                part, axis = reading.cached, 3 if reading is each.keys and attribute(each.node, "key_is_swapped") else 2
                self._check_length(samples, tensor, axis, reading)
                if reading.new:
                    both = [self._tracer.lines(own, each.size) for own in (part, reading.new)]
                    expected[part] = np.concatenate(both, 1)
                    self._check_length(samples, self._after(part), part.token_axis, reading)
        unwritten: dict[ir.Value, set[int]] = {}
        for part, lines in expected.items():
            whole = as_lines(self._tracer.labels(self._after(part)), part.batch_axis, part.token_axis)
            columns = range(part.start, part.start + lines.shape[2])
            if not np.array_equal(whole[:, :, columns], lines):
                raise NoCacheError
            unwritten.setdefault(part.value, set(range(whole.shape[2]))).difference_update(columns)
        if any(unwritten.values()):
            raise NoCacheError

    def _after(self, cached: Part) -> ir.Value:
        return self._outputs[self._state[str(cached.value.name)]]

    def _check_length(self, samples: Samples, value: ir.Value, axis: int, reading: Reading) -> None:
        terms = [_length_of(reading.cached), *([self._axes.tokens] if reading.new else [])]
        for call, shapes in zip(samples.calls, samples.shapes, strict=True):
            if (shapes.of(value) or ())[axis : axis + 1] != (sum(call[n] if isinstance(n, str) else n for n in terms),):
                raise NoCacheError

    def _lower(
        self, found: _Attention, group: CacheGroup, table: ir.Value, columns: tuple[int, int], dtype: ir.DataType
    ) -> None:
        editor, node, query = self._editor, found.node, operands(found.node)[0]
        offsets: Mapping[object, int] = {slot.name: slot.offset for slot in group.slots}
        starts = [offsets[each.cached.value.name] + each.cached.start for each in (found.keys, found.values)]
        new = [self._heads_last(node, each.new, found.size) for each in (found.keys, found.values) if each.new]
        asked, *new = (_as_type(editor, node, each, query.dtype, dtype) for each in (query, *new))
        result = editor.add(
            node,
            neutral.CACHED_ATTENTION,
            *(asked, table, editor.integers([*starts, group.width, *columns]), *new),
            scale=attribute(node, "scale", found.size**-0.5),
            cap=attribute(node, "cap", 0.0),
            shared=found.keys.cached.heads,
            biased=int(bool(node.inputs[3:])),
            alignment=math.gcd(_VECTOR, found.size, *starts),
        )
        result.dtype = dtype
        editor.replace(node.outputs[0], typed(_as_type(editor, node, result, dtype, query.dtype), query))

    def _heads_last(self, near: ir.Node, part: Part, size: int) -> ir.Value:
        """Returns new keys or values as [rows, tokens, heads, head size]."""
        editor, shape = self._editor, self._small.of(part.value) or ()
        first = [axis for axis in (part.batch_axis, part.token_axis) if axis is not None]
        rest = [axis for axis in range(len(shape)) if axis not in first]
        moved, width = editor.add(near, "Transpose", part.value, perm=first + rest), math.prod(shape[n] for n in rest)
        if part.batch_axis is None:
            moved = editor.add(near, "Unsqueeze", moved, editor.integers([0]))
        if width != part.heads * size:
            bounds = ([part.start], [part.start + part.heads * size], [2])
            moved = editor.add(near, "Slice", editor.reshape(near, moved, [0, 0, width]), *map(editor.integers, bounds))
        return editor.reshape(near, moved, [0, 0, part.heads, size])

    def _add_shortlist(self) -> None:
        logits = self._outputs[LOGITS] if self._given.model.decoder else None
        if logits and (self._small.of(logits) or ())[-1] >= _LONG_VOCABULARY:
            node = self._editor.add(self._graph.graph[-1], neutral.SHORTLIST, logits).producer()
            assert node is not None
            node.resize_outputs(2)
            for value, name in zip(node.outputs, (SHORTLIST, LIKELIEST), strict=True):
                value.name, value.dtype = name, ir.DataType.FLOAT
            self._graph.graph.outputs.extend(node.outputs)


def _length_of(part: Part) -> str | int:
    assert part.value.shape is not None
    length = part.value.shape[part.token_axis]
    return length if isinstance(length, int) else str(length)


def _as_type(
    editor: Editor, near: ir.Node, value: ir.Value, own: ir.DataType | None, wanted: ir.DataType | None
) -> ir.Value:
    return value if own == wanted else editor.add(near, "Cast", value, to=wanted)


def _bias_of(editor: Editor, node: ir.Node, keys: ir.Value) -> ir.Value:
    """Returns what the masks do to the scores, in fp32, as [rows or 1, heads or 1, queries or 1, keys]."""
    bias = editor.constant(np.zeros((1, 1, 1, 1), np.float32), "no_bias")
    for mask, meaning, fill in zip(operands(node)[3:], attribute(node, "masks"), attribute(node, "fills"), strict=True):
        if meaning == MaskKind.ADDED:
            bias = editor.add(node, "Add", bias, editor.add(node, "Cast", mask, to=ir.DataType.FLOAT))
        else:
            # In the graph's own type, so that the prelude knows a number that had to fit 16 bits.
            own = editor.constant(np.array(fill, (operands(node)[0].dtype or ir.DataType.FLOAT).numpy()), "hidden")
            sides = (bias, editor.add(node, "Cast", own, to=ir.DataType.FLOAT))
            bias = editor.add(node, "Where", mask, *sides[:: 1 if meaning == MaskKind.VISIBLE_WHERE_TRUE else -1])
    bias = editor.add(node, "Expand", bias, keys)
    bias.dtype = ir.DataType.FLOAT
    return bias
