"""Settles a model's signature from what it declares and what it was seen to do, and which inputs are its state."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import spec_field
from enginetune.api.signature import Signature, TensorSpec
from enginetune.api.units import format_bytes
from enginetune.api.validation import suggestion
from enginetune.model import limits
from enginetune.model.inputs.axes import describe, is_named_batch
from enginetune.model.inputs.declared import tensor_spec
from enginetune.model.inputs.meaning import is_setting
from enginetune.model.prepared import Example, ShapePoint
from enginetune.model.reference.call_setup import CallSetup

_MAX_BATCH = 65536


def settle_signature(
    model: onnx.ModelProto,
    setup: CallSetup,
    examples: Mapping[ShapePoint, Sequence[Example]],
    values_shape_outputs: bool,
) -> Signature:
    """Returns the model's signature.

    It also corrects the shapes of the outputs in `model`, which exporters often leave as they traced them.
    """
    batch = setup.feed.batch if setup.batching else None
    inputs = [
        spec.replace(batch_axis=spec.shape.index(batch)) if batch and batch in spec.shape else spec
        for spec in setup.feed.inputs
    ]
    fixed = setup.feed.values
    outputs = [_output(value, setup, examples) for value in model.graph.output]
    varies = any(
        len({example.outputs[spec.name].shape for example in group}) > 1
        for group in examples.values()
        for spec in outputs
    )
    return Signature(
        inputs=inputs,
        outputs=outputs,
        batch_dim=batch,
        fixed_batch=1 if batch else _fixed_batch(setup),
        dims=setup.dims,
        values={spec.name: fixed[spec.name] for spec in inputs if spec.name in fixed and _has_one_shape(spec, setup)},
        data_dependent_shapes=values_shape_outputs or varies,
    )


def largest_batch(signature: Signature, setup: CallSetup, largest: Example, asked: Sequence[int]) -> int | None:
    """Returns the largest batch that fits, judged by `largest`, an example at the largest shapes.

    Raises InvalidSpecError if the job asks for more.
    """
    if not setup.batching:
        return None
    rows = [(largest.inputs[spec.name].nbytes, spec.name) for spec in signature.inputs if spec.batch_axis is not None]
    row_bytes, name = max(rows + [(output.nbytes, name) for name, output in largest.outputs.items()])
    fitting = min(limits.MAX_TENSOR_BYTES // max(row_bytes, 1), _MAX_BATCH)
    if (wanted := max(asked, default=1)) > fitting:
        raise InvalidSpecError(
            spec_field("search.batchSizes") + f": at batch {wanted}, the tensor {name} would take "
            f"{format_bytes(wanted * row_bytes)}, and the limit is {format_bytes(limits.MAX_TENSOR_BYTES)}. "
            f"The largest batch that fits is {fitting}."
        )
    return min(fitting, setup.batching.largest or fitting)


def _has_one_shape(spec: TensorSpec, setup: CallSetup) -> bool:
    """True if its fixed value is all there is to know about an input, so that a caller may leave it out."""
    value = setup.feed.values[spec.name]
    if isinstance(value, list) and len(spec.shape) == 1 and (dim := setup.dims.get(str(spec.shape[0]))):
        return dim.min == dim.max == len(value)
    return all(isinstance(axis, int) for axis in spec.shape)


def _output(
    value: onnx.ValueInfoProto, setup: CallSetup, examples: Mapping[ShapePoint, Sequence[Example]]
) -> TensorSpec:
    spec, first = tensor_spec(value), setup.first.outputs[value.name]
    seen = [
        (setup.sizes(point), example.outputs[spec.name].shape) for point, group in examples.items() for example in group
    ]
    batch_axis = setup.batching.output_axes[spec.name] if setup.batching else None
    declared = spec.shape if len(spec.shape) == first.ndim else ["?"] * first.ndim
    shape: list[int | str] = []
    for index, axis in enumerate(declared):
        holds = all(found[index : index + 1] == (sizes.get(str(axis), axis),) for sizes, found in seen)
        if index == batch_axis:
            shape.append(str(setup.feed.batch))
        else:
            shape.append(axis if holds and not (setup.batching and axis == setup.feed.batch) else "?")
    if shape != spec.shape:
        value.type.CopyFrom(
            onnx.helper.make_tensor_type_proto(
                value.type.tensor_type.elem_type, [None if axis == "?" else axis for axis in shape]
            )
        )
    return TensorSpec(name=spec.name, dtype=np.dtype(first.dtype).name, shape=shape, batch_axis=batch_axis)


def _fixed_batch(setup: CallSetup) -> int:
    if name := setup.feed.batch or next((name for name in setup.dims if is_named_batch(name)), None):
        return setup.dims[name].opt
    inputs = setup.feed.inputs
    leading = {spec.shape[0] for spec in inputs if len(spec.shape) > 1 and not is_setting(spec, inputs)}
    size = leading.pop() if len(leading) == 1 else 1
    # Without rows in the outputs too, a leading axis may as well be channels.
    in_outputs = any(output.shape[:1] == (size,) for output in setup.first.outputs.values())
    return size if isinstance(size, int) and in_outputs else 1


def settle_state(given: Mapping[str, str], signature: Signature) -> dict[str, str]:
    """Maps the name of each input of the state to the output that feeds it."""
    inputs, outputs = ({spec.name: spec for spec in specs} for specs in (signature.inputs, signature.outputs))
    found = {}
    for pattern, source in given.items():
        field = spec_field("inputs.state", pattern)
        start, star, end = pattern.partition("*")
        matcher = re.compile(f"{re.escape(start)}({'.*' if star else ''}){re.escape(end)}")
        if not (matches := list(filter(None, map(matcher.fullmatch, inputs)))):
            raise InvalidSpecError(field + f": the model has no such input; {suggestion(pattern, inputs)}")
        for match in matches:
            fed, name = inputs[match[0]], source.replace("*", match[1], 1) if star else source
            if name not in outputs:
                raise InvalidSpecError(field + f": the model has no output {name}; {suggestion(name, outputs)}")
            pairs = zip(fed.shape, (output := outputs[name]).shape, strict=False)
            is_unlike = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
            if is_unlike or (fed.dtype, len(fed.shape)) != (output.dtype, len(output.shape)):
                raise InvalidSpecError(
                    field + f": the output {describe(output)} cannot feed the input {describe(fed)}. "
                    "Name an output of the same type and shape."
                )
            found[fed.name] = name
    return found
