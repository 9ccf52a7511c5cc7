"""The calls and replies between a front and the runner.

They are plain tuples, many to a frame, because the runner has only microseconds for each.
"""

import io
import pickle
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from enginetune.api.signature import TensorSpec
from enginetune.model.decoding.generation import Event, Request
from enginetune.model.prepared import Arrays
from enginetune.serve.errors import RequestError

Packed: TypeAlias = list[tuple[tuple[int, ...], Any]]
"""The shape and the bytes of each array. Both sides know the names and the types."""
Call: TypeAlias = tuple[int, Packed, int, tuple[str, ...], int, int, bool]
"""Its number, inputs, rows (0 if they are not independent), the outputs that it wants, the bytes of its inputs, those
expected of its outputs, and whether it is suspected of a crash. A number by itself withdraws that call."""
Reply: TypeAlias = tuple[int, float, int, int, Packed | RequestError]
"""The call's number, the monotonic time at which it began to run, the first row and the number of rows that this reply
is for, and their outputs."""


class Generate(NamedTuple):
    """Asks for a generation. Its number withdraws it, as that of a call does."""

    number: int
    request: Request


class Generated(NamedTuple):
    """One event of a generation."""

    number: int
    event: Event


LENGTH = struct.Struct("<Q")


class Packer:
    """Packs and unpacks the inputs or the outputs of one engine."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self.types = {spec.name: np.dtype(spec.dtype) for spec in specs}

    def pack(self, arrays: Mapping[str, Any], names: Iterable[str]) -> Packed:
        types = self.types
        return [(arrays[n].shape, pickle.PickleBuffer(np.ascontiguousarray(arrays[n], types[n]).data)) for n in names]

    def unpack(self, packed: Packed, names: Iterable[str]) -> Arrays:
        types = self.types
        return {n: np.ndarray(shape, types[n], content) for n, (shape, content) in zip(names, packed, strict=False)}


def frame(messages: Sequence[object]) -> memoryview:
    file = io.BytesIO()
    file.seek(LENGTH.size)
    pickle.dump(messages, file, protocol=5)
    content = file.getbuffer()
    LENGTH.pack_into(content, 0, len(content))
    return content


class FrameReader:
    """Gathers the frames of one stream."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Any]:
        """Returns the messages of the frames that are whole now."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= LENGTH.size and len(buffer) >= (end := LENGTH.unpack_from(buffer)[0]):
            messages += pickle.loads(memoryview(buffer)[LENGTH.size : end])
            del buffer[:end]
        return messages
