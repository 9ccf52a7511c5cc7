"""OpenAI's list of models, and what the routes below /v1 share: their bodies and their errors."""

import json
import time
from http import HTTPStatus
from typing import Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, ConfigDict, ValidationError

from enginetune.serve.errors import RequestError
from enginetune.serve.front.routes import large_json
from enginetune.serve.front.routes.http import guarded
from enginetune.serve.front.service import Service, Ticket

_ERROR_TYPES = {HTTPStatus.UNAUTHORIZED: "authentication_error", HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error"}


class Body(BaseModel):
    """A request. Fields that it does not know, such as `user`, are skipped."""

    model_config = ConfigDict(strict=True, frozen=True)
    model: str | None = None
    prompt_name: str | None = None


B = TypeVar("B", bound=Body)


def routes(service: Service) -> list[web.RouteDef]:
    model = {"id": service.model, "object": "model", "created": int(time.time()), "owned_by": "enginetune"}

    async def list_models(_: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [model]})

    async def show_model(request: web.Request) -> web.Response:
        check_model(service, request.match_info["name"])
        return web.json_response(model)

    return [
        web.get("/v1/models", guarded(service, list_models)),
        web.get("/v1/models/{name:.+}", guarded(service, show_model)),
    ]


def parse(body: bytes, kind: type[B], ticket: Ticket, example: str) -> B:
    large_json.charge(body, ticket.hold)
    try:
        # Unlike pydantic's parser, this one takes half of an emoji, as a text that JavaScript has cut may end in.
        request = kind.model_validate(json.loads(body))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        cause = problem["msg"].removeprefix("Input ").lower() if problem["loc"] else "should be an object"
        raise RequestError(f"{(*problem['loc'], 'The body')[0]}: {cause}. A request is {example}.") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {str(error)[:200]}. A request is {example}.") from None
    if request.model:
        check_model(ticket.service, request.model)
    return request


def usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def error(message: str, status: int) -> dict[str, Any]:
    usual = "invalid_request_error" if status < HTTPStatus.INTERNAL_SERVER_ERROR else "server_error"
    return {"message": message, "type": _ERROR_TYPES.get(HTTPStatus(status), usual), "param": None, "code": None}


def check_model(service: Service, name: str) -> None:
    """A model also goes by its name on the Hub, which has the owner's before it."""
    if not name.endswith(f"/{service.model}"):
        service.check_model(name)
