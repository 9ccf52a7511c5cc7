"""Lays a state's tensors out in one block. A decoder has dozens, and a copy of each takes longer than its step."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from enginetune.device.tensor import dense_strides
from enginetune.runtime.cuda.array import GpuArray, PooledBlock

# An input this small may decide shapes, and a back end reads those on the host.
MOST_SHAPE_VALUES = 64
ALIGNMENT = 256  # That of an allocation, which kernels count on.

Form = tuple[tuple[int, ...], np.dtype[Any]]
"""A shape and a type."""


class Layout:
    """The offsets of tensors in one block. Only shapes and types decide them, so a step's outputs fit the next step."""

    def __init__(self, forms: Mapping[str, Form]) -> None:
        self.offsets: dict[str, int] = {}
        self.nbytes = 0
        for name, (shape, dtype) in forms.items():
            if (size := math.prod(shape)) > MOST_SHAPE_VALUES:
                self.offsets[name] = -(-self.nbytes // ALIGNMENT) * ALIGNMENT
                self.nbytes = self.offsets[name] + size * dtype.itemsize
        self._parts = [(name, at, *forms[name], dense_strides(*forms[name])) for name, at in self.offsets.items()]

    def start_of(self, arrays: Mapping[str, Any]) -> int | None:
        """Returns the address of the block that holds these arrays in this layout, if there is one."""
        block = getattr(arrays[self._parts[0][0]], "owner", None) if self._parts else None
        if not isinstance(block, PooledBlock):
            return None
        for name, offset, _, dtype, strides in self._parts:
            array = arrays[name]
            if type(array) is not GpuArray or array.owner is not block:
                return None
            if (array.pointer - block.pointer, array.dtype, array.strides) != (offset, dtype, strides):
                return None
        return block.pointer

    def empty(self) -> tuple[int, dict[str, GpuArray]]:
        """Returns the address of a new block, and the arrays in it."""
        block = GpuArray.empty((self.nbytes,), np.dtype(np.uint8))
        return block.pointer, {
            name: GpuArray(block.pointer + offset, shape, dtype, strides, block.owner)
            for name, offset, shape, dtype, strides in self._parts
        }
