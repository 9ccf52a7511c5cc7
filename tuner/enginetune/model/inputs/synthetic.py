"""Makes up valid values for an input, and turns the values that a job fixes into arrays."""

import math
from collections.abc import Mapping

import numpy as np

from enginetune.api.errors import InvalidSpecError
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import InputValue
from enginetune.model.inputs.axes import describe, shape_at
from enginetune.model.inputs.meaning import Kind, Meaning
from enginetune.model.prepared import Array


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
        raise InvalidSpecError(f"spec.inputs.values.{spec.name}: {value} does not fit the type of {describe(spec)}.")
    if converted.size == math.prod(shape):
        return converted.reshape(shape)
    if converted.size == 1 or converted.shape == shape[-1:]:
        return np.array(np.broadcast_to(converted, shape), order="C")
    raise InvalidSpecError(
        f"spec.inputs.values.{spec.name}: {given.size} values do not fit {describe(spec)}. "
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
