"""The HTTP routes of the Open Inference Protocol."""

from aiohttp import web

from enginetune.serve.front import protocol
from enginetune.serve.front.routes import inference_body
from enginetune.serve.front.routes.http import Reply, guarded, inference
from enginetune.serve.front.service import Service, Ticket

MODEL_PATHS = ("/v2/models/{name:[^/]+}", "/v2/models/{name:[^/]+}/versions/{version}")


def routes(service: Service) -> list[web.RouteDef]:
    async def server_metadata(_: web.Request) -> web.Response:
        return web.json_response(protocol.SERVER_METADATA)

    async def model_metadata(request: web.Request) -> web.Response:
        check_model(request, service)
        return web.json_response(protocol.model_metadata(service))

    async def model_config(request: web.Request) -> web.Response:
        check_model(request, service)
        return web.json_response(protocol.model_config(service))

    return [
        *(web.post(f"{model}/infer", inference(service, _infer)) for model in MODEL_PATHS),
        *(web.get(model, guarded(service, model_metadata)) for model in MODEL_PATHS),
        *(web.get(f"{model}/config", guarded(service, model_config)) for model in MODEL_PATHS),
        *(web.get(path, guarded(service, server_metadata)) for path in ("/v2", "/v2/")),
    ]


def check_model(request: web.Request, service: Service) -> None:
    service.check_model(request.match_info["name"], request.match_info.get("version", ""))


async def _infer(request: web.Request, body: bytes, ticket: Ticket) -> Reply:
    check_model(request, ticket.service)
    decoded = await inference_body.decode(body, request.headers.get(inference_body.JSON_LENGTH_HEADER), ticket.hold)
    outputs = await protocol.infer(ticket, decoded.inputs, list(decoded.outputs), decoded.prompt_name)
    return await inference_body.encode(decoded, outputs, ticket.service.model, ticket.engine.record.name, ticket.hold)
