"""Pads a call's named axes at their ends, and crops its answer back."""

from collections.abc import Mapping, Sequence

import numpy as np

from enginetune.api.signature import TensorSpec
from enginetune.model.prepared import Arrays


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


def starts_with_content(arrays: Arrays, empty_values: Mapping[str, int]) -> bool:
    """True if no row is empty or padded on the left. A softmax that sees no content spreads over the padding too."""
    firsts = (
        (arrays[name][..., :1] if arrays[name].ndim > 1 else arrays[name], empty)
        for name, empty in empty_values.items()
    )
    return all((first != empty).all() for first, empty in firsts)
