"""Makes up valid values for an input, pads calls as real traffic does, and turns a job's fixed values into arrays."""

import math
from collections.abc import Mapping
from enum import Enum, auto

import numpy as np

from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import spec_field
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import InputValue
from enginetune.model.inputs.axes import describe, shape_at
from enginetune.model.inputs.meaning import Kind, Meaning
from enginetune.model.prepared import Array, Arrays

PADDED_KINDS = (Kind.MASK, Kind.PADDING_MASK, Kind.LENGTHS)


def synthesize(
    spec: TensorSpec,
    meaning: Meaning,
    sizes: Mapping[str, int],
    rng: np.random.Generator,
    *,
    fill: float = 1.0,
    positive: bool = False,
) -> Array:
    """Makes up a valid array for an input.

    `fill` is the share of the last axis that a mask counts as content; `positive` keeps floats in (0, 1).
    """
    shape, dtype = shape_at(spec, sizes), np.dtype(spec.dtype)
    bound = min((sizes[bound] if isinstance(bound, str) else bound for bound in meaning.bounds), default=2**62)
    values: object
    match meaning.kind:
        case Kind.SETTING:
            values = 1
        case Kind.LENGTHS:
            values = bound
        case Kind.POSITIONS:
            values = np.arange(shape[-1]) % max(bound, 1)
        case Kind.INDICES:
            values = rng.integers(0, max(min(bound, np.iinfo(dtype).max + 1), 1), shape)
        case Kind.MASK | Kind.PADDING_MASK:
            values = (np.arange(shape[-1]) < math.ceil(fill * shape[-1])) == (meaning.kind is Kind.MASK)
        case Kind.FLAGS:
            # The first of each row is set, in case this is a mask under another name.
            values = rng.random(shape) < 0.75
            if len(shape) > 1:
                values = values | (np.arange(shape[-1]) == 0)
        case _:
            values = _numbers(shape, dtype, rng, positive)
    return np.array(np.broadcast_to(np.asarray(values), shape), dtype, order="C")


def _numbers(shape: tuple[int, ...], dtype: np.dtype[np.generic], rng: np.random.Generator, positive: bool) -> Array:
    if dtype.kind != "f":
        # Wide integers are counts or codes, for which small values other than zero are the safest.
        low, high = (np.iinfo(dtype.name).min, np.iinfo(dtype.name).max) if dtype.itemsize <= 2 else (1, 9)
        return rng.integers(low, high, shape, endpoint=True)
    if positive:
        return np.asarray(0.05 + 0.9 * rng.random(shape, np.float32))
    # A model that pools over pure noise gives nearly the same answer each time, unless its strength varies.
    return np.asarray(rng.standard_normal(shape, np.float32) * rng.uniform(0.5, 1.5))


def fixed_value(spec: TensorSpec, value: InputValue, sizes: Mapping[str, int]) -> Array:
    shape, given = shape_at(spec, sizes), np.asarray(value)
    converted = convert(given, spec.dtype)
    if converted is None:
        raise InvalidSpecError(
            spec_field("inputs.values", spec.name) + f": {value} does not fit the type of {describe(spec)}."
        )
    if converted.size == math.prod(shape):
        return converted.reshape(shape)
    if converted.size == 1 or converted.shape == shape[-1:]:
        return np.array(np.broadcast_to(converted, shape), order="C")
    raise InvalidSpecError(
        spec_field("inputs.values", spec.name) + f": {given.size} values do not fit {describe(spec)}. "
        "Give one value, or one for each place on its last axis."
    )


def convert(array: Array, dtype: str) -> Array | None:
    """Returns the array in another type, or None if that would change more than the rounding of floats."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf":
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if converted.dtype.kind == "f":
        return converted if np.array_equal(np.isfinite(converted), np.isfinite(array)) else None
    return converted if np.array_equal(converted, array) else None


class Padding(Enum):
    """The part of an axis that is padding."""

    NONE = auto()
    RIGHT = auto()
    LEFT = auto()
    ALL_BUT_ONE = auto()
    ALL = auto()


def padded(call: Arrays, meanings: Mapping[str, Meaning], sizes: Mapping[str, int], padding: Padding) -> Arrays:
    """Returns the call with its masks and lengths set for this padding. Only the inputs in `meanings` change."""
    result = dict(call)
    for name, meaning in meanings.items():
        array = call[name]
        if meaning.kind is Kind.LENGTHS:
            result[name] = np.full_like(array, max(_content(sizes[str(meaning.bounds[0])], padding), 1))
        elif meaning.kind in PADDED_KINDS:
            content = np.arange(array.shape[-1]) < _content(array.shape[-1], padding)
            content = content[::-1] if padding is Padding.LEFT else content
            result[name] = np.broadcast_to(content == (meaning.kind is Kind.MASK), array.shape).astype(array.dtype, "C")
        elif meaning.kind is Kind.FLAGS and padding is Padding.ALL:  # It may be a mask under another name.
            result[name] = np.zeros_like(array)
    return result


def _content(size: int, padding: Padding) -> int:
    return {Padding.NONE: size, Padding.ALL_BUT_ONE: 1, Padding.ALL: 0}.get(padding, (size + 1) // 2)
