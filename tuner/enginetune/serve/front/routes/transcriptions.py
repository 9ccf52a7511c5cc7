"""OpenAI's route for transcriptions."""

import json
from contextlib import aclosing

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from enginetune.api.errors import InvalidInputsError
from enginetune.api.pipeline import PipelineKind
from enginetune.serve.errors import RequestError
from enginetune.serve.front import generating
from enginetune.serve.front.routes import openai
from enginetune.serve.front.routes.http import Reply, inference
from enginetune.serve.front.service import Service, Ticket

_EXAMPLE = "A request is a multipart form with a WAV or FLAC file, as from curl -F file=@talk.wav"
# What the Fourier transform of a window takes at its peak.
_BYTES_OF_A_WINDOW = 20 * 2**20
_MOST_FIELDS = 32
# The values that are served of each field that would change the answer.
_SERVED = {"response_format": ("json", "text"), "stream": ("false",), "temperature": ("0", "0.0"), "prompt": ()}


def routes(service: Service) -> list[web.RouteDef]:
    return [web.post("/v1/audio/transcriptions", inference(service, _transcribe))]


async def _transcribe(request: web.Request, body: bytes, ticket: Ticket) -> Reply:
    pipeline = generating.pipeline_of(ticket, PipelineKind.TRANSCRIPTION)
    ticket.hold.grow(2 * len(body))
    form = await _form(request, body)
    if (recording := form.pop("file", None)) is None:
        raise RequestError(f"The form has no field named file. {_EXAMPLE}.")
    fields = {name: content.decode(errors="replace") for name, content in form.items() if content}
    if "model" in fields:
        openai.check_model(ticket.service, fields["model"])
    for name, served in _SERVED.items():
        if name in fields and fields[name].lower() not in served:
            advice = f"Give {' or '.join(served)}" if served else "Leave it out"
            raise RequestError(f"{name}: this server does not offer that. {advice}.")
    try:
        requests = ((window, None) for window in pipeline.windows(recording, fields.get("language")))
    except InvalidInputsError as error:
        raise RequestError(str(error)) from None
    async with aclosing(generating.pieces(ticket, requests, _BYTES_OF_A_WINDOW)) as pieces:
        windows = {answer.index: answer.tokens async for answer, _ in pieces}
    text = pipeline.transcript([windows[index] for index in sorted(windows)])
    if fields.get("response_format", "").lower() == "text":
        return Reply([f"{text}\n".encode()], {"Content-Type": "text/plain; charset=utf-8"})
    return Reply([json.dumps({"text": text}).encode()])


async def _form(request: web.Request, body: bytes) -> dict[str, bytes]:
    content = aiohttp.StreamReader(request.protocol, limit=len(body) + 1)
    content.feed_data(body)
    content.feed_eof()
    fields: dict[str, bytes] = {}
    try:
        async for part in aiohttp.MultipartReader(request.headers, content):
            if not isinstance(part, aiohttp.BodyPartReader) or part.name in fields or len(fields) == _MOST_FIELDS:
                raise RequestError(f"The form repeats a field, or has too many. {_EXAMPLE}.")
            fields[str(part.name)] = bytes(await part.read())
    except (AssertionError, HttpProcessingError, KeyError, ValueError):
        raise RequestError(f"The body is no whole form. {_EXAMPLE}.") from None
    return fields
