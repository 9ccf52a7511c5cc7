"""The health check, which fails if the operator no longer hears from the cluster or acts on what it hears."""

import time
from collections.abc import Iterable, Mapping
from types import SimpleNamespace

import aiohttp
from aiohttp import web

from enginetune_operator.kube.controller import Key

PORT = 8080
# The API server ends each watch after this long, so a healthy one keeps being opened anew even in a quiet cluster.
WATCH_SECONDS = 30

_STALE_SECONDS = 3 * WATCH_SECONDS
_HUNG_SECONDS = 600


class Health:
    """Tracks the watches and the reconcilers, and answers the health probe."""

    def __init__(self, watched_paths: Iterable[str], busy_since: Mapping[Key, float]) -> None:
        self.opened: dict[str, float | None] = dict.fromkeys(watched_paths)
        self._busy_since = busy_since

    def trace(self) -> aiohttp.TraceConfig:
        """Returns a trace for kopf's session, as kopf itself does not tell how its watches fare."""

        async def note(_: aiohttp.ClientSession, __: SimpleNamespace, call: aiohttp.TraceRequestEndParams) -> None:
            if call.response.ok and call.url.query.get("watch") and call.url.path in self.opened:
                self.opened[call.url.path] = time.monotonic()

        trace = aiohttp.TraceConfig()
        trace.on_request_end.append(note)
        return trace

    def stale(self, now: float) -> list[str]:
        return [path for path, at in self.opened.items() if at is None or now - at > _STALE_SECONDS]

    def faults(self, now: float) -> list[str]:
        hung = [key for key, at in self._busy_since.items() if now - at > _HUNG_SECONDS]
        return [f"no watch on {path}" for path in self.stale(now)] + [f"stuck on {'/'.join(key)}" for key in hung]

    async def answer(self, _: web.Request) -> web.Response:
        faults = self.faults(time.monotonic())
        return web.Response(status=503 if faults else 200, text="\n".join(faults) or "ok")
