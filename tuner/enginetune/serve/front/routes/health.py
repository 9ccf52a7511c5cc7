"""The routes for probes, the operator and Prometheus. They need no key."""

from http import HTTPStatus

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from enginetune.api.serving import STATUS_PATH, ServerReport
from enginetune.api.spec import Traffic
from enginetune.model.inputs.calls import usual_size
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

    async def status(_: web.Request) -> web.Response:
        return web.json_response(text=_report(service).to_json())

    metrics = Metrics(service.model, service.board, lambda: service.engine.record, service.setup.supervisor)
    return [
        web.get("/v2/health/live", live),
        web.get("/v2/health/ready", ready),
        *(web.get(f"{model}/ready", model_ready) for model in MODEL_PATHS),
        web.get(STATUS_PATH, status),
        web.get("/metrics", make_aiohttp_handler(metrics.registry)),
    ]


def _report(service: Service) -> ServerReport:
    engine, record = service.engine, service.engine.record
    mix = {each.size: each.share for each in record.traffic if each.share}
    usual = {usual_size(engine.signature, record.batch_size): 1.0}
    return ServerReport(
        engine=record.name,
        digest=engine.digest,
        following=service.following.digest,
        setback=service.following.setback,
        calls=engine.sizes.of_all_fronts(),
        tuned_for=[
            Traffic(rows=size.rows if engine.signature.batch_dim else None, dims=size.dims, share=share)
            for size, share in (mix or usual).items()
        ],
        sizes=record.domain.sizes,
    )


def _health(question: str, is_well: bool, **more: str) -> web.Response:
    status = HTTPStatus.OK if is_well else HTTPStatus.SERVICE_UNAVAILABLE
    return web.json_response({**more, question: is_well}, status=status)
