"""The HTTP application: its families of routes, and its errors."""

from http import HTTPStatus
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from enginetune.serve.errors import Failure, RequestError, quoted
from enginetune.serve.front.connections import Connection
from enginetune.serve.front.routes import completions, embeddings, health, inference, openai, rerank, transcriptions
from enginetune.serve.front.service import Service

_FAMILIES = (inference, openai, embeddings, rerank, completions, transcriptions, health)
_STATUSES = {
    Failure.INVALID: HTTPStatus.BAD_REQUEST,
    Failure.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    Failure.NOT_FOUND: HTTPStatus.NOT_FOUND,
    Failure.TOO_LARGE: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    Failure.OVERLOADED: HTTPStatus.TOO_MANY_REQUESTS,
    Failure.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    Failure.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
}
_HEADERS = {Failure.UNAUTHENTICATED: {"WWW-Authenticate": "Bearer"}, Failure.OVERLOADED: {"Retry-After": "1"}}


def application(service: Service) -> web.Application:
    @web.middleware
    async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = cast(Connection, request.protocol)
        connection.work()
        try:
            return await handler(request)
        except RequestError as error:
            response = _error(request, str(error), _STATUSES[error.failure], _HEADERS.get(error.failure))
            if error.failure is Failure.UNAVAILABLE:
                response.force_close()  # A new connection can reach another replica.
            error.__traceback__ = None  # It holds the request's memory, until a collection finds the cycle.
            return response
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            message = (
                f"There is no route {request.method} {quoted(request.path)}. "
                f"For inference, POST to /v2/models/{service.model}/infer, or to one of "
                "OpenAI's routes, such as /v1/embeddings or /v1/chat/completions."
            )
            allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
            return _error(request, message, error.status, allowed)
        finally:
            connection.rest()

    async def close_if_leaving(_: web.Request, response: web.StreamResponse) -> None:
        if service.board.leaving[0]:  # The client's next connection reaches another replica.
            response.force_close()
            response.headers["Connection"] = "close"

    app = web.Application(middlewares=[errors_as_json])
    if service.setup.settings.leaving_seconds:
        app.on_response_prepare.append(close_if_leaving)
    for family in _FAMILIES:
        app.add_routes(family.routes(service))
    return app


def _error(request: web.Request, message: str, status: int, headers: dict[str, str] | None) -> web.Response:
    error = openai.error(message, status) if request.path.startswith("/v1/") else message
    return web.json_response({"error": error}, status=status, headers=headers)
