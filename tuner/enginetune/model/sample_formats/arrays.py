"""Reads samples that are arrays. Nothing is unpickled, and sizes are checked before anything is allocated."""

import math
import random
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, TypeVar

import numpy as np
import onnx
import safetensors
from google.protobuf.message import DecodeError
from numpy.lib import format as npy

from enginetune.api.errors import InvalidSamplesError
from enginetune.api.messages import spec_field
from enginetune.model.inputs.samples import MOST_SAMPLES
from enginetune.model.loading.fetch import not_found
from enginetune.model.loading.recognize import recognize
from enginetune.model.prepared import Array, Arrays
from enginetune.model.sample_formats.spool import Spool, check_size
from enginetune.model.sources import Source

T = TypeVar("T")

_FORMATS = (
    "Samples are a .txt, .jsonl, .csv, .npz, .npy or .safetensors file, or a folder of images, of WAV or FLAC "
    "files, of .npz files or of test_data_set_N/input_N.pb files"
)
_PICKLED = "pickled data, which can run code and is never loaded. Save plain arrays of one shape with numpy.savez"
_SUFFIXES = (".npz", ".npy", ".safetensors")
_CHUNK_BYTES = 2**22
_SAMPLES_FIELD = spec_field("inputs.samples.uri")


def read_sample_files(source: Source, names: list[str], field: str = _SAMPLES_FIELD) -> Arrays | list[Arrays]:
    """Returns one array of all samples for each input, or a list of whole calls. `names` are the model's inputs."""
    shown = source.show(source.path)
    try:
        with Spool(shown) as spool:
            if file := source.get(source.path):
                return _read_arrays(file, shown, spool)
            calls: list[Arrays] = []
            for path in evenly([path for path in visible_files(source) if path.suffix in _SUFFIXES]):
                calls.append(_read_arrays(source.get(path) or Path(path), shown := source.show(path), spool))
        return calls or _read_test_data(source, names, field)
    except (ValueError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error, DecodeError) as error:
        cause = str(error)
    except safetensors.SafetensorError as error:
        cause = str(error)
    raise InvalidSamplesError(f"The samples {shown} are cut off or damaged: {cause[:200]}. Save or copy them again.")


def visible_files(source: Source) -> list[PurePosixPath]:
    """Lists a folder's files, without the hidden ones that file managers leave. A single file gives none."""
    paths = source.files(source.path)
    return [
        p for p in paths if not any(part.startswith((".", "__MACOSX")) for part in p.relative_to(source.path).parts)
    ]


def evenly(items: list[T]) -> list[T]:
    """Picks as many items as are used, from all over the list, since it may be sorted by class."""
    return [items[index] for index in sorted(shuffled(len(items))[:MOST_SAMPLES])]


def shuffled(count: int) -> list[int]:
    """Returns the indices of a list in a random order that is always the same."""
    return random.Random(0).sample(range(count), count)


def _read_arrays(file: Path, shown: str, spool: Spool) -> Arrays:
    check_size(file.stat().st_size, shown)
    with file.open("rb") as stream:
        start = stream.read(9)
        if start.startswith(npy.MAGIC_PREFIX):
            return {"arr_0": _read_npy(stream, file.stat().st_size, shown, spool)}
    if start.startswith(b"PK"):
        return _read_npz(file, shown, spool)
    if start[4:] == b"\0\0\0\0{":
        return _read_safetensors(file, spool)
    if re.match(rb"\x80[\x02-\x05]", start):
        raise InvalidSamplesError(f"{shown} holds {_PICKLED}.")
    what, fix = recognize(file) or ("of an unknown format", "Check " + spec_field("inputs.samples.uri"))
    raise InvalidSamplesError(f"{shown} is {what}. " + fix + f". {_FORMATS}.")


def _read_npz(file: Path, shown: str, spool: Spool) -> Arrays:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        check_size(sum(member.file_size for member in archive.infolist()), shown)
        if any(name.endswith(".pkl") for name in archive.namelist()):
            raise InvalidSamplesError(f"{shown} is a PyTorch file and holds {_PICKLED}.")
        for member in archive.infolist():
            if not member.filename.endswith(".npy") or member.flag_bits & 1:
                raise InvalidSamplesError(f"{shown} is a ZIP archive of other files. {_FORMATS}.")
            with archive.open(member) as stream:
                arrays[member.filename.removesuffix(".npy")] = _read_npy(stream, member.file_size, shown, spool)
    return arrays


def _read_npy(stream: IO[bytes], size: int, shown: str, spool: Spool) -> Array:
    stream.seek(0)
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    if dtype.hasobject:
        raise InvalidSamplesError(f"{shown} holds {_PICKLED}.")
    if (needed := math.prod(shape) * dtype.itemsize) > size - stream.tell():
        raise ValueError(f"an array of the shape {list(shape)} cannot fit in {size:,} bytes")
    chunks = (stream.read(min(_CHUNK_BYTES, needed - start)) for start in range(0, needed, _CHUNK_BYTES))
    return spool.array(chunks, dtype, shape, "F" if is_fortran else "C")


def _read_safetensors(file: Path, spool: Spool) -> Arrays:
    def part(name: str, rows: slice | None) -> Array:
        # The library maps the file, so what it has read takes memory until it is closed.
        with safetensors.safe_open(file, "numpy") as opened:
            array: Array = opened.get_slice(name)[rows] if rows else opened.get_tensor(name)
        return array.astype(np.float32) if array.dtype.kind == "V" else array

    def chunks(name: str, count: int, step: int) -> Iterator[bytes]:
        return (part(name, slice(start, min(start + step, count))).tobytes() for start in range(0, count, step))

    with safetensors.safe_open(file, "numpy") as opened:
        shapes = {name: tuple(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118
    arrays = {}
    for name, shape in shapes.items():
        if not (shape and math.prod(shape)):
            arrays[name] = part(name, None)
            continue
        first = part(name, slice(0, 1))
        arrays[name] = spool.array(chunks(name, shape[0], _CHUNK_BYTES // first.nbytes + 1), first.dtype, shape)
    return arrays


def _read_test_data(source: Source, names: list[str], field: str) -> list[Arrays]:
    if not (files := source.files(source.path)):
        raise not_found(source, field)
    calls: dict[PurePosixPath, Arrays] = defaultdict(dict)
    total = 0
    used = set(evenly(sorted({path.parent for path in files if path.suffix == ".pb"})))
    for path in (path for path in files if path.parent in used):
        if (match := re.fullmatch(r"input_(\d+)\.pb", path.name)) and (file := source.get(path)):
            total += file.stat().st_size
            check_size(total, source.show(source.path))
            tensor = onnx.TensorProto.FromString(file.read_bytes())
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                raise InvalidSamplesError(f"{source.show(path)} refers to another file. Save it with its data inside.")
            # Many of these files have no name, or an old one, and count by their place.
            by_place = tensor.name not in names and int(match[1]) < len(names)
            name = names[int(match[1])] if by_place else tensor.name or path.stem
            calls[path.parent][name] = onnx.numpy_helper.to_array(tensor)
    if not calls:
        raise InvalidSamplesError(f"{source.show(source.path)} is a folder without samples. {_FORMATS}.")
    return list(calls.values())
