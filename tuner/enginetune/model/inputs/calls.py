"""Makes, pads and crops calls without samples. An engine holds no samples, since they may be private."""

from collections.abc import Mapping, Sequence

import numpy as np

from enginetune.api.signature import Signature, Size, TensorSpec
from enginetune.model.inputs.axes import shape_at
from enginetune.model.prepared import Arrays


def usual_size(signature: Signature, rows: int) -> Size:
    return Size(rows=rows, dims={axis: tuned.opt for axis, tuned in signature.dims.items()})


def ones(signature: Signature, size: Size, index_limits: Mapping[str, int]) -> Arrays:
    """Returns ones for each input that the job did not fix.

    One is a valid token, mask and length, and suits roots and divisions.
    """
    sizes = size.dims | {signature.batch_dim or "": size.rows}
    return {
        spec.name: np.full(shape_at(spec, sizes), one_for(spec.name, index_limits), spec.dtype)
        for spec in signature.inputs
        if spec.name not in signature.values
    }


def one_for(name: str, index_limits: Mapping[str, int]) -> int:
    """Returns 1, or 0 for an input that indexes a table of one row."""
    return int(index_limits.get(name) != 1)


def pad_axis(arrays: Arrays, specs: Sequence[TensorSpec], axis: str, size: int, values: Mapping[str, int]) -> Arrays:
    """Pads an axis at its end to `size`. `values` has the value to pad each input with."""
    result = dict(arrays)
    for spec in (spec for spec in specs if axis in spec.shape):
        array = arrays[spec.name]
        shape = [size if name == axis else own for name, own in zip(spec.shape, array.shape, strict=True)]
        result[spec.name] = np.full_like(array, values[spec.name], order="C", shape=shape)
        result[spec.name][tuple(map(slice, array.shape))] = array
    return result


def crop(arrays: Arrays, specs: Sequence[TensorSpec], sizes: Mapping[str, int]) -> Arrays:
    return {s.name: arrays[s.name][tuple(slice(sizes.get(str(axis))) for axis in s.shape)] for s in specs}


def resized(
    arrays: Arrays, specs: Sequence[TensorSpec], sizes: Mapping[str, int], pointers: Mapping[str, tuple[str, int]]
) -> Arrays:
    """Crops or repeats a call to these sizes. `pointers` are as in Sweep, and stay on their axis."""
    before = {axis: size for spec in specs for axis, size in zip(spec.shape, arrays[spec.name].shape, strict=True)}
    result = crop(arrays, specs, sizes)
    for spec in specs:
        array = result[spec.name]
        for index, axis in enumerate(spec.shape):
            if (size := sizes.get(str(axis), 0)) > array.shape[index]:
                array = array.take(range(size), index, mode="wrap")
        if spec.name in pointers:
            name, less = pointers[spec.name]
            array = np.where(array == before[name], sizes[name], np.minimum(array, max(sizes[name] - less, 0)))
        result[spec.name] = np.asarray(array, spec.dtype, order="C")
    return result


def starts_with_content(arrays: Arrays, empty_values: Mapping[str, int]) -> bool:
    """True if no row is empty or padded on the left. A softmax that sees no content spreads over the padding too."""
    firsts = (
        (arrays[name][..., :1] if arrays[name].ndim > 1 else arrays[name], empty)
        for name, empty in empty_values.items()
    )
    return all((first != empty).all() for first, empty in firsts)
