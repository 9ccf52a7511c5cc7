"""Keeps large samples in temporary files, so that only the rows that are used take memory."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from enginetune.api.errors import InvalidSamplesError
from enginetune.api.units import format_bytes
from enginetune.model import limits
from enginetune.model.prepared import Array

_MOST_IN_MEMORY = 16 * 2**20
# Many arrays share a file, since each mapping holds a descriptor.
_FILE_BYTES = 256 * 2**20
_ALIGNMENT = 64


class Spool:
    """Makes arrays from their bytes. The first few stay in memory, and the others are mapped from files."""

    def __init__(self, shown: str) -> None:
        self._shown, self._size = shown, 0
        self._map: mmap.mmap | None = None
        self._descriptor, self._offset = -1, 0

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *_: object) -> None:
        self._close_file()

    def array(
        self, chunks: Iterable[bytes], dtype: np.dtype[Any], shape: tuple[int, ...], order: Literal["C", "F"] = "C"
    ) -> Array:
        size = math.prod(shape) * dtype.itemsize
        self._size += size
        check_size(self._size, self._shown)
        if self._size <= _MOST_IN_MEMORY or not size:
            return np.ndarray(shape, dtype, bytearray().join(chunks), order=order)
        if self._map is None or self._offset + size > len(self._map):
            self._open_file(max(size, _FILE_BYTES))
        with open(self._descriptor, "wb", closefd=False) as file:
            file.seek(start := self._offset)
            file.writelines(chunks)
            if file.tell() < start + size:
                raise EOFError("an array ends early")
        self._offset += size + -size % _ALIGNMENT
        return np.ndarray(shape, dtype, self._map, start, order=order)

    def _open_file(self, size: int) -> None:
        self._close_file()
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            self._descriptor, self._offset = os.dup(file.fileno()), 0
        self._map = mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ)
        self._map.madvise(mmap.MADV_RANDOM)

    def _close_file(self) -> None:
        if self._map is not None:
            os.close(self._descriptor)
            self._map = None


def check_size(size: int, shown: str) -> None:
    if size > limits.MAX_SAMPLE_BYTES:
        raise InvalidSamplesError(
            f"The samples {shown} unpack to {format_bytes(size)}, and the limit is "
            f"{format_bytes(limits.MAX_SAMPLE_BYTES)}. A few hundred samples are enough."
        )
