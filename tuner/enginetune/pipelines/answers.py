"""Waits for the answers of a decoding loop, on the caller's thread."""

import functools
import itertools
import queue
from collections.abc import Callable, Iterable, Iterator

from enginetune.model.decoding.generation import Event, Request
from enginetune.model.encoding.prompts import TextStream
from enginetune.pipelines.loop import DecodingLoop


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
    events = queue.SimpleQueue[tuple[int, Event]]()
    tokens, pieces, waiting = list[list[int]](), list[list[str]](), enumerate(requests)
    running: dict[int, tuple[TextStream | None, Callable[[], None]]] = {}
    try:
        while True:
            # The first are all made before any is submitted, so that they start as one batch.
            for number, (request, text) in list(itertools.islice(waiting, 2 * loop.rows - len(running))):
                tokens.append([])
                pieces.append([])
                running[number] = text, loop.submit(request, functools.partial(_numbered, events, number))
            if not running:
                return [(own, "".join(texts)) for own, texts in zip(tokens, pieces, strict=True)]
            number, event = events.get()
            if isinstance(event, Exception):
                raise event
            if number not in running:
                continue
            text, withdraw = running[number]
            if isinstance(event, int):
                tokens[number].append(event)
            if text:
                pieces[number].append(text.add(event) if isinstance(event, int) else text.end())
            if not isinstance(event, int) or (text and text.has_stopped):
                del running[number]
                withdraw()
    finally:
        for _, withdraw in running.values():
            withdraw()


def _numbered(events: queue.SimpleQueue[tuple[int, Event]], number: int, event: Event) -> None:
    events.put((number, event))
