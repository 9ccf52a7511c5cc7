"""enginetune-operator SETTINGS.yaml"""

import argparse
import asyncio
import logging
from pathlib import Path

import kopf
import yaml
from aiohttp import web

from enginetune_operator.client import path_of
from enginetune_operator.controller import Controller
from enginetune_operator.handlers import WATCHED, kopf_registry, kopf_settings
from enginetune_operator.health import PORT, Health
from enginetune_operator.settings import Settings


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs the TuningJobs of a cluster. The Helm chart starts it.")
    parser.add_argument("settings", type=Path, help="the settings file that the chart renders")
    path = parser.parse_args().settings
    try:
        settings = Settings.model_validate(yaml.safe_load(path.read_bytes()))
    except (OSError, ValueError, yaml.YAMLError) as error:
        parser.error(f"cannot use {path}; check the chart's values: {error}")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s %(message)s")
    # kopf would log a line for every event that it handles.
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)
    try:
        asyncio.run(_serve(settings))
    except kopf.LoginError as error:
        parser.error(str(error))


async def _serve(settings: Settings) -> None:
    controller = Controller(settings)
    scopes: list[str | None] = [*settings.namespaces] or [None]
    health = Health([path_of(plural, scope) for plural in WATCHED for scope in scopes], controller.busy_since)
    app = web.Application()
    app.router.add_get("/healthz", health.answer)
    server = web.AppRunner(app, access_log=None)
    await server.setup()
    await web.TCPSite(server, port=PORT).start()
    working = asyncio.create_task(controller.run())
    try:
        await kopf.operator(
            registry=kopf_registry(controller, health),
            settings=kopf_settings(),
            standalone=True,
            clusterwide=not settings.namespaces,
            namespaces=settings.namespaces,
        )
    finally:
        working.cancel()
        await server.cleanup()
