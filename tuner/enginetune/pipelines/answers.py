"""Waits for the answers of a decoding loop, on the caller's thread."""

import functools
import itertools
import queue
from collections.abc import Callable, Iterable, Iterator

from enginetune.model.decoding.generation import Event, Request
from enginetune.model.encoding.prompts import TextStream
from enginetune.pipelines.loop import DecodingLoop

# A thread that wakes for each token holds the loop up, as both need the interpreter.
_TOKENS_TOGETHER = 32


def streamed(loop: DecodingLoop, request: Request, text: TextStream) -> Iterator[str]:
    """Yields the pieces of one answer. The generation ends when its reader does."""
    events = queue.SimpleQueue[Event]()
    withdraw = loop.submit(request, events.put)
    try:
        while not text.has_stopped and isinstance(event := events.get(), int):
            if piece := text.add(event):
                yield piece
        if isinstance(event, Exception):
            raise event
        if piece := text.end():
            yield piece
    finally:
        withdraw()


def answered(loop: DecodingLoop, requests: Iterable[tuple[Request, TextStream | None]]) -> list[tuple[list[int], str]]:
    """Returns the tokens of each answer, and its text if it has a stream. Only two batches are in memory at a time."""
    events = queue.SimpleQueue[tuple[int, list[Event]]]()
    tokens, pieces, waiting = list[list[int]](), list[list[str]](), enumerate(requests)
    running: dict[int, tuple[TextStream | None, Callable[[], None]]] = {}
    try:
        while True:
            # The first are all made before any is submitted, so that they start as one batch.
            for number, (request, text) in list(itertools.islice(waiting, 2 * loop.rows - len(running))):
                tokens.append([])
                pieces.append([])
                together = 1 if text and text.stops else _TOKENS_TOGETHER
                running[number] = text, loop.submit(request, functools.partial(_pass_on, events, number, [], together))
            if not running:
                return [(own, "".join(texts)) for own, texts in zip(tokens, pieces, strict=True)]
            number, arrived = events.get()
            if isinstance(last := arrived[-1], Exception):
                raise last
            if number not in running:
                continue
            text, withdraw = running[number]
            tokens[number] += (new := [event for event in arrived if isinstance(event, int)])
            if text:
                pieces[number] += [text.add(*new), "" if isinstance(last, int) else text.end()]
            if not isinstance(last, int) or (text and text.has_stopped):
                del running[number]
                withdraw()
    finally:
        for _, withdraw in running.values():
            withdraw()


def _pass_on(
    events: queue.SimpleQueue[tuple[int, list[Event]]], number: int, held: list[Event], together: int, event: Event
) -> None:
    held.append(event)
    if len(held) == together or not isinstance(event, int):
        events.put((number, held.copy()))
        held.clear()
