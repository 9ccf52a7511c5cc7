"""Checks a caller's arrays against the model's signature and the sizes that an engine serves."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from enginetune.api.domain import Domain, size_range
from enginetune.api.errors import EnginetuneError, InvalidInputsError, in_one_line
from enginetune.api.messages import spec_field
from enginetune.api.signature import Signature, Size, TensorSpec
from enginetune.model.inputs.axes import terms_of
from enginetune.model.prepared import Array, Arrays

_MAX_REMEMBERED_SHAPES = 4096


class InputChecker:
    """Checks and converts the inputs of an engine's calls."""

    def __init__(
        self, signature: Signature, index_limits: Mapping[str, int] | None = None, domain: Domain | None = None
    ) -> None:
        self._signature, self._domain = signature, domain or Domain.of(signature.dims)
        self._index_limits = index_limits or {}
        self._types = {spec.name: np.dtype(spec.dtype) for spec in signature.inputs}
        self.settings = {
            spec.name: _setting(spec, signature.values[spec.name])
            for spec in signature.inputs
            if spec.name in signature.values
        }
        # Checking shapes takes a good part of a small model's run, so each set of them is checked once.
        self._rows: dict[tuple[tuple[int, ...], ...], int | None] = {}

    def check(self, given: Mapping[str, Any], on_gpu: Collection[str] = ()) -> tuple[Arrays, int | None]:
        """Returns the inputs in the model's order and types, and their number of rows if rows are independent.

        Of those in `on_gpu`, only the shapes are checked.
        """
        given = {**self.settings, **self.check_form(given)} if self.settings else self.check_form(given)
        if given.keys() != self._types.keys():
            raise InvalidInputsError(self._wrong_names(given))
        arrays = {
            name: given[name] if name in on_gpu else as_type(name, given[name], dtype)
            for name, dtype in self._types.items()
        }
        for name, limit in self._index_limits.items():
            _check_indices(name, arrays[name], limit)
        shapes = tuple(array.shape for array in arrays.values())
        if shapes in self._rows:
            return arrays, self._rows[shapes]
        rows = self._check_shapes(arrays)
        if len(self._rows) < _MAX_REMEMBERED_SHAPES:
            self._rows[shapes] = rows
        return arrays, rows

    def check_form(self, given: object) -> Mapping[str, Any]:
        """Returns the inputs, unless they are something else than values by name."""
        if type(given) is dict or isinstance(given, Mapping):
            return given
        raise InvalidInputsError(
            f"The inputs must be a dict of arrays by name, but are of the type {type(given).__name__}. "
            f"The model takes {', '.join(self._types)}."
        )

    def convert(self, given: Mapping[str, Any]) -> Arrays:
        """Returns some of the inputs in the model's types. Their shapes are checked when they are part of a call."""
        if unknown := [name for name in self.check_form(given) if name not in self._types]:
            raise InvalidInputsError(f"The input {unknown[0]!r} is unknown. The model takes {', '.join(self._types)}.")
        return {name: as_type(name, value, self._types[name]) for name, value in given.items()}

    def _wrong_names(self, given: Mapping[str, Any]) -> str:
        problems = [f"{name!r} is missing" for name in self._types if name not in given]
        problems += [f"{name!r} is unknown" for name in given if name not in self._types]
        return f"The input {', and '.join(problems)}. The model takes {', '.join(self._types)}."

    def _check_shapes(self, arrays: Arrays) -> int | None:
        sizes: dict[str, tuple[int, str]] = {}
        for spec in self._signature.inputs:
            shape = arrays[spec.name].shape
            if len(shape) != len(spec.shape) or any(
                isinstance(axis, int) and axis != size for axis, size in zip(spec.shape, shape, strict=True)
            ):
                expected = ", ".join(map(str, spec.shape))
                raise InvalidInputsError(f"Input {spec.name!r} has shape {list(shape)}; the model takes [{expected}].")
            for axis, size in zip(spec.shape, shape, strict=True):
                if isinstance(axis, str):
                    self._check_size(spec.name, axis, size)
                    own = self._domain.own_rows.get(spec.name, axis) if axis == self._signature.batch_dim else axis
                    first, owner = sizes.setdefault(own, (size, spec.name))
                    if first != size:
                        raise InvalidInputsError(
                            f"{own} is {first} in input {owner!r} but {size} in {spec.name!r}; they must be equal."
                        )
        rows = {sizes[axis][0] for axis in (self._signature.batch_dim, *self._domain.own_rows.values()) if axis}
        return rows.pop() if len(rows) == 1 else None

    def _check_size(self, name: str, axis: str, size: int) -> None:
        if axis == self._signature.batch_dim:
            if size == 0:
                raise InvalidInputsError(f"Input {name!r} has no rows; pass at least one.")
            return
        if (served := self._domain.sizes[axis]).serves(size):
            return
        found, tuned = f"{axis} is {size} in input {name!r}, but ", self._signature.dims[axis]
        if (served.min, served.max) != (tuned.min, tuned.max):
            raise InvalidInputsError(f"{found}this engine serves {served}. Keep within that, or split the input.")
        raise InvalidInputsError(
            f"{found}this engine was tuned for {served}{' only' * tuned.is_fixed}. "
            "Keep within that, or tune again with a wider " + spec_field("inputs.dims", axis) + "."
        )


