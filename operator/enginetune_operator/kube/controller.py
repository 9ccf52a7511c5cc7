"""The control loop that every kind of resource shares."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable

import aiohttp

from enginetune.api.messages import redact
from enginetune_operator.kube.client import ApiError
from enginetune_operator.kube.queue import Key, WorkQueue

Reconciler = Callable[[Key], Awaitable[float | None]]
"""Brings what a key names to its desired state. Returns in how many seconds to look again, if at all."""

_LONGEST_BACKOFF = 30

log = logging.getLogger(__name__)


class Controller:
    """Calls a reconciler for each key in its queue, and again with back-off after a failure."""

    def __init__(self, kind: str, reconcile: Reconciler, workers: int = 1) -> None:
        self.queue = WorkQueue()
        self.busy_since: dict[Key, float] = {}
        self._kind, self._reconcile, self._workers = kind, reconcile, workers
        self._failures: Counter[Key] = Counter()

    async def run(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(self._workers)))

    async def _work(self) -> None:
        while True:
            async with self.queue.take() as key:
                self.busy_since[key] = time.monotonic()
                self.queue.add_later(key, await self._attempt(key))
                del self.busy_since[key]

    async def _attempt(self, key: Key) -> float | None:
        """Returns in how many seconds to look again. One key's trouble never stops the others."""
        try:
            recheck = await self._reconcile(key)
        except (ApiError, aiohttp.ClientError, TimeoutError) as error:
            level = logging.DEBUG if isinstance(error, ApiError) and error.is_overtaken else logging.WARNING
            log.log(level, "%s %s/%s: %s", self._kind, *key, redact(repr(error)))
        except Exception:
            log.exception("%s %s/%s: reconciling failed", self._kind, *key)
        else:
            del self._failures[key]
            return recheck
        self._failures[key] += 1
        return float(min(0.1 * 2 ** min(self._failures[key], 10), _LONGEST_BACKOFF))
