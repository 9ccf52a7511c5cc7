"""The protocol's tensors, and their conversion to arrays."""

import math
import struct
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from enginetune.api.signature import TensorSpec
from enginetune.model.prepared import Array
from enginetune.serve.errors import RequestError, quoted

# The protocol's name for each type that an engine's tensors can have.
DATATYPES = {f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)}
DATATYPES |= {"bool": "BOOL", "float16": "FP16", "float32": "FP32", "float64": "FP64"}
DTYPES = {datatype: np.dtype(name) for name, datatype in DATATYPES.items()}
BYTES = "BYTES"
_BY_DTYPE = {dtype: datatype for datatype, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")
_MAX_AXES = 32
# Parameters of Triton's extensions. To ignore one would give an answer other than the one that was asked for.
_UNSUPPORTED = ("classification", "shared_memory_region")


class Tensor(NamedTuple):
    """An input as a request gives it."""

    name: str
    datatype: str
    shape: Sequence[int]
    content: bytes | memoryview | list[Any] | Array
    """Little-endian bytes, a flat or nested list of values, or a flat array. All are in row-major order."""


def describe(spec: TensorSpec) -> dict[str, Any]:
    """An input or an output as the model's metadata lists it."""
    shape = [axis if isinstance(axis, int) else -1 for axis in spec.shape]
    return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": shape}


def check_parameters(name: str, parameters: Container[str]) -> None:
    for parameter in _UNSUPPORTED:
        if parameter in parameters:
            raise RequestError(f"{quoted(name)} has the parameter {parameter}, which this server lacks. Leave it out.")


def to_array(tensor: Tensor, spec: TensorSpec) -> Array:
    name, shape = tensor.name, list(tensor.shape)
    if tensor.datatype != (datatype := DATATYPES[spec.dtype]):
        raise RequestError(f"Input {name!r} has datatype {quoted(tensor.datatype)}; send it as {datatype}.")
    if len(shape) > _MAX_AXES:
        raise RequestError(f"Input {name!r} has {len(shape)} axes; the model takes {len(spec.shape)}.")
    _check_sizes(tensor.name, shape)
    if isinstance(tensor.content, bytes | memoryview):
        array = _from_bytes(tensor, tensor.content, shape, DTYPES[datatype])
    else:
        # As objects, because NumPy would otherwise parse strings, and round large integers to floats.
        values = np.array(tensor.content, object) if isinstance(tensor.content, list) else tensor.content
        array = converted(tensor, values.ravel())
        check_count(tensor, values.shape)
    try:
        # Triton has no tensors without axes, so its clients send a scalar with shape [1].
        return array.reshape(() if shape == [1] and not spec.shape else shape)
    except ValueError:
        raise RequestError(f"Input {name!r} has shape {shape}, which is too large for any tensor.") from None


def _check_sizes(name: str, shape: list[int]) -> None:
    if shape and min(shape) < 0:
        raise RequestError(f"Input {quoted(name)} has shape {shape}; give the real size of each axis.")


def _from_bytes(tensor: Tensor, content: bytes | memoryview, shape: list[int], dtype: np.dtype[Any]) -> Array:
    if len(content) != (needed := math.prod(shape) * dtype.itemsize):
        raise RequestError(
            f"Input {tensor.name!r} has {len(content)} bytes, but {tensor.datatype} of shape {shape} takes {needed}. "
            "Correct the shape or the data."
        )
    # Copied, since runtimes count on aligned, writable memory, and on booleans that are 0 or 1.
    return np.frombuffer(content, np.uint8 if dtype.kind == "b" else dtype).astype(dtype)


def converted(tensor: Tensor, values: Array) -> Array:
    """Returns some of a tensor's values in its datatype. Rounding to a narrower float is the only change allowed."""
    if values.dtype == (dtype := DTYPES[tensor.datatype]):
        return values
    if values.dtype == object and not set(map(type, values)) <= {bool, int, float}:
        raise not_numbers(tensor)
    try:
        with np.errstate(over="raise"):
            array = values.astype(dtype)
        if dtype.kind == "f" or np.array_equal(array, values):
            return array
    except (ArithmeticError, ValueError):
        pass
    raise RequestError(f"Input {quoted(tensor.name)} has values that do not fit {tensor.datatype}. Correct the data.")


def not_numbers(tensor: Tensor) -> RequestError:
    return RequestError(
        f"The data of input {quoted(tensor.name)} must be numbers, in one list or in lists of one length."
    )


def check_count(tensor: Tensor, found: tuple[int, ...]) -> None:
    """`found` is the shape of the values as they were sent: flat, or nested."""
    shape, is_nested = list(tensor.shape[: _MAX_AXES + 1]), len(found) > 1
    _check_sizes(tensor.name, shape)
    if math.prod(found) != math.prod(shape) or (is_nested and list(found) != shape):
        raise RequestError(
            f"Input {quoted(tensor.name)} has {' x '.join(map(str, found))} values, but its shape {shape} takes "
            f"{' x '.join(map(str, shape)) if is_nested and shape else math.prod(shape)}. "
            "Correct the shape or the data."
        )


def count_elements(tensor: Tensor) -> int:
    """Returns the number of texts or images in a tensor of BYTES."""
    if len(tensor.shape) > 2 or list(tensor.shape[1:]) not in ([], [1]) or min(tensor.shape, default=0) < 0:
        raise RequestError(f"Input {quoted(tensor.name)} has shape {list(tensor.shape[:8])}; give it [n] or [n, 1].")
    return math.prod(tensor.shape)


def to_elements(tensor: Tensor) -> list[bytes | str]:
    """Returns the elements of a tensor of BYTES: strings if they came as JSON, and else bytes."""
    content, count = tensor.content, count_elements(tensor)
    if isinstance(content, bytes | memoryview):
        elements: list[Any] = []
        end = 0
        while len(elements) < count and end + _LENGTH.size <= len(content):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(content, end)[0]
            elements.append(bytes(content[start:end]))
        if end != len(content):
            raise RequestError(
                f"The bytes of input {quoted(tensor.name)} are not {count} elements. "
                "Put the length of each before it, in 4 little-endian bytes."
            )
    else:
        elements = [each[0] if isinstance(each, list) and len(each) == 1 else each for each in content]
        if not all(isinstance(each, str | bytes) for each in elements):
            raise RequestError(f"The data of input {quoted(tensor.name)} must be strings.")
    check_count(tensor, (len(elements),))
    return elements


def datatype_of(array: Array) -> str:
    """An array of objects holds strings."""
    return _BY_DTYPE.get(array.dtype, BYTES)


def to_bytes(array: Array) -> bytes | memoryview:
    if array.dtype == object:
        return b"".join(_LENGTH.pack(len(each)) + each for each in map(str.encode, array.ravel()))
    return array.ravel().view(np.uint8).data
