"""Answers prompts and recordings, through the runner's decoding loop."""

import asyncio
import functools
import itertools
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass, field

from enginetune.api.errors import InvalidInputsError
from enginetune.api.pipeline import PipelineKind
from enginetune.model.decoding.generation import Ending, Event, Request
from enginetune.model.encoding.prompts import TextStream
from enginetune.pipelines.decoding import DecodingPipeline
from enginetune.serve.errors import RequestError
from enginetune.serve.front.items import not_for
from enginetune.serve.front.link import COPIES_OF_INPUTS
from enginetune.serve.front.service import Ticket

# A token as a Python number in a list, and its text.
_BYTES_OF_A_TOKEN = 48


@dataclass
class Answer:
    """One generation so far."""

    index: int
    request: Request | None
    """Absent once the answer has ended, so that its source takes no more memory."""
    stream: TextStream | None
    prompt_tokens: int
    tokens: list[int] = field(default_factory=list)
    ending: Ending | None = None


def pipeline_of(ticket: Ticket, kind: PipelineKind) -> DecodingPipeline:
    if (pipeline := ticket.engine.decoding) and pipeline.kind is kind:
        return pipeline
    raise not_for(ticket, kind)


async def pieces(
    ticket: Ticket, requests: Iterator[tuple[Request, TextStream | None]], scratch_bytes: int
) -> AsyncGenerator[tuple[Answer, str]]:
    """Yields each new piece of text with its answer, and last of all with the answer's ending set.

    Requests are taken in a thread, where each may need `scratch_bytes`. One batch of them is in flight at a time, so
    that other clients get their turns.
    """
    engine, events = ticket.engine, asyncio.Queue[tuple[Answer, Event]]()
    running: dict[int, Callable[[], None]] = {}
    numbers, take, has_more = itertools.count(), functools.partial(next, requests, None), True

    def tell(answer: Answer, event: Event) -> None:
        events.put_nowait((answer, event))

    try:
        while has_more or running:
            if has_more and len(running) < engine.record.batch_size:
                found = await ticket.service.in_thread(take, scratch_bytes, "Reading the input")
                has_more = found is not None
                if found:
                    request, stream = found
                    engine.check_rows((index := next(numbers)) + 1)
                    ticket.hold.grow(_bytes_of(request))
                    source = sum(array.shape[1] for array in request.source.values() if array.ndim == 2)
                    answer = Answer(index, request, stream, source or len(request.prompt))
                    running[index] = engine.link.submit(request, functools.partial(tell, answer))
                continue
            answer, event = await events.get()
            if answer.ending:
                continue
            if isinstance(event, Exception):
                raise event
            text = _added(answer, event)
            if answer.ending and answer.request:
                running.pop(answer.index)()
                ticket.hold.shrink(_bytes_of(answer.request) - _BYTES_OF_A_TOKEN * len(answer.tokens))
                answer.request = None
            if text or answer.ending:
                yield answer, text
    except InvalidInputsError as error:
        raise RequestError(str(error)) from None
    finally:
        for withdraw in running.values():
            withdraw()


def _added(answer: Answer, event: int | Ending) -> str:
    stream = answer.stream
    if isinstance(event, int):
        answer.tokens.append(event)
    text = "" if not stream else stream.add(event) if isinstance(event, int) else stream.end()
    answer.ending = "stop" if stream and stream.has_stopped else None if isinstance(event, int) else event
    return text


def _bytes_of(request: Request) -> int:
    sources = sum(array.nbytes for array in request.source.values())
    return COPIES_OF_INPUTS * sources + _BYTES_OF_A_TOKEN * (len(request.prompt) + request.most_new)
