"""The routes for probes and for Prometheus. They need no key."""

from http import HTTPStatus

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from enginetune.serve.front.routes.inference import MODEL_PATHS, check_model
from enginetune.serve.front.service import Service
from enginetune.serve.metrics import Metrics


def routes(service: Service) -> list[web.RouteDef]:
    async def live(_: web.Request) -> web.Response:
        return _health("live", service.is_live)

    async def ready(_: web.Request) -> web.Response:
        return _health("ready", service.is_ready)

    async def model_ready(request: web.Request) -> web.Response:
        check_model(request, service)
        return _health("ready", service.is_ready, name=service.model)

    metrics = Metrics(service.model, service.board, lambda: service.engine.record, service.setup.supervisor)
    return [
        web.get("/v2/health/live", live),
        web.get("/v2/health/ready", ready),
        *(web.get(f"{model}/ready", model_ready) for model in MODEL_PATHS),
        web.get("/metrics", make_aiohttp_handler(metrics.registry)),
    ]


def _health(question: str, is_well: bool, **more: str) -> web.Response:
    status = HTTPStatus.OK if is_well else HTTPStatus.SERVICE_UNAVAILABLE
    return web.json_response({**more, question: is_well}, status=status)
