"""Works out what each input means to the model, and so which values are valid for it."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import onnx

from enginetune.api.signature import TensorSpec
from enginetune.model.inputs.axes import axis_names
from enginetune.model.inputs.flow import Flow

# Operators that move the values of their first input without changing them.
_MOVES = {"Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad", "Reshape", "Slice"}
_MOVES |= {"Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
_KEEPS_ALL = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_LOOKUPS = {"Gather", "GatherElements", "GatherBlockQuantized", "Scatter", "ScatterElements"}
_INDEXING = _LOOKUPS | {"GatherND", "ScatterND"}
_TABLE_OF_SLOT = {0: 2, 1: 4, 8: 3}  # of EmbedLayerNormalization: words, segments and positions
_LENGTH = re.compile(r"(^|[_./])(seq_?)?len(gth)?s?($|[_.:\d])", re.IGNORECASE)
_MOST_SETTING_VALUES = 8


class Kind(Enum):
    """The role of an input, which decides the values that are valid for it."""

    NUMBERS = auto()
    INDICES = auto()
    POSITIONS = auto()
    LENGTHS = auto()
    MASK = auto()
    """A mask that is 1 on the content."""
    PADDING_MASK = auto()
    """A mask that is 1 on the padding."""
    FLAGS = auto()
    SETTING = auto()
    """A few floats or booleans that are the same for all rows."""
    UNKNOWN = auto()


@dataclass(frozen=True)
class Meaning:
    """The role of one input, with the bounds on its values."""

    kind: Kind
    bounds: tuple[int | str, ...] = ()
    """The bounds, as sizes or axis names. Indices and positions stay below all of them, and lengths equal the one."""
    reason: str = ""
    """The reason why no safe value is known."""


def meanings(inputs: Sequence[TensorSpec], batch: str | None, flow: Flow) -> dict[str, Meaning]:
    return {spec.name: _meaning(spec, inputs, batch, flow) for spec in inputs}


def is_setting(spec: TensorSpec, inputs: Sequence[TensorSpec]) -> bool:
    def small(other: TensorSpec) -> bool:
        sizes = [size for size in other.shape if isinstance(size, int)]
        return len(sizes) == len(other.shape) <= 1 and math.prod(sizes) <= _MOST_SETTING_VALUES

    return small(spec) and not all(map(small, inputs))


def _meaning(spec: TensorSpec, inputs: Sequence[TensorSpec], batch: str | None, flow: Flow) -> Meaning:
    name, kind = spec.name.lower(), np.dtype(spec.dtype).kind
    if kind in "fb" and is_setting(spec, inputs):
        return Meaning(Kind.SETTING)
    if re.search(r"mask(?!ed)", name) and spec.shape:
        return Meaning(Kind.PADDING_MASK if "padding" in name else Kind.MASK)
    if kind in "fb":
        return Meaning(Kind.NUMBERS if kind == "f" else Kind.FLAGS)

    known = axis_names(inputs)
    uses = list(_direct_uses(spec.name, flow))
    sizes = [(_table_size(node, slot, flow), offset) for node, slot, offset in uses]
    bounds = tuple(size - offset if isinstance(size, int) else size for size, offset in sizes if size)
    bounds = tuple(bound for bound in bounds if isinstance(bound, int) or bound in known)
    if "position" in name and len(spec.shape) > 1:
        return Meaning(Kind.POSITIONS, bounds)
    recurrent = any(node.op_type in ("GRU", "LSTM", "RNN") and slot == 4 for node, slot, _ in uses)
    if len(spec.shape) <= 1 and (recurrent or _LENGTH.search(name)):
        lengths = [axis for axis in known if axis != batch and axis not in spec.shape]
        if len(lengths) == 1:
            return Meaning(Kind.LENGTHS, (lengths[0],))
        return Meaning(Kind.UNKNOWN, reason="it is a length, but it is not clear of which axis")
    if bounds:
        return Meaning(Kind.INDICES, bounds)
    if any(node.op_type == "Cast" and _attribute(node, "to") == onnx.TensorProto.BOOL for node, _, _ in uses):
        return Meaning(Kind.FLAGS)
    return _unbounded_integers(spec, inputs, flow, [node for node, _, _ in uses])


def _unbounded_integers(
    spec: TensorSpec, inputs: Sequence[TensorSpec], flow: Flow, users: list[onnx.NodeProto]
) -> Meaning:
    # Pixels and audio: all values of the type are valid.
    if np.dtype(spec.dtype).itemsize <= 2 and not is_setting(spec, inputs):
        return Meaning(Kind.NUMBERS)
    if node := flow.shaping_node([spec.name]):
        return Meaning(Kind.UNKNOWN, reason=f"it decides a shape at the {node.op_type} node {node.name}")
    if is_setting(spec, inputs) and users:
        return Meaning(Kind.UNKNOWN, reason=f"it is a setting of the {users[0].op_type} node {users[0].name}")
    if node := next(
        (node for node in users if node.op_type in _INDEXING and node.input[1] in flow.reach([spec.name])), None
    ):
        return Meaning(Kind.UNKNOWN, reason=f"it indexes a table of unknown size at the node {node.name}")
    return Meaning(Kind.NUMBERS)


def indexed_table(name: str, flow: Flow) -> int | None:
    """Returns the rows of the smallest table in which every value of an input is looked up as it is."""
    pending, sizes = [name], []
    while pending:
        for node, slot in flow.uses[pending.pop()]:
            if node.op_type in _KEEPS_ALL and slot == 0 and _added_on_the_way(node, slot, flow) == 0:
                pending.append(node.output[0])
            elif node.op_type == "Gather" or node.op_type.endswith("EmbedLayerNormalization"):
                sizes.append(_table_size(node, slot, flow))
    return min((size for size in sizes if isinstance(size, int)), default=None)


def _direct_uses(name: str, flow: Flow) -> Iterator[tuple[onnx.NodeProto, int, int]]:
    """Yields each node and slot that gets the input's integers, and the constant that was added on the way."""
    pending, seen = [(name, 0)], {name}
    while pending:
        current, offset = pending.pop()
        for node, slot in flow.uses[current]:
            yield node, slot, offset
            if (added := _added_on_the_way(node, slot, flow)) is not None:
                outputs = [output for output in node.output if output and output not in seen]
                seen.update(outputs)
                pending += [(output, offset + added) for output in outputs]


