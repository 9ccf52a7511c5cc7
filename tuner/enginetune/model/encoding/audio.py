"""Turns recordings into the log-mel spectrograms that Whisper listens to."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from enginetune.api.errors import InvalidInputsError
from enginetune.api.pipeline import AudioSettings
from enginetune.model.prepared import Array

SUFFIXES = (".wav", ".flac")
# A long recording is cut at pauses. Overlapping windows would begin inside a word, after which Whisper often skips
# whole sentences, and their texts can be joined at the wrong place.
_SHORTEST_SHARE, _PAUSE_SECONDS = 2 / 3, 0.4
# Whisper makes words up for a window in which nothing is louder than the rounding of 16 bits.
_INAUDIBLE = 2**-14
_BLOCK = 2**16
_LOWEST_RATE = 1000
_HEADER = 28
# A program that writes to a pipe cannot go back to the header, and states about 2 or 4 GiB. Others miscount a little.
_UNKNOWN_SIZE, _MISCOUNT = 0x7FF00000, 256
# Whisper was trained on the 8 powers of ten below a window's loudest value, scaled to about -1 to 1.
_DECADES, _SILENCE = 8, 1e-10


def _refuse_if_cut(header: bytes, size: int, shown: str) -> None:
    """libsndfile reads a WAV file as far as it goes, which would give half a transcript as if it were whole."""
    is_large = header.startswith(b"RF64")
    stated = 8 + int.from_bytes(header[20:28] if is_large else header[4:8], "little")
    is_known = stated < 2**62 if is_large else header.startswith(b"RIFF") and stated < _UNKNOWN_SIZE
    if is_known and size + _MISCOUNT < stated:
        raise InvalidInputsError(f"{shown} is cut off: it has {size:,} of its {stated:,} bytes. Give the whole file.")


class AudioEncoder:
    """Reads recordings a window at a time, so that the memory does not grow with their length."""

    def __init__(self, settings: AudioSettings, mel_filters: Array) -> None:
        self._settings, self._filters = settings, mel_filters
        self._taper = np.hanning(settings.frame + 1)[:-1].astype(np.float32)

    def windows(self, recording: Any, shown: str) -> Iterator[Array]:
        """Yields the features [1, bins, frames] for each audible part of a path, a file's bytes or an array."""
        return (self.features(part) for part in self.parts(recording, shown) if np.abs(part).max() > _INAUDIBLE)

    def parts(self, recording: Any, shown: str) -> Iterator[Array]:
        """Yields all samples of a recording, in parts that each fit a window."""
        size, held = self._settings.window, np.zeros(0, np.float32)
        for block in self._blocks(recording, shown):
            if not np.isfinite(block).all():
                raise InvalidInputsError(f"{shown} holds NaN or infinity. Record or convert it again.")
            held = np.concatenate([held, block]) if len(held) else block
            while len(held) > size:
                yield held[: (cut := self._pause(held[:size]))]
                held = held[cut:]
        if not len(held):
            raise InvalidInputsError(f"{shown} is empty. Give a recording with some sound.")
        yield held

    def _pause(self, window: Array) -> int:
        """Returns the middle of the quietest moment near a window's end. Of equally quiet ones the last counts."""
        first, span = int(_SHORTEST_SHARE * len(window)), int(_PAUSE_SECONDS * self._settings.rate)
        energy = np.cumsum(np.square(window[first:], dtype=np.float64))
        return len(window) - span // 2 - int((energy[span:] - energy[:-span])[::-1].argmin())

    def features(self, samples: Array) -> Array:
        settings = self._settings
        padded = np.pad(np.pad(samples, (0, settings.window - len(samples))), settings.frame // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, settings.frame)[:: settings.hop][:-1]
        power = np.abs(np.fft.rfft(frames * self._taper)) ** 2
        levels = np.log10(np.maximum(self._filters.T @ power.T, _SILENCE))
        scaled: Array = (np.maximum(levels, levels.max() - _DECADES) + 4) / 4
        return scaled.astype(np.float32)[None]

    def _blocks(self, recording: Any, shown: str) -> Iterable[Array]:
        if isinstance(recording, bytes | bytearray | memoryview):
            _refuse_if_cut(bytes(recording[:_HEADER]), memoryview(recording).nbytes, shown)
            return self._decoded(io.BytesIO(recording), shown)
        if isinstance(recording, str | os.PathLike):
            if not os.path.isfile(recording):  # noqa: PTH113, which raises for a name that is too long.
                raise InvalidInputsError(f"{shown} does not exist: {os.fspath(recording)!s:.200}. Check the path.")
            with suppress(OSError), Path(recording).open("rb") as file:  # Decoding says why it cannot be read.
                _refuse_if_cut(file.read(_HEADER), os.fstat(file.fileno()).st_size, shown)
            return self._decoded(os.fsencode(recording), shown)
        return [self._mono(recording, shown)]

    def _decoded(self, file: bytes | io.BytesIO, shown: str) -> Iterator[Array]:
        import soundfile
        import soxr

        try:
            with soundfile.SoundFile(file) as sound:
                if sound.samplerate < _LOWEST_RATE:
                    raise InvalidInputsError(f"{shown} has a rate of {sound.samplerate} Hz, which holds no speech.")
                resampler = soxr.ResampleStream(sound.samplerate, self._settings.rate, 1)
                while len(block := sound.read(max(_BLOCK // sound.channels, 1), "float32", always_2d=True)):
                    yield resampler.resample_chunk(block.mean(1))
                yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
        except soundfile.LibsndfileError as error:
            raise InvalidInputsError(
                f"{shown} cannot be read: {error.error_string.rstrip('.')}. Give a whole WAV or FLAC file."
            ) from None

    def _mono(self, recording: Any, shown: str) -> Array:
        """Returns an array's samples from -1 to 1. Its channels may be on either axis."""
        try:
            samples = np.asarray(recording)
        except (TypeError, ValueError, RuntimeError):
            samples = np.asarray(None)
        if samples.ndim not in (1, 2) or not (samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32)):
            raise InvalidInputsError(
                f"{shown} is no recording. Give a path, the bytes of a file, or an array of floats or of int16 at "
                f"{self._settings.rate} Hz."
            )
        scale = 1 if samples.dtype.kind == "f" else -np.iinfo(samples.dtype).min
        mono = samples.mean(int(np.argmin(samples.shape))) if samples.ndim == 2 and samples.size else samples.ravel()
        return np.asarray(mono / scale, np.float32)
