"""Passes connections on to the store, for a team that may forward ports only in its own namespace. It holds no keys."""

import asyncio
import time
from contextlib import closing, suppress
from typing import Annotated
from urllib.parse import urlsplit

import typer

_CHUNK_BYTES = 2**18


def relay(
    endpoint: Annotated[str, typer.Argument(help="The URL of the store's gateway.")],
    port: Annotated[int, typer.Option(help="Where to listen.")],
    address: Annotated[str, typer.Option(help="Empty means every address.")] = "",
    idle: Annotated[float, typer.Option(help="It ends after this many seconds without traffic.")] = 900,
) -> None:
    """Pass connections on to the store."""
    store, last_used = urlsplit(endpoint), time.monotonic()

    async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        nonlocal last_used
        with suppress(OSError), closing(sink):
            while chunk := await source.read(_CHUNK_BYTES):
                last_used = time.monotonic()
                sink.write(chunk)
                await sink.drain()

    async def connect(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with suppress(OSError), closing(to_client):
            from_store, to_store = await asyncio.open_connection(store.hostname, store.port or 80)
            await asyncio.gather(copy(from_client, to_store), copy(from_store, to_client))

    async def serve() -> None:
        with closing(await asyncio.start_server(connect, address or None, port)):
            while (left := last_used + idle - time.monotonic()) > 0:
                await asyncio.sleep(left)

    asyncio.run(serve())
