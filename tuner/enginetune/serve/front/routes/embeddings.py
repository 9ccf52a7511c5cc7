"""OpenAI's route for embeddings."""

import binascii
import itertools
from typing import Annotated, Any, Literal

import numpy as np
from aiohttp import web
from pydantic import Field
from pydantic_core import to_json

from enginetune.api.pipeline import PipelineKind
from enginetune.model.prepared import Array
from enginetune.pipelines.pipeline import Pipeline
from enginetune.serve.errors import RequestError
from enginetune.serve.front import items
from enginetune.serve.front.routes import large_json, openai
from enginetune.serve.front.routes.http import Reply, inference
from enginetune.serve.front.service import Service, Ticket

_EXAMPLE = '{"input": ["a text", ...]}'
# How far from 1 the length of a normalised embedding can be, after a run in 8 or 16 bits.
_LENGTH_TOLERANCE = 0.02


class _Request(openai.Body):
    input: Any
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(gt=0)] | None = None


def routes(service: Service) -> list[web.RouteDef]:
    return [web.post("/v1/embeddings", inference(service, _embed))]


async def _embed(_: web.Request, body: bytes, ticket: Ticket) -> Reply:
    request = openai.parse(body, _Request, ticket, _EXAMPLE)
    pipeline = items.pipeline_of(ticket, PipelineKind.EMBEDDING)
    given = _items(request, pipeline, ticket)
    rows, tokens = await items.answer(ticket, given, request.prompt_name)
    if request.dimensions:
        rows = _shortened(rows, request.dimensions)
    numbers = itertools.count()

    def listed(part: Array) -> list[dict[str, Any]]:
        vectors = map(_as_base64, part) if request.encoding_format == "base64" else part.tolist()
        return [{"object": "embedding", "index": next(numbers), "embedding": vector} for vector in vectors]

    document = to_json({"object": "list", "model": ticket.service.model, "usage": openai.usage(tokens)})
    return Reply([document[:-1], b',"data":', *await large_json.write_list(rows, listed, ticket.hold), b"}"])


def _items(request: _Request, pipeline: Pipeline, ticket: Ticket) -> list[Any]:
    """Returns the texts, images or lists of tokens. One of them may come without a list around it."""
    given = request.input
    listed = given if isinstance(given, list) and not (given and type(given[0]) is int) else [given]
    ticket.engine.check_rows(len(listed))
    if all(isinstance(each, str) for each in listed):
        return listed if pipeline.takes == "texts" else [*map(items.image_of, listed, itertools.count())]
    if pipeline.takes == "images":
        raise RequestError("input: the model takes images. Give each as a string in base64, or as a data URL.")
    if not all(isinstance(each, list) and set(map(type, each)) == {int} for each in listed):
        raise RequestError("input: give a string, a list of strings, a list of tokens, or a list of such lists.")
    if request.prompt_name:
        raise RequestError("prompt_name: tokens are run as they are. Give texts, or put the prompt's tokens first.")
    return listed


def _shortened(rows: Array, dimensions: int) -> Array:
    """Keeps the first values of each embedding. One that had the length 1 gets that length again."""
    if dimensions > rows.shape[-1]:
        raise RequestError(f"dimensions: the model's embeddings have {rows.shape[-1]}. Ask for that many or fewer.")
    before, after = (np.linalg.norm(each, axis=-1, keepdims=True) for each in (rows, rows[..., :dimensions]))
    is_normalised = (abs(before - 1) < _LENGTH_TOLERANCE) & (after > 0)
    return np.asarray(rows[..., :dimensions] / np.where(is_normalised, after, 1), np.float32)


def _as_base64(row: Array) -> bytes:
    return binascii.b2a_base64(row.tobytes(), newline=False)
