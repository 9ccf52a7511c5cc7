"""OpenAI's routes for completions and for chat."""

import json
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from aiohttp import web
from pydantic import ConfigDict

from enginetune.api.errors import InvalidInputsError
from enginetune.api.pipeline import PipelineKind
from enginetune.pipelines.decoding import Options
from enginetune.serve.errors import Failure, RequestError
from enginetune.serve.front import generating
from enginetune.serve.front.generating import Answer
from enginetune.serve.front.items import BYTES_OF_A_LETTER
from enginetune.serve.front.routes import openai
from enginetune.serve.front.routes.http import EventStream, Reply, inference
from enginetune.serve.front.service import Service, Ticket

_COMPLETION = '{"prompt": "Once upon a time", "max_tokens": 16}'
_CHAT = '{"messages": [{"role": "user", "content": "Hello"}]}'
_USUAL_TOKENS_OF_A_COMPLETION = 16
# Skipping one of these would give another answer than was asked for, unless it has this value or an empty one.
_NOT_SERVED: dict[str, object] = {"n": 1, "best_of": 1, "response_format": {"type": "text"}}
_NOT_SERVED |= dict.fromkeys(("echo", "suffix", "logprobs", "logit_bias", "tools", "functions"))
_NOT_SERVED |= dict.fromkeys(("presence_penalty", "frequency_penalty"))


class _Request(openai.Body):
    model_config = ConfigDict(extra="allow")
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


class _Completion(_Request):
    prompt: str | list[str]


class _Chat(_Request):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None


def routes(service: Service) -> list[web.RouteDef]:
    return [
        web.post("/v1/completions", inference(service, _complete)),
        web.post("/v1/chat/completions", inference(service, _chat)),
    ]


async def _complete(_: web.Request, body: bytes, ticket: Ticket) -> Reply | EventStream:
    request = openai.parse(body, _Completion, ticket, _COMPLETION)
    prompts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    most = _USUAL_TOKENS_OF_A_COMPLETION if request.max_tokens is None else request.max_tokens
    return await _Answering(request, ticket, prompts, most, len(body)).reply()


async def _chat(_: web.Request, body: bytes, ticket: Ticket) -> Reply | EventStream:
    request = openai.parse(body, _Chat, ticket, _CHAT)
    most = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    return await _Answering(request, ticket, [list(map(_message, request.messages))], most, len(body)).reply()


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """Returns a message as chat templates know it: with one string, and without OpenAI's newer name for system."""
    content = given.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise RequestError(
                'messages: this model takes only text. Give parts such as {"type": "text", "text": "..."}.'
            )
        content = "\n".join(part["text"] for part in content)
    return given | {"role": "system" if given.get("role") == "developer" else given.get("role"), "content": content}


class _Answering:
    def __init__(self, request: _Request, ticket: Ticket, prompts: Sequence[Any], most: int | None, size: int) -> None:
        pipeline = generating.pipeline_of(ticket, PipelineKind.GENERATION)
        for name, value in (request.model_extra or {}).items():
            if name in _NOT_SERVED and value and value != _NOT_SERVED[name]:
                raise RequestError(f"{name}: this server does not offer that. Leave it out.")
        if not prompts:
            raise RequestError(f"The request has no prompt. A request is {_COMPLETION}.")
        if most is not None and most < 1:
            raise RequestError(f"max_tokens is {most}. Give a whole number from 1.")
        ticket.engine.check_rows(len(prompts))
        try:
            options = Options(most, request.temperature, request.top_p, request.top_k, request.seed, request.stop)
        except InvalidInputsError as error:
            raise RequestError(str(error)) from None
        self._request, self._is_chat, self._count = request, isinstance(request, _Chat), len(prompts)
        names = ["The prompt"] if len(prompts) == 1 else [f"Prompt {number}" for number in range(len(prompts))]
        requests = (pipeline.request(prompt, options, name) for prompt, name in zip(prompts, names, strict=True))
        self._pieces = generating.pieces(ticket, requests, BYTES_OF_A_LETTER * min(size, pipeline.most_letters))
        kind = ("chat.completion" + ".chunk" * bool(request.stream)) if self._is_chat else "text_completion"
        number = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": number, "object": kind, "created": int(time.time()), "model": ticket.service.model}

    async def reply(self) -> Reply | EventStream:
        if self._request.stream:
            return EventStream(self._events(), _error_event)
        texts, ended = [list[str]() for _ in range(self._count)], list[Answer]()
        async with aclosing(self._pieces) as pieces:
            async for answer, text in pieces:
                texts[answer.index].append(text)
                ended += [answer] if answer.ending else []
        ended.sort(key=lambda answer: answer.index)
        choices = [self._choice(answer, "".join(texts[answer.index]), "message") for answer in ended]
        return Reply([self._json(choices, usage=_usage(ended))])

    async def _events(self) -> AsyncGenerator[bytes]:
        ended, is_first = list[Answer](), True
        async with aclosing(self._pieces) as pieces:
            async for answer, text in pieces:
                yield self._json([self._choice(answer, text, "delta", has_role=is_first)])
                ended, is_first = ended + [answer] * bool(answer.ending), False
        if (self._request.stream_options or {}).get("include_usage"):
            yield self._json([], usage=_usage(ended))
        yield b"[DONE]"

    def _choice(self, answer: Answer, text: str, key: str, *, has_role: bool = True) -> dict[str, Any]:
        role = {"role": "assistant"} if has_role else {}
        content = {key: role | {"content": text}} if self._is_chat else {"text": text}
        return {"index": answer.index, **content, "logprobs": None, "finish_reason": answer.ending}

    def _json(self, choices: list[dict[str, Any]], **others: object) -> bytes:
        return json.dumps({**self._head, "choices": choices, **others}).encode()


def _usage(answers: Sequence[Answer]) -> dict[str, int]:
    read, written = sum(each.prompt_tokens for each in answers), sum(len(each.tokens) for each in answers)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _error_event(error: RequestError) -> bytes:
    is_ours = error.failure is not Failure.INVALID
    status = HTTPStatus.INTERNAL_SERVER_ERROR if is_ours else HTTPStatus.BAD_REQUEST
    return json.dumps({"error": openai.error(str(error), status)}).encode()
