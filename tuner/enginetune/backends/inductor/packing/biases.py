"""Reads off what an attention's masks do to a row without padding, as a bias for each distance between two tokens.

That covers causal masks, windows and relative positions. Distances beyond those that are probed get the bias of the
furthest, which the accuracy check then confirms at the longest sizes.
"""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir
import torch

from enginetune.backends.inductor.operators.attention import summed_masks
from enginetune.backends.inductor.program import Draft
from enginetune.graph.ir.edit import Editor, kind, operands
from enginetune.graph.ir.fold import pin
from enginetune.graph.stages import PassInput
from enginetune.model.inputs.calls import one_for
from enginetune.model.inputs.ragged import RaggedRows
from enginetune.model.prepared import Array

_LONGEST_PROBED = 1536


def reached_from(model: ir.Model, values: Collection[ir.Value]) -> set[ir.Value]:
    """Returns these values, and all that depend on their content and not merely on their shapes."""
    reached = set(values)
    for node in model.graph:
        if kind(node) not in ("Shape", "Size") and reached.intersection(operands(node)):
            reached.update(node.outputs)
    return reached


def biases_by_distance(
    model: ir.Model, layers: Collection[ir.Node], rows: RaggedRows, given: PassInput
) -> Iterator[tuple[ir.Node, Array]]:
    """Yields each attention whose masks follow from the padding and the distance alone, with [heads, distances].

    The middle entry is that of a token for itself, and later ones are for later keys.
    """
    ragged, longest = rows.ragged, given.ranges[rows.ragged.axis][1]
    of_data = reached_from(model, [value for value in model.graph.inputs if value.name != ragged.mask])
    layers = [node for node in layers if operands(node)[3:] and of_data.isdisjoint(operands(node)[3:])]
    length, tables = min(longest, _LONGEST_PROBED), dict[object, Array | None]()
    masks = _computed(model, {str(value.name) for node in layers for value in operands(node)[3:]}, rows, given, length)
    for node in layers:
        names = tuple(str(value.name) for value in operands(node)[3:])
        if (key := (names, str(node.attributes["masks"]), str(node.attributes["fills"]))) not in tables:
            bias = summed_masks(node, [masks[name] for name in names], torch.zeros(1, 1, length, length))
            tables[key] = _by_distance(bias[0].numpy(), longest)
        if (table := tables[key]) is not None:
            yield node, table


def _computed(
    model: ir.Model, names: Collection[str], rows: RaggedRows, given: PassInput, length: int
) -> dict[str, torch.Tensor]:
    """Computes some of a graph's tensors for one row without padding."""
    if not names:
        return {}
    signature, model = given.model.info.signature, model.clone()
    editor, values = Editor(model), ir.convenience.create_value_mapping(model.graph)
    results = [editor.add(model.graph[-1], "Identity", values[name]) for name in names]
    model.graph.outputs[:] = results
    sizes = {axis: dim.opt for axis, dim in signature.dims.items()} | {signature.batch_dim or "": 1}
    pin(model, sizes | {rows.ragged.axis: length}, given.ranges)
    limits, draft = given.model.calls.rules.index_limits, Draft(model, {}, torch.device("cpu"))
    call = {str(v.name): np.full(v.shape.numpy(), one_for(str(v.name), limits)) for v in model.graph.inputs if v.shape}
    call = rows.with_lengths(call, np.array([length]))
    inputs = [torch.from_numpy(call[name]).to(getattr(torch, dtype)) for name, dtype in draft.input_types.items()]
    return dict(zip(names, draft.run(inputs), strict=True))


def _by_distance(bias: Array, longest: int) -> Array | None:
    if not np.array_equal(bias[:, 1:, 1:], bias[:, :-1, :-1]) or (bias[:, 0, 0] < -1e3).any():
        return None
    table = np.concatenate([bias[:, :0:-1, 0], bias[:, 0]], 1)
    return np.pad(table, ((0, 0), (longest - bias.shape[1],) * 2), "edge")
