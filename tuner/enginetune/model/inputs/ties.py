"""Tells which axes of one name need not be equal. Exporters give one name to many, and runtimes ignore it."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import onnx

from enginetune.api.signature import TensorSpec
from enginetune.model.inputs.axes import axis_names
from enginetune.model.prepared import Arrays

InputAxis = tuple[str, int]
"""An input's name, and the index of one of its axes."""

_MOST_AXES = 6


def axes_named(name: str, inputs: Sequence[TensorSpec]) -> list[InputAxis]:
    return [(spec.name, axis) for spec in inputs for axis, own in enumerate(spec.shape) if own == name]


def name_of(group: Sequence[InputAxis]) -> str:
    return "{}_dim{}".format(*group[0])


def subsets(group: Sequence[InputAxis]) -> Iterator[list[InputAxis]]:
    """Yields each way to set some axes apart from the first, the fewest first.

    Among many, as in a cache, none is tried.
    """
    for count in range(1, len(group) if len(group) <= _MOST_AXES else 0):
        yield from map(list, itertools.combinations(group[1:], count))


def set_apart(inputs: Sequence[TensorSpec], group: Sequence[InputAxis]) -> list[TensorSpec]:
    def shape(spec: TensorSpec) -> list[int | str]:
        return [name_of(group) if (spec.name, axis) in group else own for axis, own in enumerate(spec.shape)]

    return [spec.replace(shape=shape(spec)) for spec in inputs]


def untie(model: onnx.ModelProto, group: Sequence[InputAxis]) -> None:
    """Gives these axes a name of their own. Past the inputs, the old name could mean either, and is removed."""
    inputs = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    old = inputs[group[0][0]][group[0][1]].dim_param
    for value in (*model.graph.output, *model.graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == old:
                axis.Clear()
    for name, index in group:
        inputs[name][index].dim_param = name_of(group)


def named_apart(inputs: Sequence[TensorSpec], names: Collection[str]) -> list[list[InputAxis]]:
    """Finds the axes that share a name, but that a job sets apart by calling them INPUT_dimN."""
    shared = [group for name in axis_names(inputs) if len(group := axes_named(name, inputs)) > 1]
    known = axis_names(inputs)
    return [[each] for group in shared for each in group if name_of([each]) in set(names) - set(known)]


def seen_apart(inputs: Sequence[TensorSpec], found: Arrays | list[Arrays], batch: str | None) -> list[list[InputAxis]]:
    """Finds groups of axes whose sizes in the samples differ from those of the first axis of their name."""
    calls, ranks = found if isinstance(found, list) else [found], {spec.name: len(spec.shape) for spec in inputs}
    apart = []
    for name in (name for name in axis_names(inputs) if name != batch):
        groups: dict[tuple[int, ...], list[InputAxis]] = defaultdict(list)
        for key, axis in axes_named(name, inputs):
            if all(key in call and call[key].ndim >= ranks[key] for call in calls):
                groups[tuple(call[key].shape[axis - ranks[key]] for call in calls)].append((key, axis))
        apart += list(groups.values())[1:]
    return apart
