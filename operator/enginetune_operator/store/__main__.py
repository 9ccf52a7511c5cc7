"""Runs the gateway: before the bundled SeaweedFS with --bundled, or before a bucket of your own with --credentials."""

import argparse
import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest

from enginetune import logs
from enginetune.api.units import to_bytes
from enginetune.store.tenant import EARLIER_SECRET_KEYS, KEY_ID, SECRET_KEY
from enginetune_operator.store.bucket import Bucket
from enginetune_operator.store.gateway import Gateway
from enginetune_operator.store.keeper import Keeper
from enginetune_operator.store.quotas import Quotas


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="s3://BUCKET/PREFIX")
    parser.add_argument("--host", help="by default every address")
    parser.add_argument("--port", type=int, required=True)
    place = parser.add_mutually_exclusive_group(required=True)
    place.add_argument("--credentials", type=Path, help="a mounted Secret with the bucket's keys")
    place.add_argument("--bundled", help="the URL of SeaweedFS's S3 server")
    disk = parser.add_argument_group("the bundled store's disk")
    disk.add_argument("--folder", type=Path)
    disk.add_argument("--size", type=to_bytes, help="of the volume's claim")
    disk.add_argument("--quota", default="100%", help="a size, or a percentage of the disk")
    disk.add_argument("--namespace-quota", action="append", default=[], metavar="NAMESPACE=QUOTA")
    disk.add_argument("--master", default="http://127.0.0.1:9333")
    disk.add_argument("--volume-server", default="http://127.0.0.1:8080")
    disk.add_argument("--metrics-port", type=int, default=9090)
    disk.add_argument("--interval", type=float, default=60, help="the seconds between two compactions")
    options = parser.parse_args()
    logs.for_pod()
    app = _application(options)
    web.run_app(app, host=options.host, port=options.port, access_log=None, print=None, shutdown_timeout=5)


async def _application(options: argparse.Namespace) -> web.Application:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=10),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )
    keys = {name: os.environ[name].strip() for name in (KEY_ID, SECRET_KEY)}

    def variables() -> Mapping[str, str]:
        if options.bundled:
            return keys | {"AWS_ENDPOINT": options.bundled}
        # They are read for each request, since the kubelet replaces the files when the Secret changes.
        return {path.name: path.read_text().strip() for path in options.credentials.glob("AWS_*")}

    store, quotas = urlsplit(options.store), None
    bucket = Bucket(store.netloc, variables, session)
    if options.folder:
        keeper = Keeper(options.folder, options.master, options.volume_server, session, options.size)
        quotas = Quotas(bucket, keeper, options.quota, dict(each.split("=") for each in options.namespace_quota))

    async def lifetime(_: web.Application) -> AsyncIterator[None]:
        async with session:
            tending = asyncio.create_task(_tend(quotas, options)) if quotas else None
            yield
            if tending:
                tending.cancel()

    base = f"{store.path.strip('/')}/".lstrip("/")
    secrets = [keys[SECRET_KEY], *os.environ.get(EARLIER_SECRET_KEYS, "").split()]
    app = web.Application(handler_args={"auto_decompress": False})
    app.cleanup_ctx.append(lifetime)
    app.router.add_route(
        "*", "/{path:.*}", Gateway(bucket, base, keys[KEY_ID], secrets, options.bundled, quotas).handle
    )
    return app


async def _tend(quotas: Quotas, options: argparse.Namespace) -> None:
    """Serves the metrics, and keeps the store tidy."""
    registry = CollectorRegistry()
    registry.register(quotas)

    async def answer(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": "text/plain; version=0.0.4"})

    metrics = web.Application()
    metrics.router.add_get("/metrics", answer)
    server = web.AppRunner(metrics, access_log=None)
    await server.setup()
    await web.TCPSite(server, options.host, options.metrics_port).start()
    await quotas.tend(options.interval)


if __name__ == "__main__":
    main()
