"""The gRPC services: that of the Open Inference Protocol, and grpc.health.v1.

The protocol's schema and tritonclient's declare the same protobuf names, so one process cannot import both.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2  # type: ignore[import-untyped]
from open_inference.grpc import protocol as schema

from enginetune.api.errors import BadInputError
from enginetune.serve.errors import Failure, RequestError, quoted
from enginetune.serve.front import protocol
from enginetune.serve.front.access import Certificate, Watched
from enginetune.serve.front.connections import PROGRESS_BYTES, STALL_SECONDS
from enginetune.serve.front.routes import grpc_messages
from enginetune.serve.front.routes.grpc_reading import Reader
from enginetune.serve.front.service import Service, Ticket
from enginetune.serve.front.tensors import check_parameters

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_INFERENCE = schema.DESCRIPTOR.services_by_name["GRPCInferenceService"].full_name
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
_CODES = {
    Failure.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Failure.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Failure.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Failure.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Failure.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Failure.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Failure.INTERNAL: grpc.StatusCode.INTERNAL,
}
_MOST_OF_AN_OPTION = 2**31 - 1
_MOST_STREAMS = 1024
_SMALL_BYTES = 2**14
_WATCH_SECONDS = 0.5


async def listen_grpc(service: Service) -> grpc.aio.Server:
    # gRPC logs a traceback for each client that leaves while its answer is being sent.
    logging.getLogger("grpc._cython.cygrpc").addFilter(lambda line: "ExecuteBatchError" not in line.getMessage())
    setup = service.setup
    stall_ms = 1000 * min(STALL_SECONDS, setup.settings.idle_seconds)
    options = {
        "grpc.max_receive_message_length": setup.limits.request_bytes,
        "grpc.so_reuseport": setup.fronts > 1,
        # A call may send this much before it is read. Probing would widen that to megabytes.
        "grpc.http2.lookahead_bytes": PROGRESS_BYTES,
        "grpc.http2.bdp_probe": False,
        "grpc.max_concurrent_streams": _MOST_STREAMS,
        "grpc.max_connection_idle_ms": 1000 * setup.settings.idle_seconds,
        "grpc.server_handshake_timeout_ms": stall_ms,
        # Pings find a client that has stopped reading, and so free its answers.
        "grpc.keepalive_time_ms": stall_ms,
        "grpc.keepalive_timeout_ms": stall_ms,
        "grpc.http2.ping_timeout_ms": stall_ms,
    }
    whole = [(name, int(min(value, _MOST_OF_AN_OPTION))) for name, value in options.items()]
    server = grpc.aio.server(handlers=_Methods(service, stall_ms / 1000).handlers(), options=whole)
    try:
        if certificate := service.access.certificate:
            server.add_secure_port(setup.grpc_address, _credentials(certificate))
        else:
            server.add_insecure_port(setup.grpc_address)
    except RuntimeError:
        raise BadInputError(f"Cannot listen on {setup.grpc_address}. Choose another --grpc-port.") from None
    await server.start()
    return server


def _credentials(certificate: Watched[Certificate]) -> grpc.ServerCredentials:
    def configuration() -> grpc.ServerCertificateConfiguration:
        current = certificate.current()
        return grpc.ssl_server_certificate_configuration([(current.key, current.chain)])

    return grpc.dynamic_ssl_server_credentials(configuration(), configuration)


class _Methods:
    """Each method takes a stream, which is the same on the wire, so that it can refuse a call before reading it."""

    def __init__(self, service: Service, patience_seconds: float) -> None:
        self._service = service
        limits = service.setup.limits
        turns = limits.memory_bytes // limits.request_bytes // 2 // service.setup.fronts
        # Probes have a turn of their own, so that no inference request holds them up.
        self._requests, self._probes = Reader(max(turns, 2), patience_seconds), Reader(1, patience_seconds)

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        inference = {
            "ServerLive": _method(self._server_live),
            "ServerReady": _method(self._server_ready),
            "ServerMetadata": _method(self._server_metadata),
            "ModelReady": _method(self._model_ready),
            "ModelMetadata": _method(self._model_metadata),
            "ModelInfer": _method(self._infer),
        }
        health = {"Check": _method(self._check), "Watch": grpc.stream_stream_rpc_method_handler(self._watch)}
        return [grpc.method_handlers_generic_handler(*each) for each in ((_INFERENCE, inference), (_HEALTH, health))]

    async def _server_live(self, _: Context) -> bytes:
        return schema.ServerLiveResponse(live=self._service.is_live).SerializeToString()

    async def _server_ready(self, _: Context) -> bytes:
        return schema.ServerReadyResponse(ready=self._service.is_ready).SerializeToString()

    async def _server_metadata(self, context: Context) -> bytes:
        self._service.access.check(self._authorization(context))
        return schema.ServerMetadataResponse(**protocol.SERVER_METADATA).SerializeToString()

    async def _model_ready(self, context: Context) -> bytes:
        request = await self._small(context, schema.ModelReadyRequest)
        self._service.check_model(request.name, request.version)
        return schema.ModelReadyResponse(ready=self._service.is_ready).SerializeToString()

    async def _model_metadata(self, context: Context) -> bytes:
        self._service.access.check(self._authorization(context))
        request = await self._small(context, schema.ModelMetadataRequest)
        self._service.check_model(request.name, request.version)
        return schema.ModelMetadataResponse(**protocol.model_metadata(self._service)).SerializeToString()

    async def _infer(self, context: Context) -> bytes:
        with Ticket(self._service, "grpc") as ticket:
            hold = ticket.hold
            context.add_done_callback(lambda _: hold.release())  # type: ignore[arg-type]
            ticket.admit(self._authorization(context))
            content = await self._requests.read(context)
            ticket.enqueue()
            try:
                request = grpc_messages.parse(content, hold)
            except DecodeError:
                raise _unreadable(schema.ModelInferRequest) from None
            del content
            self._service.check_model(request.model_name, request.model_version)
            for output in request.outputs:
                check_parameters(output.name, output.parameters)
            wanted = [output.name for output in request.outputs]
            prompt_name = (
                request.parameters["prompt_name"].string_param if "prompt_name" in request.parameters else None
            )
            outputs = await protocol.infer(ticket, grpc_messages.inputs_of(request), wanted, prompt_name)
            return grpc_messages.response(request, outputs, ticket.engine.record.name, hold)

    async def _check(self, context: Context) -> bytes:
        name = (await self._small(context, health_pb2.HealthCheckRequest)).service
        if (status := self._status(name)) == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN:
            raise RequestError(f"There is no service {quoted(name)}. Give none, or liveness.", Failure.NOT_FOUND)
        return bytes(health_pb2.HealthCheckResponse(status=status).SerializeToString())

    async def _watch(self, _: object, context: Context) -> AsyncIterator[bytes]:
        try:
            name, last = (await self._small(context, health_pb2.HealthCheckRequest)).service, None
        except RequestError as error:
            await _abort(context, error)
            return
        while True:
            is_last = self._service.is_draining  # An open call would hold up the server's end.
            if (status := self._status(name)) != last:
                yield health_pb2.HealthCheckResponse(status=(last := status)).SerializeToString()
            if is_last:
                return
            await asyncio.sleep(_WATCH_SECONDS)

    def _status(self, name: str) -> Any:
        service, statuses = self._service, health_pb2.HealthCheckResponse
        if name not in ("", "liveness", "readiness", _INFERENCE, service.model):
            return statuses.SERVICE_UNKNOWN
        return (
            statuses.SERVING if (service.is_live if name == "liveness" else service.is_ready) else statuses.NOT_SERVING
        )

    def _authorization(self, context: Context) -> str | None:
        if not self._service.access.needs_key:
            return None
        return next(
            (str(value) for name, value in context.invocation_metadata() or () if name == "authorization"), None
        )

    async def _small(self, context: Context, kind: Any) -> Any:
        try:
            if len(content := await self._probes.read(context)) <= _SMALL_BYTES:
                return kind.FromString(content)
        except DecodeError:
            pass
        raise _unreadable(kind)


def _unreadable(kind: Any) -> RequestError:
    return RequestError(f"The message is not a valid {kind.DESCRIPTOR.full_name}.")


def _method(answer: Callable[[Context], Awaitable[bytes]]) -> "grpc.RpcMethodHandler[bytes, bytes]":
    """A method whose errors end as a status with a message."""

    async def handle(_: object, context: Context) -> Any:
        try:
            return await answer(context)
        except RequestError as error:
            failure = error.with_traceback(None)  # The traceback holds the request's memory.
        return await _abort(context, failure)

    return grpc.stream_unary_rpc_method_handler(handle)


async def _abort(context: Context, error: RequestError) -> Any:
    return await context.abort(_CODES[error.failure], "".join(str(error)))  # gRPC refuses a subclass of str.
