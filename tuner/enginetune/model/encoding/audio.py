"""Turns recordings into the log-mel spectrograms that Whisper listens to."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from enginetune.api.pipeline import AudioSettings
from enginetune.model.encoding.recordings import read_blocks
from enginetune.model.prepared import Array

# A long recording is cut at pauses. Overlapping windows would begin inside a word, after which Whisper often skips
# whole sentences, and their texts can be joined at the wrong place.
_SHORTEST_SHARE, _PAUSE_SECONDS = 2 / 3, 0.4
# Whisper makes words up for a window in which nothing is louder than the rounding of 16 bits.
_INAUDIBLE = 2**-14
# Whisper was trained on the 8 powers of ten below a window's loudest value, scaled to about -1 to 1.
_DECADES, _SILENCE = 8, 1e-10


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
        for block in read_blocks(recording, self._settings.rate, shown):
            held = np.concatenate([held, block]) if len(held) else block
            while len(held) > size:
                yield held[: (cut := self._pause(held[:size]))]
                held = held[cut:]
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
