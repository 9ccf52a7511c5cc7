"""enginetune-operator SETTINGS.yaml"""

import argparse
import asyncio
from pathlib import Path

import kopf
import yaml
from aiohttp import web
from prometheus_client import CollectorRegistry

from enginetune import logs
from enginetune_operator.handlers import WATCHED, Controllers, kopf_registry, kopf_settings
from enginetune_operator.kube.client import ApiError, Client, path_of
from enginetune_operator.kube.health import PORT, Health
from enginetune_operator.metrics.exporter import Exporter
from enginetune_operator.settings import Settings
from enginetune_operator.store.secrets import with_keys
from enginetune_operator.tenants import Tenants


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs the TuningJobs of a cluster. The Helm chart starts it.")
    parser.add_argument("settings", type=Path, help="the settings file that the chart renders")
    path = parser.parse_args().settings
    try:
        settings = Settings.model_validate(yaml.safe_load(path.read_bytes()))
    except (OSError, ValueError, yaml.YAMLError) as error:
        parser.error(f"cannot use {path}; check the chart's values: {error}")
    logs.for_pod()
    try:
        asyncio.run(_serve(settings))
    except (kopf.LoginError, ApiError, ValueError) as error:
        parser.error(f"cannot start: {error}")


async def _serve(settings: Settings) -> None:
    metrics, client = CollectorRegistry(), Client()
    settings = await with_keys(client, settings)
    controllers = Controllers(client, settings, await Tenants.load(client, settings), metrics)
    scopes: list[str | None] = [*settings.namespaces] or [None]
    paths = [path_of(plural, scope) for plural in WATCHED for scope in scopes]
    paths += [path_of(plural) for plural in ("engines", "namespaces", "nodes")]
    health = Health(paths, controllers.busy_since)
    exporter = Exporter(controllers.client, settings.namespaces, health, metrics)
    handlers = kopf_registry(controllers, health)
    exporter.watch(handlers)
    app = web.Application()
    app.router.add_get("/healthz", health.answer)
    app.router.add_get("/metrics", exporter.answer)
    server = web.AppRunner(app, access_log=None)
    await server.setup()
    await web.TCPSite(server, port=PORT).start()
    working = asyncio.create_task(controllers.run())
    try:
        await kopf.operator(
            registry=handlers,
            settings=kopf_settings(),
            standalone=True,
            clusterwide=not settings.namespaces,
            namespaces=settings.namespaces,
        )
    finally:
        working.cancel()
        await server.cleanup()
