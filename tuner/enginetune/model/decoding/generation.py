"""A request for new tokens, and the row of a running batch that answers it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from enginetune.api.errors import CallFailedError
from enginetune.api.pipeline import DecoderSettings
from enginetune.model.decoding.choice import Sampling, Scores, TokenChooser
from enginetune.model.prepared import Arrays

Ending: TypeAlias = Literal["stop", "length"]
Event: TypeAlias = int | Ending | Exception
"""A new token, or how a generation has ended."""


@dataclass(frozen=True)
class Request:
    """A checked request, in tokens."""

    prompt: Sequence[int | None]
    """None stands for the language, which the model chooses. The first token is never None."""
    most_new: int
    source: Arrays = field(default_factory=dict)
    sampling: Sampling | None = None


class Generation:
    """Tells `emit` of each new token, and then once of its end."""

    def __init__(self, request: Request, settings: DecoderSettings, emit: Callable[[Event], object]) -> None:
        self._request, self._settings, self._emit = request, settings, emit
        self._start = list(request.prompt)
        self._chooser: TokenChooser | None = None
        self.source, self.longest = request.source, len(request.prompt) + request.most_new - 1
        self.prompt = self._known(0)

    def advance(self, logits: Scores) -> Sequence[int]:
        if not math.isfinite(logits.max()):
            self.fail(CallFailedError("The model's scores for the next token are not finite. Check the prompt."))
            return ()
        if None in self._start:
            place, languages = self._start.index(None), list(self._settings.languages.values())
            self._start[place] = languages[np.asarray(logits)[languages].argmax()]
            return self._known(place)
        return self._next(logits)

    def fail(self, error: Exception) -> None:
        self._emit(error)

    def _next(self, logits: Scores) -> Sequence[int]:
        request, rules = self._request, self._settings.rules
        self._chooser = self._chooser or TokenChooser(rules, self._known(0), request.most_new, request.sampling)
        self._emit(token := self._chooser.choose(logits))
        if token in rules.eos_token_id:
            self._emit("stop")
        elif self._chooser.count == request.most_new:
            self._emit("length")
        else:
            return [token]
        return ()

    def _known(self, first: int) -> list[int]:
        """Returns the prompt from this place up to the next token that the model has to choose."""
        tokens = [*self._start[first:], None]
        return [token for token in tokens[: tokens.index(None)] if token is not None]