def wrong_sum(size: Size) -> str | None:
    """Explains a failed call in which an axis is not the sum that its name says. Some models take such a call."""
    for axis, own in size.dims.items():
        terms = terms_of(axis, list(size.dims))
        if terms and own != (total := sum(size.dims[term] if term in size.dims else int(term) for term in terms)):
            return f"The axis {axis!r} has size {own}, but that sum is {total} in this call. Give it {total}."
    return None


def odd_size(size: Size, signature: Signature, error: Exception) -> str | None:
    """Explains a failed call with a size beyond those that the model was seen to take."""
    for axis, own in size.dims.items():
        if not isinstance(error, EnginetuneError) and not (dim := signature.dims[axis]).min <= own <= dim.max:
            return (
                f"{axis} is {own}, and the original model fails on this call. It is known to take "
                f"{size_range(dim.min, dim.max)}. Cause: {in_one_line(error)}"
            )
    return None


def _check_indices(name: str, array: Array, limit: int) -> None:
    """Refuses an index out of range, which a GPU would answer wrongly. A negative one counts from the end."""
    if array.size and not (-limit <= (found := array.min()) and (found := array.max()) < limit):
        raise InvalidInputsError(
            f"Input {name!r} holds {found}, but the table that it indexes has {limit} rows. "
            f"Keep it within 0 to {limit - 1}; for text, use the model's own tokenizer."
        )


def _setting(spec: TensorSpec, value: object) -> Array:
    array = np.asarray(value, spec.dtype)
    sizes = [axis for axis in spec.shape if isinstance(axis, int)]
    if len(sizes) < len(spec.shape):
        return array
    return np.full(sizes, array.item(), spec.dtype) if array.size == 1 else array.reshape(sizes)


def as_names(outputs: object) -> list[str]:
    """Returns the names of the outputs that a caller asks for."""
    names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else [outputs]
    if not all(isinstance(name, str) for name in names):
        raise InvalidInputsError(f"The outputs must be a name or a list of names, but are {outputs!r:.80}.")
    return [str(name) for name in names]


def as_type(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """Returns a caller's value in the model's type. Rounding to a narrower float is the only change allowed."""
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O":  # As from a table with columns of several types.
            array = np.array(array.tolist())
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputsError(f"Input {name!r} cannot be read as a host array of {dtype}: {error}") from None
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise InvalidInputsError(f"Input {name!r} has masked values. Fill them with numbers.")
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        odd = next((each for each in array.ravel().tolist() if not isinstance(each, int | float)), None)
        is_huge = array.size and all(isinstance(each, int) for each in array.flat)
        what = "an integer of over 64 bits" if is_huge else f"{odd!r:.40}"
        raise InvalidInputsError(f"Input {name!r} holds {what}, but the model takes numbers of the type {dtype}.")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    is_kept = np.isfinite(converted) == np.isfinite(array) if dtype.kind == "f" else converted == array
    if not is_kept.all():
        odd = array[~is_kept][0]
        raise InvalidInputsError(
            f"Input {name!r} has {array.dtype} values that do not fit the model's {dtype}, such as {odd}."
        )
    return converted
