"""What the HTTP routes for inference share: admission, and reading and writing within the limits."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import NamedTuple, cast

from aiohttp import web
from aiohttp.typedefs import Handler

from enginetune.api.units import format_bytes
from enginetune.serve.errors import Failure, RequestError
from enginetune.serve.front.connections import PROGRESS_BYTES, Connection
from enginetune.serve.front.service import Service, Ticket

_JSON = {"Content-Type": "application/json"}
_EVENTS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_BYTES_OF_A_WRITE = 4 * PROGRESS_BYTES


class Reply(NamedTuple):
    """The pieces of a response's body, and its headers."""

    pieces: Sequence[bytes | memoryview]
    headers: Mapping[str, str] = _JSON


class EventStream(NamedTuple):
    """Server-sent events, and what to send in place of the rest if they fail."""

    events: AsyncGenerator[bytes]
    on_error: Callable[[RequestError], bytes]


def inference(
    service: Service, compute: Callable[[web.Request, bytes, Ticket], Awaitable[Reply | EventStream]]
) -> Handler:
    """Returns the handler of a route that runs the engine. `compute` gets the request's body."""

    async def handle(request: web.Request) -> web.StreamResponse:
        ticket, stream = Ticket(service, "http"), None
        try:
            with ticket:
                ticket.admit(request.headers.get("Authorization") if service.access.needs_key else None)
                body = await _read(request, ticket)
                ticket.enqueue()
                reply = await compute(request, body, ticket)
                if isinstance(reply, EventStream):
                    stream = web.StreamResponse(headers=_EVENTS)
                    return await _send_events(request, stream, reply, ticket)
                ticket.dequeue()
                del body
                if (size := sum(map(len, reply.pieces))) <= PROGRESS_BYTES:
                    return web.Response(body=b"".join(reply.pieces), headers=reply.headers)
                return await _write(request, reply, size, ticket)
        except RequestError:
            if stream is None or not stream.prepared:
                raise
            return stream
        except ConnectionError:
            raise asyncio.CancelledError from None  # As aiohttp ends a handler whose client has left.
        finally:
            ticket.hold.release()

    return handle


def guarded(service: Service, handler: Handler) -> Handler:
    """Returns a handler that needs the key."""

    async def handle(request: web.Request) -> web.StreamResponse:
        service.access.check(request.headers.get("Authorization"))
        return await handler(request)

    return handle


async def _read(request: web.Request, ticket: Ticket) -> bytes:
    """Counts only the bytes that have come, so a client that stalls holds neither memory nor a place in the queue."""
    content, hold, limit = request.content, ticket.hold, ticket.service.setup.limits.request_bytes
    connection, chunks, size = cast(Connection, request.protocol), [], 0
    if (length := request.content_length or 0) > limit:
        raise _too_large(limit)
    try:
        if content.is_eof() and content.total_bytes == length:
            hold.grow(length)
            return content.read_nowait()
        hold.check(length)
        connection.transfer(hold)
        async with asyncio.timeout(None) as connection.upload:
            while chunk := await content.readany():
                if (size + len(chunk)) // PROGRESS_BYTES > size // PROGRESS_BYTES:
                    connection.transfer(hold)
                if (size := size + len(chunk)) > limit:  # A chunked or compressed body shows its size only now.
                    raise _too_large(limit)
                hold.grow(len(chunk))
                chunks.append(chunk)
    except web.RequestPayloadError:
        raise RequestError("The body cannot be read. Check its Content-Encoding and its length.") from None
    except TimeoutError:
        raise RequestError(f"The body stopped after {size} bytes. Check Content-Length, and send it again.") from None
    finally:
        connection.work()
    return b"".join(chunks)


def _too_large(limit: int) -> RequestError:
    return RequestError(
        f"The request is larger than {format_bytes(limit)}. "
        "Split it, send binary tensors, or raise --max-request-size.",
        Failure.TOO_LARGE,
    )


async def _write(request: web.Request, reply: Reply, size: int, ticket: Ticket) -> web.StreamResponse:
    """Hands the socket only what the client reads, so that the answer stays counted until it has left."""
    connection, response = cast(Connection, request.protocol), web.StreamResponse(headers=reply.headers)
    response.content_length = size
    connection.transfer(ticket.hold)
    await response.prepare(request)
    for chunk in _chunks(reply.pieces):
        await response.write(chunk)
        connection.transfer(ticket.hold)
    await response.write_eof()
    return response


async def _send_events(
    request: web.Request, response: web.StreamResponse, reply: EventStream, ticket: Ticket
) -> web.StreamResponse:
    """Sends the headers with the first event, so that a refusal before it still has its status."""
    connection = cast(Connection, request.protocol)

    async def send(data: bytes) -> None:
        connection.transfer(ticket.hold)
        await response.prepare(request)
        await response.write(b"data: %s\n\n" % data)
        connection.work()

    try:
        async with aclosing(reply.events) as events:
            async for data in events:
                await send(data)
    except RequestError as error:
        if response.prepared:
            await send(reply.on_error(error))
        raise
    await response.write_eof()
    return response


def _chunks(pieces: Sequence[bytes | memoryview]) -> Iterator[bytearray]:
    chunk = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), _BYTES_OF_A_WRITE):
            chunk += piece[start : start + _BYTES_OF_A_WRITE]
            if len(chunk) >= PROGRESS_BYTES:
                yield chunk
                chunk = bytearray()
    yield chunk
