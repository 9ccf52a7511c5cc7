"""Tells which axes of one name need not be equal. Exporters give one name to many, and runtimes ignore it."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import onnx

from enginetune.api.signature import TensorSpec
from enginetune.model.inputs.axes import axis_names
from enginetune.model.prepared import Arrays

Place = tuple[str, int]
"""An input's name, and the index of one of its axes."""

_MOST_PLACES = 6


def places_of(name: str, inputs: Sequence[TensorSpec]) -> list[Place]:
    return [(spec.name, axis) for spec in inputs for axis, own in enumerate(spec.shape) if own == name]


def name_of(places: Sequence[Place]) -> str:
    return "{}_dim{}".format(*places[0])


def subsets(places: Sequence[Place]) -> Iterator[list[Place]]:
    """Yields each way to set some axes apart from the first, the fewest first.

    Among many, as in a cache, none is tried.
    """
    for count in range(1, len(places) if len(places) <= _MOST_PLACES else 0):
        yield from map(list, itertools.combinations(places[1:], count))


def set_apart(inputs: Sequence[TensorSpec], places: Sequence[Place]) -> list[TensorSpec]:
    def shape(spec: TensorSpec) -> list[int | str]:
        return [name_of(places) if (spec.name, axis) in places else own for axis, own in enumerate(spec.shape)]

    return [spec.replace(shape=shape(spec)) for spec in inputs]


def untie(model: onnx.ModelProto, places: Sequence[Place]) -> None:
    """Gives these axes a name of their own. Past the inputs, the old name could mean either, and is removed."""
    inputs = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    old = inputs[places[0][0]][places[0][1]].dim_param
    for value in (*model.graph.output, *model.graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == old:
                axis.Clear()
    for name, index in places:
        inputs[name][index].dim_param = name_of(places)


def named_apart(inputs: Sequence[TensorSpec], names: Collection[str]) -> list[list[Place]]:
    """Finds the axes that share a name, but that a job sets apart by calling them INPUT_dimN."""
    shared = [places for name in axis_names(inputs) if len(places := places_of(name, inputs)) > 1]
    known = axis_names(inputs)
    return [[place] for places in shared for place in places if name_of([place]) in set(names) - set(known)]


def seen_apart(inputs: Sequence[TensorSpec], found: Arrays | list[Arrays], batch: str | None) -> list[list[Place]]:
    """Finds groups of axes whose sizes in the samples differ from those of the first axis of their name."""
    calls, ranks = found if isinstance(found, list) else [found], {spec.name: len(spec.shape) for spec in inputs}
    apart = []
    for name in (name for name in axis_names(inputs) if name != batch):
        groups: dict[tuple[int, ...], list[Place]] = defaultdict(list)
        for key, axis in places_of(name, inputs):
            if all(key in call and call[key].ndim >= ranks[key] for call in calls):
                groups[tuple(call[key].shape[axis - ranks[key]] for call in calls)].append((key, axis))
        apart += list(groups.values())[1:]
    return apart
