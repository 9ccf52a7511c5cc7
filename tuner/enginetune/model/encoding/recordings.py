"""Decodes recordings to one channel at a model's rate."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from enginetune.api.errors import InvalidInputsError
from enginetune.model.prepared import Array

SUFFIXES = (".wav", ".flac")
_BLOCK = 2**16
_LOWEST_RATE = 1000
_HEADER = 28
# A program that writes to a pipe cannot go back to the header, and states about 2 or 4 GiB. Others miscount a little.
_UNKNOWN_SIZE, _MISCOUNT = 0x7FF00000, 256


def read_blocks(recording: Any, rate: int, shown: str) -> Iterator[Array]:
    """Yields the samples of a path, a file's bytes or an array, a block at a time."""
    count = 0
    for block in _blocks(recording, rate, shown):
        if not np.isfinite(block).all():
            raise InvalidInputsError(f"{shown} holds NaN or infinity. Record or convert it again.")
        count += len(block)
        yield block
    if not count:
        raise InvalidInputsError(f"{shown} is empty. Give a recording with some sound.")


def _refuse_if_cut(header: bytes, size: int, shown: str) -> None:
    """libsndfile reads a WAV file as far as it goes, which would give half a transcript as if it were whole."""
    is_large = header.startswith(b"RF64")
    stated = 8 + int.from_bytes(header[20:28] if is_large else header[4:8], "little")
    is_known = stated < 2**62 if is_large else header.startswith(b"RIFF") and stated < _UNKNOWN_SIZE
    if is_known and size + _MISCOUNT < stated:
        raise InvalidInputsError(f"{shown} is cut off: it has {size:,} of its {stated:,} bytes. Give the whole file.")


def _blocks(recording: Any, rate: int, shown: str) -> Iterable[Array]:
    if isinstance(recording, bytes | bytearray | memoryview):
        _refuse_if_cut(bytes(recording[:_HEADER]), memoryview(recording).nbytes, shown)
        return _decoded(io.BytesIO(recording), rate, shown)
    if isinstance(recording, str | os.PathLike):
        if not os.path.isfile(recording):  # noqa: PTH113, which raises for a name that is too long.
            raise InvalidInputsError(f"{shown} does not exist: {os.fspath(recording)!s:.200}. Check the path.")
        with suppress(OSError), Path(recording).open("rb") as file:  # Decoding says why it cannot be read.
            _refuse_if_cut(file.read(_HEADER), os.fstat(file.fileno()).st_size, shown)
        return _decoded(os.fsencode(recording), rate, shown)
    return [_mono(recording, rate, shown)]


def _decoded(file: bytes | io.BytesIO, rate: int, shown: str) -> Iterator[Array]:
    import soundfile
    import soxr

    try:
        with soundfile.SoundFile(file) as sound:
            if sound.samplerate < _LOWEST_RATE:
                raise InvalidInputsError(f"{shown} has a rate of {sound.samplerate} Hz, which holds no speech.")
            resampler = soxr.ResampleStream(sound.samplerate, rate, 1)
            while len(block := sound.read(max(_BLOCK // sound.channels, 1), "float32", always_2d=True)):
                yield resampler.resample_chunk(block.mean(1))
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
    except soundfile.LibsndfileError as error:
        raise InvalidInputsError(
            f"{shown} cannot be read: {error.error_string.rstrip('.')}. Give a whole WAV or FLAC file."
        ) from None


def _mono(recording: Any, rate: int, shown: str) -> Array:
    """Returns an array's samples from -1 to 1. Its channels may be on either axis."""
    try:
        samples = np.asarray(recording)
    except (TypeError, ValueError, RuntimeError):
        samples = np.asarray(None)
    if samples.ndim not in (1, 2) or not (samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32)):
        raise InvalidInputsError(
            f"{shown} is no recording. Give a path, the bytes of a file, or an array of floats or of int16 at "
            f"{rate} Hz."
        )
    scale = 1 if samples.dtype.kind == "f" else -np.iinfo(samples.dtype).min
    mono = samples.mean(int(np.argmin(samples.shape))) if samples.ndim == 2 and samples.size else samples.ravel()
    return np.asarray(mono / scale, np.float32)
