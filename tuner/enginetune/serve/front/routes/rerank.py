"""The route for reranking, as vLLM has it after Jina and Cohere."""

import json
import uuid
from typing import Annotated, Any

import numpy as np
from aiohttp import web
from pydantic import Field

from enginetune.api.pipeline import PipelineKind
from enginetune.serve.errors import RequestError
from enginetune.serve.front import items
from enginetune.serve.front.routes import openai
from enginetune.serve.front.routes.http import Reply, inference
from enginetune.serve.front.service import Service, Ticket

_EXAMPLE = '{"query": "a question", "documents": ["a text", ...]}'


class _Request(openai.Body):
    query: str
    documents: Any
    top_n: Annotated[int, Field(ge=0)] | None = None
    """0 asks for all."""
    return_documents: bool | None = None


def routes(service: Service) -> list[web.RouteDef]:
    return [web.post(path, inference(service, _rerank)) for path in ("/v1/rerank", "/v2/rerank", "/rerank")]


async def _rerank(_: web.Request, body: bytes, ticket: Ticket) -> Reply:
    request = openai.parse(body, _Request, ticket, _EXAMPLE)
    items.pipeline_of(ticket, PipelineKind.RERANKING)
    documents = request.documents if isinstance(request.documents, list) else [request.documents]
    ticket.engine.check_rows(len(documents))
    texts = [each.get("text") if isinstance(each, dict) else each for each in documents]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError(f'documents: give each as a string, or as {{"text": "..."}}. A request is {_EXAMPLE}.')
    scores, tokens = await items.answer(ticket, [(request.query, text) for text in texts], request.prompt_name)
    head = {"id": f"rerank-{uuid.uuid4().hex}", "model": ticket.service.model, "usage": openai.usage(tokens)}
    pieces = [json.dumps(head).encode()[:-1], b',"results":[']
    for index in np.argsort(-scores, kind="stable")[: request.top_n or None].tolist():
        document = {} if request.return_documents is False else {"document": {"text": texts[index]}}
        pieces += json.dumps({"index": index, **document, "relevance_score": float(scores[index])}).encode(), b","
        ticket.hold.grow(len(pieces[-2]), "The answer")
    return Reply([*pieces[:-1], b"]}"])
