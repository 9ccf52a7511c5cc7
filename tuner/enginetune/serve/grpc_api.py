"""The protocol's gRPC service.

Its schema and tritonclient's declare the same protobuf names, so one process cannot import both.
"""

from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from open_inference.grpc import protocol

from enginetune.serve.errors import Failure, RequestError, quoted
from enginetune.serve.served import Answer
from enginetune.serve.service import SERVER_METADATA, VERSION, Service
from enginetune.serve.tensors import Tensor, check_parameters

_SERVICE = protocol.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_CODES = {
    Failure.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Failure.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Failure.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Failure.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Failure.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Failure.INTERNAL: grpc.StatusCode.INTERNAL,
}
# The field that holds each datatype's values, where a request does not send bytes. FP16 has none.
_FIELDS = {f"{sign}INT{bits}": f"{sign.lower()}int_contents" for sign in ("", "U") for bits in (8, 16, 32)}
_FIELDS |= {datatype: f"{datatype.lower()}_contents" for datatype in ("BOOL", "INT64", "UINT64", "FP32", "FP64")}


class GrpcApi:
    """The handlers of the service's methods."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {
            "ServerLive": _method(self._server_live, protocol.ServerLiveRequest),
            "ServerReady": _method(self._server_ready, protocol.ServerReadyRequest),
            "ServerMetadata": _method(self._server_metadata, protocol.ServerMetadataRequest),
            "ModelReady": _method(self._model_ready, protocol.ModelReadyRequest),
            "ModelMetadata": _method(self._model_metadata, protocol.ModelMetadataRequest),
            "ModelInfer": _method(self._infer, protocol.ModelInferRequest),
        }
        return grpc.method_handlers_generic_handler(_SERVICE.full_name, methods)

    async def _server_live(self, _: protocol.ServerLiveRequest) -> protocol.ServerLiveResponse:
        return protocol.ServerLiveResponse(live=self._service.is_live)

    async def _server_ready(self, _: protocol.ServerReadyRequest) -> protocol.ServerReadyResponse:
        return protocol.ServerReadyResponse(ready=self._service.is_ready)

    async def _server_metadata(self, _: protocol.ServerMetadataRequest) -> protocol.ServerMetadataResponse:
        return protocol.ServerMetadataResponse(**SERVER_METADATA)

    async def _model_ready(self, request: protocol.ModelReadyRequest) -> protocol.ModelReadyResponse:
        self._service.check_model(request.name, request.version)
        return protocol.ModelReadyResponse(ready=self._service.is_ready)

    async def _model_metadata(self, request: protocol.ModelMetadataRequest) -> protocol.ModelMetadataResponse:
        self._service.check_model(request.name, request.version)
        return protocol.ModelMetadataResponse(**self._service.model_metadata())

    async def _infer(self, request: protocol.ModelInferRequest) -> protocol.ModelInferResponse:
        with self._service.admitted("grpc"):
            self._service.check_model(request.model_name, request.model_version)
            for output in request.outputs:
                check_parameters(output.name, output.parameters)
            answer = await self._service.engine.infer(_inputs(request), [output.name for output in request.outputs])
            return _response(request, answer)


def _method(answer: Callable[[Any], Any], request_type: Any) -> "grpc.RpcMethodHandler[bytes, bytes]":
    """A method whose errors, and whose unreadable requests, end as a status with a message."""

    async def handle(content: bytes, context: "grpc.aio.ServicerContext[bytes, bytes]") -> Any:
        try:
            return (await answer(request_type.FromString(content))).SerializeToString()
        except DecodeError:
            code, message = _CODES[Failure.INVALID], f"The message is not a valid {request_type.DESCRIPTOR.full_name}."
        except RequestError as error:
            code, message = _CODES[error.failure], "".join(str(error))  # gRPC refuses a subclass of str.
        return await context.abort(code, message)

    return grpc.unary_unary_rpc_method_handler(handle)


def _inputs(request: protocol.ModelInferRequest) -> list[Tensor]:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise RequestError(
            f"The request has {len(request.inputs)} inputs, but {len(raw)} raw_input_contents. Give one for each."
        )
    tensors = []
    for index, given in enumerate(request.inputs):
        check_parameters(given.name, given.parameters)
        filled = given.contents.ListFields() if given.HasField("contents") else []
        if raw and filled:
            raise RequestError(f"Input {quoted(given.name)} has both contents and raw_input_contents. Give only one.")
        field = _FIELDS.get(given.datatype)
        if wrong := [found.name for found, _ in filled if found.name != field]:
            raise RequestError(
                f"Input {quoted(given.name)} has its values in {wrong[0]}. "
                f"Put those of {quoted(given.datatype)} in {field or 'raw_input_contents'}."
            )
        content = raw[index] if raw else list(filled[0][1]) if filled else []
        tensors.append(Tensor(given.name, given.datatype, given.shape, content))
    return tensors


def _response(request: protocol.ModelInferRequest, answer: Answer) -> protocol.ModelInferResponse:
    response = protocol.ModelInferResponse(model_name=request.model_name, model_version=VERSION, id=request.id)
    response.parameters["engine"].string_param = answer.engine
    for name, array in answer.outputs.items():
        response.outputs.add(name=name, datatype=answer.datatypes[name], shape=array.shape)
        response.raw_output_contents.append(array.tobytes())
    return response
