"""The steps before and after a decoding loop. They load no runtime, so a process may have them without the engine."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from enginetune.api.errors import InvalidInputsError
from enginetune.api.pipeline import MEL_FILTERS_FILE, TOKENIZER_FILE, PipelineSettings
from enginetune.api.validation import suggestion
from enginetune.model.decoding import tensors
from enginetune.model.decoding.choice import Sampling
from enginetune.model.decoding.generation import Request
from enginetune.model.encoding.audio import AudioEncoder
from enginetune.model.encoding.prompts import PromptEncoder, TextStream, is_chat

_MOST_STOPS, _LONGEST_STOP = 16, 256
_COLDEST = 1e-5


@dataclass(frozen=True)
class Options:
    """What a caller asks of a generation. It is greedy unless one of the four for sampling is given."""

    max_new_tokens: int | None = None
    """None lets it go on to the model's last position."""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, kind, low, high, words in (
            ("max_new_tokens", Integral, 1, math.inf, "a whole number from 1"),
            ("temperature", Real, 0, 1e6, "a number from 0"),
            ("top_p", Real, 0, 1, "a number from 0 to 1"),
            ("top_k", Integral, 0, math.inf, "a whole number from 1, or 0 for all tokens"),
            ("seed", Integral, -math.inf, math.inf, "a whole number"),
        ):
            value = getattr(self, name)
            is_number = isinstance(value, kind) and not isinstance(value, bool)
            if value is not None and not (is_number and low <= value <= high):
                raise InvalidInputsError(f"{name} is {value!r:.40}. Give {words}.")
        stops = self.stops
        if len(stops) > _MOST_STOPS or not all(isinstance(s, str) and 0 < len(s) <= _LONGEST_STOP for s in stops):
            raise InvalidInputsError(f"stop takes up to {_MOST_STOPS} strings, of 1 to {_LONGEST_STOP} letters each.")

    @property
    def stops(self) -> list[Any]:
        return list(self.stop) if isinstance(self.stop, list | tuple) else [] if self.stop is None else [self.stop]


class DecodingPipeline:
    """Turns prompts or recordings into requests, and tokens into text. Any number of threads may use it."""

    def __init__(self, settings: PipelineSettings, folder: Path) -> None:
        assert settings.decoder
        self.kind, self.settings = settings.kind, settings.decoder
        self._prompts = PromptEncoder(self.settings, (folder / TOKENIZER_FILE).read_text(encoding="utf-8"))
        self.most_letters = self._prompts.most_letters
        self.audio = AudioEncoder(settings.audio, np.load(folder / MEL_FILTERS_FILE)) if settings.audio else None

    def request(self, prompt: Any, options: Options, shown: str = "The prompt") -> tuple[Request, TextStream]:
        """Returns the request for a text or a list of messages, and the stream that turns its answer into text."""
        settings, tokens = self.settings, self._prompts.encode(prompt, shown)
        start = settings.start or tokens
        most_new = min(options.max_new_tokens or settings.longest, settings.longest - len(start) + 1)
        source = {tensors.IDS: np.array([tokens], np.int64)} if settings.start else {}
        continued = () if settings.start or is_chat(prompt) else tokens
        text = TextStream(self._prompts.tokenizer, continued, options.stops, cleans_spaces=settings.cleans_spaces)
        return Request(start, int(most_new), source, self._sampling(options)), text

    def windows(self, recording: Any, language: str | None, shown: str = "The recording") -> Iterator[Request]:
        """Returns a request for each window of a recording. The file is read as they are taken."""
        assert self.audio
        start, languages = list(self.settings.start), self.settings.languages
        if language is not None and (languages or language != "en"):
            if not isinstance(language, str) or language not in languages:
                known = suggestion(str(language), list(languages) or ["en"])
                raise InvalidInputsError(f"The model knows no language of the code {str(language)[:40]!r}; {known}")
            start[1] = languages[language]
        most_new, windows = self.settings.longest - len(start), self.audio.windows(recording, shown)
        return (Request(start, most_new, {tensors.FEATURES: features}) for features in windows)

    def transcript(self, windows: Sequence[Sequence[int]]) -> str:
        """Returns the text of a recording, given the tokens of each of its windows."""
        # Whisper's tokens for languages, tasks and times all follow the one that ends a text.
        end = min(self.settings.rules.eos_token_id, default=math.inf)
        return str(self._prompts.tokenizer.decode([t for window in windows for t in window if t < end])).strip()

    def _sampling(self, options: Options) -> Sampling | None:
        rules, asked = self.settings.rules, (options.temperature, options.top_p, options.top_k, options.seed)
        temperature = rules.temperature if options.temperature is None else options.temperature
        if all(each is None for each in asked) or temperature < _COLDEST:
            return None
        return Sampling(
            float(temperature),
            rules.top_k if options.top_k is None else int(options.top_k),
            rules.top_p if options.top_p is None else float(options.top_p),
            None if options.seed is None else int(options.seed) % 2**64,
        )
