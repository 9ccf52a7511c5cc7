"""Answers texts and images, through an engine's pipeline."""

import asyncio
import binascii
import functools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from enginetune.api.errors import InvalidInputsError
from enginetune.api.pipeline import PipelineKind
from enginetune.model.encoding.images import count_pixels
from enginetune.model.prepared import Array
from enginetune.pipelines.pipeline import Batch, Pipeline
from enginetune.serve.errors import Failure, RequestError
from enginetune.serve.front.service import Ticket

# Below this many letters, tokenizing takes less time than passing it to a thread and back.
_FEW_LETTERS = 2000
# A call of this many letters has about 16,000 tokens, which fill a GPU.
_LETTERS_OF_A_CALL, _TEXTS_OF_A_CALL, _IMAGES_OF_A_CALL = 2**16, 512, 4
# No more of one text is tokenized. Only a text that is nearly all white space has too few tokens by then.
_MOST_LETTERS, _MOST_LETTERS_OF_A_TOKEN = 2**17, 64
# What tokenizing and decoding take at their peaks.
BYTES_OF_A_LETTER, _BYTES_OF_A_PIXEL = 100, 12
_DECODING_ROUTES: dict[PipelineKind | None, str] = {
    PipelineKind.GENERATION: "/v1/completions or /v1/chat/completions",
    PipelineKind.TRANSCRIPTION: "/v1/audio/transcriptions",
}


class Answers(NamedTuple):
    """One row for each item, and the number of tokens in all items."""

    rows: Array
    tokens: int


def pipeline_of(ticket: Ticket, kind: PipelineKind) -> Pipeline:
    if (pipeline := ticket.engine.pipeline) and pipeline.kind is kind:
        return pipeline
    raise not_for(ticket, kind)


def not_for(ticket: Ticket, kind: PipelineKind) -> RequestError:
    model, own = ticket.service.model, ticket.engine.record.pipeline
    route = _DECODING_ROUTES.get(own, f"/v2/models/{model}/infer")
    return RequestError(
        f"The model {model!r} {f'is for {own}' if own else 'takes tensors only'}. POST to {route}, "
        f"or tune it again with --pipeline {kind}."
    )


def image_of(text: str, number: int) -> bytes:
    """Returns the file that JSON carries as base64, or as a data URL."""
    try:
        content = text.partition(",")[2] if text.startswith("data:") else text
        return binascii.a2b_base64("".join(content.split("\n")).replace("\r", ""), strict_mode=True)
    except ValueError:
        raise RequestError(
            f"Image {number} is not base64. Send the bytes of its file, as the server fetches no URLs or paths."
        ) from None


async def answer(ticket: Ticket, items: Sequence[Any], prompt_name: str | None = None) -> Answers:
    """Answers texts, pairs of texts, lists of tokens or the files of images, all of one kind.

    A few calls at a time are encoded and run, so the memory that this takes does not grow with the number of items.
    """
    pipeline = ticket.engine.pipeline
    assert pipeline
    if not items:
        raise RequestError(f"The request has no {pipeline.takes}. Send at least one.")
    ticket.engine.check_rows(len(items))
    try:
        job = _Job(ticket, pipeline, items, pipeline.prompt_of(prompt_name))
        if len(items) == 1:
            return await job.run([0])
        calls = list(job.calls())
        parts = await _few_at_a_time(job.run, calls, ticket.service.threads + 1)
    except InvalidInputsError as error:
        raise RequestError(str(error)) from None
    rows = np.empty((len(items), *parts[0].rows.shape[1:]), np.float32)
    for places, part in zip(calls, parts, strict=True):
        rows[places] = part.rows
    return Answers(rows, sum(part.tokens for part in parts))


class _Job:
    """The items of one request."""

    def __init__(self, ticket: Ticket, pipeline: Pipeline, items: Sequence[Any], prompt: str) -> None:
        self._ticket, self._pipeline, self._items, self._prompt = ticket, pipeline, items, prompt
        self._most_letters = max(_MOST_LETTERS, _MOST_LETTERS_OF_A_TOKEN * (pipeline.longest or 0))

    def calls(self) -> Iterator[list[int]]:
        """Yields the places of the items for each call. Texts of like lengths go together, and need little padding."""
        count = len(self._items)
        if self._pipeline.takes == "images":
            step = self._pipeline.rows or _IMAGES_OF_A_CALL
            yield from (list(range(first, min(first + step, count))) for first in range(0, count, step))
            return
        letters, most = [self._letters(item) for item in self._items], self._pipeline.rows or _TEXTS_OF_A_CALL
        call: list[int] = []
        for place in sorted(range(count), key=letters.__getitem__):
            if call and (len(call) == most or (len(call) + 1) * letters[place] > _LETTERS_OF_A_CALL):
                yield call
                call = []
            call.append(place)
        yield call

    async def run(self, places: list[int]) -> Answers:
        pipeline, items = self._pipeline, [self._items[place] for place in places]
        batch = await (
            self._decoded(items, places[0]) if pipeline.takes == "images" else self._tokenized(items, places)
        )
        outputs = await self._ticket.engine.run(batch.inputs, (pipeline.output,), self._ticket.hold)
        return Answers(pipeline.answers(outputs, len(batch)), int(batch.tokens.sum()))

    async def _decoded(self, files: list[bytes], first: int) -> Batch:
        encode = functools.partial(self._pipeline.encode, files, first=first)
        scratch = _BYTES_OF_A_PIXEL * max(map(count_pixels, files))
        return await self._ticket.service.in_thread(encode, scratch, "Decoding an image")

    async def _tokenized(self, items: list[Any], places: list[int]) -> Batch:
        if isinstance(items[0], list):
            return self._pipeline.encode_tokens(items)
        if (letters := sum(map(self._letters, items))) <= _FEW_LETTERS:
            return self._pipeline.encode(items, prompt=self._prompt)
        starts = [tuple(map(self._cut, item)) if isinstance(item, tuple) else self._cut(item) for item in items]
        encode = functools.partial(self._pipeline.encode, starts, prompt=self._prompt)
        batch = await self._ticket.service.in_thread(encode, BYTES_OF_A_LETTER * letters, "Tokenizing")
        for place, item, start, tokens in zip(places, items, starts, batch.tokens, strict=True):
            if start != item and tokens != self._pipeline.longest:
                raise RequestError(
                    f"Text {place} has only {tokens} tokens in {self._most_letters} letters, and goes on. Shorten it.",
                    Failure.TOO_LARGE,
                )
        return batch

    def _letters(self, item: Any) -> int:
        return sum(map(self._letters, item)) if isinstance(item, tuple) else min(len(item), self._most_letters)

    def _cut(self, text: str) -> str:
        texts = self._pipeline.settings.texts
        return text[-self._most_letters :] if texts and texts.truncation_side == "left" else text[: self._most_letters]


async def _few_at_a_time(
    run: Callable[[list[int]], Awaitable[Answers]], calls: list[list[int]], most: int
) -> list[Answers]:
    if len(calls) == 1:
        return [await run(calls[0])]
    waiting, done = enumerate(calls), {}

    async def work() -> None:
        for index, call in waiting:
            done[index] = await run(call)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in calls[:most]:
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [done[index] for index in range(len(calls))]
