"""Runs the exported original: whole generations, and single calls on the caches that it has made."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from enginetune.api.pipeline import DecoderSettings
from enginetune.api.signature import TensorSpec
from enginetune.model.decoding import tensors
from enginetune.model.decoding.batch import Decoder
from enginetune.model.decoding.choice import Sampling
from enginetune.model.decoding.generation import Event, Generation, Request
from enginetune.model.decoding.traces import Script, Trace, record, replay
from enginetune.model.prepared import Array, Arrays, Example

Run = Callable[[Arrays], Arrays]

ROUNDING = 2e-3
"""The most that scores may differ between two runs in fp32, relative to their spread."""
_NEW_TOKENS, _FEWEST_NEW = 32, 8
_LAST_STEPS = 6


@dataclass
class _Steps:
    run_once: Run
    feeds: Mapping[str, str]
    state: Arrays

    def run(self, inputs: Mapping[str, Any]) -> Arrays:
        answer = self.run_once({**self.state, **inputs})
        self.state = self.state | {name: answer[source] for name, source in self.feeds.items()}
        return answer

    def scores(self, inputs: Mapping[str, Any], meanwhile: Callable[[], object]) -> Sequence[Array]:
        meanwhile()
        return list(self.run(inputs)[tensors.LOGITS])


class Original:
    """The decoder and the encoder, as they were exported."""

    def __init__(self, inputs: Sequence[TensorSpec], run: Run, encode: Run | None, rows: int, tokens: int) -> None:
        self._run, self._feeds = run, tensors.state_feeds(inputs)
        decoder = Decoder(inputs, lambda state: nullcontext(self._steps(state)), encode, rows, tokens, joins=False)
        self._decoder = decoder

    def finds_rows_may_join(self, source: Arrays, tokens: Sequence[int]) -> bool:
        """Tells whether padding leaves the scores alone. It does not where positions count from the cache's length."""
        pieces = [_tiled(tokens, 2), *([token] for token in _tiled(tokens, 2))]
        shorter = {name: array[:, :1] if name == tensors.IDS else array for name, array in source.items()}
        alone = record(self._decoder, [Script(shorter, pieces), Script(source, [_tiled(tokens, 7), *pieces[1:]])])
        joining = replace(self._decoder, joins=True, most_rows=2, most_tokens=max(self._decoder.most_tokens, 9))
        if all(own.errors(other).max() <= ROUNDING for own, other in zip(alone, replay(joining, alone), strict=True)):
            self._decoder = replace(self._decoder, joins=True)
        return self._decoder.joins

    def generations(self, requests: Sequence[Request], settings: DecoderSettings, seed: int) -> list[Trace]:
        """Lets the original answer. A text is sampled, since a greedy one soon repeats itself and proves little."""

        def raise_errors(event: Event) -> None:
            if isinstance(event, Exception):
                raise event

        rows = []
        for number, request in enumerate(requests):
            prompt, own, sampling = request.prompt, settings, None
            most_new = request.most_new - len(prompt)
            if tensors.FEATURES not in request.source:  # A transcript is kept whole, since its words are scored.
                prompt = prompt[: max(request.most_new - _NEW_TOKENS, request.most_new // 2, 1)]
                most_new, sampling = (
                    min(_NEW_TOKENS, request.most_new - len(prompt) + 1),
                    Sampling(1, 50, 1, seed + number),
                )
                own = settings.replace(rules=settings.rules.replace(min_new_tokens=_FEWEST_NEW))
            rows.append(Generation(Request(prompt, most_new, request.source, sampling), own, raise_errors))
        return record(self._decoder, rows)

    def long_generation(self, source: Arrays, tokens: Sequence[int], length: int) -> Trace:
        """Fills the cache to a length with pieces of several sizes, and takes the last steps one by one."""
        text, pieces = _tiled(tokens, length), []
        steps, most = min(_LAST_STEPS, length - 1), self._decoder.most_tokens
        sizes, start = itertools.chain([min(most, 3), max(most // 5, 1)], itertools.repeat(most)), 0
        while start < length - steps:
            pieces.append(text[start : (start := min(start + next(sizes), length - steps))])
        return record(self._decoder, [Script(source, pieces + [[token] for token in text[start:]])])[0]

    def example(self, source: Arrays, tokens: Sequence[int], sizes: Mapping[str, int]) -> Example:
        """Returns one call at these sizes, with the cache that the tokens before it leave."""
        decoder, past = self._decoder, sizes[tensors.PAST_AXIS]
        text = _tiled(tokens, past + sizes[tensors.TOKENS_AXIS])
        encoded = decoder.encode(resized_source(source, sizes)) if decoder.encode else {}
        steps = self._steps(tensors.first_state(decoder.inputs, encoded))

        def inputs(start: int, stop: int) -> Arrays:
            has_positions = any(spec.name == tensors.POSITIONS for spec in decoder.inputs)
            return tensors.step_inputs([text[start:stop]], [start], with_positions=has_positions)

        for start in range(0, past, decoder.most_tokens):
            steps.run(inputs(start, min(start + decoder.most_tokens, past)))
        call = steps.state | inputs(past, len(text))
        return Example(call, self._run(call))

    def _steps(self, state: Arrays) -> _Steps:
        return _Steps(self._run, self._feeds, state)


def resized_source(source: Arrays, sizes: Mapping[str, int]) -> Arrays:
    """Returns a source of tokens that is cut or repeated to its size. A window has only one size."""
    if tensors.IDS not in source:
        return source
    return {tensors.IDS: np.resize(source[tensors.IDS], (1, sizes[tensors.SOURCE_AXIS]))}


def _tiled(tokens: Sequence[int], length: int) -> list[int]:
    return list(itertools.islice(itertools.cycle(tokens), length))
