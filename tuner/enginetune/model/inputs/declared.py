"""The inputs and outputs that a model declares, held against a job's names, and which axes of one name differ.

Exporters give one name to many axes that need not be equal, and runtimes ignore it.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx

from enginetune.api.errors import InvalidModelError, InvalidSpecError
from enginetune.api.messages import spec_field
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import DimRange, Inputs, InputValue
from enginetune.api.validation import suggestion
from enginetune.model.inputs.axes import axis_names, describe, is_named_batch
from enginetune.model.inputs.flow import declared_shape
from enginetune.model.prepared import Arrays

InputAxis = tuple[str, int]
"""An input's name, and the index of one of its axes."""

_MOST_AXES = 6


def tensor_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    kind = (value.type.WhichOneof("value") or "unknown").removesuffix("_type")
    element = value.type.tensor_type.elem_type
    if kind == "tensor" and element:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
        if dtype.kind in "biuf" and dtype.isbuiltin == 1:
            return TensorSpec(name=value.name, dtype=dtype.name, shape=declared_shape(value))
        kind = f"{onnx.TensorProto.DataType.Name(element).lower()} tensor"
    raise InvalidModelError(
        f"The model's input or output {value.name} is of type {kind}, and only tensors of booleans, integers, "
        "float16, float32 and float64 can be measured. Export it with those (in skl2onnx, with zipmap=False)."
    )


def declared_inputs(model: onnx.ModelProto) -> list[TensorSpec]:
    """Returns the model's inputs. Refuses a model with an input or an output that cannot be measured."""
    if not model.graph.input or not [tensor_spec(value) for value in model.graph.output]:
        raise InvalidModelError("The model has no inputs or no outputs, so there is nothing to tune. Export it again.")
    return [tensor_spec(value) for value in model.graph.input]


def shape_unranked_inputs(
    model: onnx.ModelProto, samples: Arrays | list[Arrays] | None, values: Mapping[str, InputValue]
) -> None:
    """Gives each input that declares no shape the rank of its data."""
    arrays = samples[0] if isinstance(samples, list) else samples or {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        if not value.type.HasField("tensor_type") or tensor.HasField("shape"):
            continue
        array = np.asarray(values[value.name]) if value.name in values else arrays.get(value.name, arrays.get("arr_0"))
        if array is None:
            raise InvalidSpecError(
                f"The input {value.name} declares no shape. Give it in " + spec_field("inputs.samples") + "."
            )
        tensor.shape.SetInParent()
        for index in range(array.ndim):
            tensor.shape.dim.add(dim_param=f"{value.name}_dim{index}")


def given_dims(inputs: Sequence[TensorSpec], job: Inputs) -> dict[str, DimRange]:
    """Returns the job's dims, and those that the length of a list of fixed values settles."""
    shapes, names, dims = {spec.name: spec.shape for spec in inputs}, axis_names(inputs), dict(job.dims)
    fields = {name: ("traffic", n, "dims") for n, call in enumerate(job.traffic or ()) for name in call.dims}
    for name, path in {**fields, **dict.fromkeys(dims, ("dims",))}.items():
        if name not in names:
            raise InvalidSpecError(
                spec_field("inputs", *path, name) + f": the model has no such dynamic axis; {suggestion(name, names)} "
                f"Its inputs are {', '.join(map(describe, inputs[:16]))}."
            )
    for name, value in job.values.items():
        if name not in shapes:
            raise InvalidSpecError(
                spec_field("inputs.values", name) + f": the model has no such input; {suggestion(name, shapes)}"
            )
        last = shapes[name][-1] if shapes[name] else None
        if isinstance(value, list) and value and isinstance(last, str) and not is_named_batch(last):
            dims.setdefault(last, DimRange.model_validate(len(value)))
    return dims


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
