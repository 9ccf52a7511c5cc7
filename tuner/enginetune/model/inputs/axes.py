"""The dynamic axes of a model: which is likely its batch, and the sizes of the others."""

import math
import re
import statistics
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import joined, spec_field
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import DimRange, Traffic
from enginetune.api.units import format_bytes
from enginetune.model import limits
from enginetune.model.prepared import Arrays, ShapePoint

_BATCH = re.compile(r".*batch.*|n|b|bs|bsz", re.IGNORECASE)
_LENGTH = re.compile(r".*(seq|len|time|frame|token|sample|step|height|width).*|[thwl]", re.IGNORECASE)
_MADE_UP = re.compile(r"unk__\d+|.*_dim_?0|.*_dynamic_axes_\d+|DynamicDimension\.\d+")


def describe(spec: TensorSpec) -> str:
    return f"{spec.name} {spec.form}"


def axis_names(inputs: Sequence[TensorSpec]) -> list[str]:
    return list(dict.fromkeys(axis for spec in inputs for axis in spec.shape if isinstance(axis, str)))


def shape_at(spec: TensorSpec, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape)


def sizes_at(dims: Mapping[str, DimRange], point: ShapePoint, batch: str | None) -> dict[str, int]:
    """Returns each axis's size at a point. A batch that has no range has one row."""
    return ({batch: 1} if batch else {}) | {name: getattr(dim, point) for name, dim in dims.items()}


def is_named_batch(name: str) -> bool:
    return bool(_BATCH.fullmatch(name))


def has_batch_in_name(name: str, inputs: Sequence[TensorSpec]) -> bool:
    return "batch" in name.lower() and _at_most_once(name, inputs)


def batch_aliases(inputs: Sequence[TensorSpec], given: Collection[str]) -> list[str]:
    """Lists the names of the likely batch axis, best first. Some exporters name it differently in each input."""
    names = axis_names(inputs)
    free = [name for name in names if name not in given and not terms_of(name, names) and _at_most_once(name, inputs)]
    leading = [name for name in free if any(spec.shape[:1] == [name] for spec in inputs)]
    made_up = [name for name in leading if _MADE_UP.fullmatch(name)]
    named = [name for name in free if "batch" in name.lower()] or [name for name in leading if is_named_batch(name)]
    if named or made_up:
        return list(dict.fromkeys(named + made_up))
    if any(map(is_named_batch, given)):
        return []
    # Beside inputs with a fixed batch, or under such a name, a leading axis is a length.
    fixed = any(len(spec.shape) > 1 and spec.shape[0] == 1 for spec in inputs)
    return [] if fixed else [name for name in leading if not _LENGTH.fullmatch(name)][:1]


def resolve_dims(
    inputs: Sequence[TensorSpec],
    batch: str | None,
    given: Mapping[str, DimRange],
    samples: Sequence[Arrays],
    traffic: Sequence[Traffic] = (),
) -> dict[str, DimRange]:
    """Returns the range of each axis but the batch: the job's, or else what its traffic and samples span.

    A range is never guessed.
    """
    names = [name for name in axis_names(inputs) if name != batch]
    dims = {name: given[name] for name in names if name in given}
    sums = {name: terms for name in names if name not in dims and (terms := terms_of(name, names))}
    for name in names:
        asked = sorted((call.dims[name], call.share) for call in traffic if name in call.dims)
        sizes = [*_sizes_seen(name, inputs, samples), *(size for size, _ in asked)]
        if sizes and name not in dims and name not in sums:
            usual = _median_by_share(asked) if asked else statistics.median_high(sizes)
            dims[name] = DimRange(min=min(sizes), opt=usual or 1, max=max(sizes) or 1)
    if missing := [name for name in names if name not in dims and name not in sums]:
        users = dict.fromkeys(next(describe(spec) for spec in inputs if name in spec.shape) for name in missing)
        unsized = joined(" and ", (spec_field("inputs.dims", name) for name in missing))
        example = spec_field("inputs.dims", missing[0], example={"min": 16, "opt": 128, "max": 256})
        raise InvalidSpecError(
            f"The size of a dynamic axis decides what is fastest, so it is never guessed. For {', '.join(users)}, "
            "set " + unsized + " to one number or to a range, as in " + example + ". "
            "Or give " + spec_field("inputs.samples") + "."
        )
    dims |= {name: sum_of(terms, dims) for name, terms in sums.items()}
    return {name: dims[name] for name in names}


def sum_of(terms: Sequence[str], dims: Mapping[str, DimRange]) -> DimRange:
    parts = [
        dims[term].to_wire() if term in dims else dict.fromkeys(DimRange.model_fields, int(term)) for term in terms
    ]
    return DimRange(**{point: sum(part[point] for part in parts) for point in DimRange.model_fields})


def with_sums(sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns the sizes, in which each axis that is named as a sum of others has that sum."""
    terms = {name: terms_of(name, list(sizes)) or [name] for name in sizes}
    return {name: sum(sizes[term] if term in sizes else int(term) for term in own) for name, own in terms.items()}


def check_tensor_sizes(inputs: Sequence[TensorSpec], sizes: Mapping[str, int]) -> None:
    for spec in inputs:
        shape = shape_at(spec, sizes)
        if (size := largest_input_bytes([spec], sizes)) > limits.MAX_TENSOR_BYTES:
            raise InvalidSpecError(
                f"The input {describe(spec)} would take {format_bytes(min(size, 2**80))} at the shape {list(shape)}, "
                f"and the limit for a tensor is {format_bytes(limits.MAX_TENSOR_BYTES)}. "
                "Lower " + spec_field("inputs.dims") + " or " + spec_field("search.batchSizes") + "."
            )


def largest_input_bytes(inputs: Sequence[TensorSpec], sizes: Mapping[str, int]) -> int:
    return max(math.prod(shape_at(spec, sizes)) * np.dtype(spec.dtype).itemsize for spec in inputs)


def _at_most_once(name: str, inputs: Sequence[TensorSpec]) -> bool:
    """True if no input has the axis twice. Rows cannot be joined along two axes, as in an adjacency matrix."""
    return all(spec.shape.count(name) <= 1 for spec in inputs)


def _median_by_share(ordered: Sequence[tuple[int, float]]) -> int:
    reached = np.cumsum([share for _, share in ordered])
    return ordered[int(np.searchsorted(reached, reached[-1] / 2))][0]


def _sizes_seen(name: str, inputs: Sequence[TensorSpec], samples: Sequence[Arrays]) -> list[int]:
    uses = [(spec.name, spec.shape.index(name)) for spec in inputs if name in spec.shape]
    return [sample[key].shape[axis] for sample in samples for key, axis in uses if key in sample]


def terms_of(name: str, names: Sequence[str]) -> list[str]:
    """Returns the parts of an axis that is named as a sum of others, such as `past_length + 1`."""
    terms = [term.strip() for term in name.split("+")]
    return terms if len(terms) > 1 and all(term in names or term.isdecimal() for term in terms) else []
