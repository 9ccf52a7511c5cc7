"""Gathers a model's large tensors, wherever they were, in one file beside it.

What remains is small, so that copying or inferring shapes costs the same whatever the size of the weights.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import BinaryIO

import onnx
from google.protobuf.message import Message
from onnx import TensorProto

from enginetune.api.errors import InvalidModelError
from enginetune.api.units import format_bytes
from enginetune.model import limits
from enginetune.model.loading.fetch import ModelFile
from enginetune.model.loading.recognize import recognize
from enginetune.store.objects import bytes_digest, file_digest

WEIGHTS_FILE = "weights.bin"

# Runtimes read shapes and axes from small tensors while they load a graph, and cannot from an external file.
_INLINE_BYTES = 64 * 2**10
_ALIGNMENT = 4096
_PACKED_TYPE = re.compile(r"(?:U?INT|FLOAT)([246])(?!\d)")


@dataclass(frozen=True)
class _Extent:
    file: Path
    offset: int
    length: int

    def chunks(self) -> Iterator[bytes]:
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            for start in range(0, self.length, 2**24):
                yield stream.read(min(2**24, self.length - start))


def tensors(message: Message) -> Iterator[TensorProto]:
    """Yields every tensor in a model: initializers, attributes, sparse tensors, subgraphs and functions."""
    if isinstance(message, TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for child in [value] if isinstance(value, Message) else value:
                    yield from tensors(child)


def tensor_bytes(tensor: TensorProto) -> int:
    try:
        name, dtype = (
            TensorProto.DataType.Name(tensor.data_type),
            onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type),
        )
    except (KeyError, ValueError):
        return 0
    packed = _PACKED_TYPE.match(name)
    return (math.prod(tensor.dims) * (int(packed[1]) if packed else 8 * dtype.itemsize) + 7) // 8


def gather_weights(file: ModelFile, folder: Path) -> tuple[onnx.ModelProto, str]:
    """Returns the model with its large tensors in `folder`, and a digest of the original and its weight files."""
    model = file.parse()
    external = [tensor for tensor in tensors(model) if tensor.data_location == TensorProto.EXTERNAL]
    if (total := sum(map(tensor_bytes, external))) > limits.MAX_WEIGHT_BYTES:
        raise InvalidModelError(
            f"{file.shown} has {format_bytes(total)} of weights, and the limit is "
            f"{format_bytes(limits.MAX_WEIGHT_BYTES)}. Tune a smaller model, or its parts one by one."
        )
    locations = sorted({_location(tensor, file) for tensor in external})
    files = {location: _weight_file(location, file) for location in locations}
    extents = [_extent(tensor, files[_location(tensor, file)], file) for tensor in external]

    with (folder / WEIGHTS_FILE).open("wb") as weights:
        for tensor in model.graph.initializer:
            if tensor.HasField("raw_data") and tensor_bytes(tensor) >= _INLINE_BYTES:
                _move(tensor, [tensor.raw_data], weights)
        for tensor, extent in zip(external, extents, strict=True):
            if extent.length >= _INLINE_BYTES:
                _move(tensor, extent.chunks(), weights)
            else:
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
                tensor.raw_data = b"".join(extent.chunks())
        if not weights.tell():
            (folder / WEIGHTS_FILE).unlink()

    digests = [file.digest, *map(file_digest, files.values())]
    digest = bytes_digest("\n".join(digests).encode()) if files else file.digest
    # Protobuf keeps the memory of a cleared field until the whole message goes.
    return onnx.ModelProto.FromString(model.SerializeToString()), digest


def _move(tensor: TensorProto, chunks: Iterable[bytes], weights: BinaryIO) -> None:
    weights.write(bytes(-weights.tell() % _ALIGNMENT))
    offset = weights.tell()
    weights.writelines(chunks)
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", WEIGHTS_FILE), ("offset", offset), ("length", weights.tell() - offset)):
        tensor.external_data.add(key=key, value=str(value))


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: str(entry.value) for entry in tensor.external_data}


def _location(tensor: TensorProto, model: ModelFile) -> PurePosixPath:
    written = _entries(tensor).get("location", "")
    # Read as a Windows path, which takes both kinds of slash, since models are exported there too.
    path = PureWindowsPath(written)
    if path.anchor or ".." in path.parts or not path.parts or not written.isprintable():
        raise InvalidModelError(
            f"{model.shown} keeps the weight {tensor.name!r} in {written!r}, which is outside the model's folder. "
            "Export it again with its weight files beside it."
        )
    return PurePosixPath(*path.parts)


def _weight_file(location: PurePosixPath, model: ModelFile) -> Path:
    if file := model.beside(location):
        return file
    raise InvalidModelError(
        f"{model.shown} keeps its weights in the file {location}, which is missing. "
        f"Put it beside the model, at {model.source.show(model.path.parent / location)}."
    )


def _extent(tensor: TensorProto, file: Path, model: ModelFile) -> _Extent:
    offset = _entries(tensor).get("offset") or "0"
    length, size = tensor_bytes(tensor), file.stat().st_size
    if not offset.isdecimal() or length < 0:
        raise InvalidModelError(f"{model.shown} has no valid place for the weight {tensor.name!r}. Export it again.")
    if int(offset) + length > size:
        what, fix = recognize(file) or (f"cut off at {size:,} bytes", "Download or copy it again")
        shown = model.source.show(model.path.parent / _location(tensor, model))
        raise InvalidModelError(f"The weight file {shown} is {what}, and lacks the weight {tensor.name!r}. {fix}.")
    return _Extent(file, int(offset), length)