def _added_on_the_way(node: onnx.NodeProto, slot: int, flow: Flow) -> int | None:
    """Returns the constant that a node adds, or None if its output is no longer the input's integers."""
    operator = node.op_type
    if operator == "Add":
        constant = flow.integers(node.input[1 - slot])
        # Where(i < 0, i + n, i) wraps negative indices, which are never made here.
        wraps = all(user.op_type == "Where" for user, _ in flow.uses[node.output[0]])
        return max(constant) if constant and not wraps else None
    if operator == "Cast":
        return 0 if _attribute(node, "to") in (onnx.TensorProto.INT32, onnx.TensorProto.INT64) else None
    if operator == "Sub":
        return 0 if slot == 0 and flow.integers(node.input[1]) else None
    keeps = operator in ("Concat", "Max", "Min") or (operator == "Where" and slot > 0)
    return 0 if keeps or (slot == 0 and (operator in _MOVES or operator in ("Abs", "Clip", "Mod"))) else None


def _table_size(node: onnx.NodeProto, slot: int, flow: Flow) -> int | str | None:
    if node.op_type == "OneHot" and slot == 0:
        return next(iter(flow.integers(node.input[1]) or []), None)
    if node.op_type.endswith("EmbedLayerNormalization") and slot in _TABLE_OF_SLOT:
        return next(iter(flow.shapes.get(node.input[_TABLE_OF_SLOT[slot]], [])), None)
    if node.op_type not in _INDEXING or slot != 1 or not (shape := flow.shapes.get(node.input[0])):
        return None
    if node.op_type in _LOOKUPS:
        return shape[_attribute(node, "axis") or _attribute(node, "gather_axis")]
    depth = flow.shapes.get(node.input[1], ["?"])[-1]
    indexed = shape[_attribute(node, "batch_dims") :][: depth if isinstance(depth, int) else None]
    return min(map(int, indexed)) if indexed and all(isinstance(size, int) for size in indexed) else None


def _attribute(node: onnx.NodeProto, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)
