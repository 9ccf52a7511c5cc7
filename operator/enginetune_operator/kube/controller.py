"""The control loop that every kind of resource shares, with its queue of objects that need a look and its metrics."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import aiohttp
from prometheus_client import CollectorRegistry, Counter, Histogram

from enginetune.api.messages import redact
from enginetune_operator.kube.client import ApiError

# While new jobs keep coming, routine work slows to a trickle, and leaves the API server's time to them.
_BURST_SECONDS = 0.5
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Key(NamedTuple):
    """The namespace and the name of something to reconcile."""

    namespace: str
    name: str


class WorkQueue:
    """A queue of keys, each held once. Urgent ones go first, so a new job does not wait for a backlog."""

    def __init__(self) -> None:
        # Dictionaries keep their order, which sets do not.
        self._urgent: dict[Key, None] = {}
        self._routine: dict[Key, None] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._taken: set[Key] = set()
        self._changed = asyncio.Event()
        self._last_taken = {True: float("-inf"), False: float("-inf")}
        """The time at which a key was last taken, by whether it was urgent."""

    def add(self, key: Key, *, urgent: bool = False) -> None:
        if urgent or key in self._urgent:
            self._routine.pop(key, None)
            self._urgent[key] = None
        else:
            self._routine[key] = None
        self._changed.set()

    def add_later(self, key: Key, seconds: float | None) -> None:
        """Replaces the key's timer. None only cancels it."""
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if seconds is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(seconds, self.add, key)

    @asynccontextmanager
    async def take(self) -> AsyncIterator[Key]:
        while (key := self._pop()) is None:
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_BURST_SECONDS / 2 if self._routine else None):
                    await self._changed.wait()
        self._taken.add(key)
        try:
            yield key
        finally:
            self._taken.remove(key)
            self._changed.set()

    def _pop(self) -> Key | None:
        now = time.monotonic()
        held_back = all(now - taken < _BURST_SECONDS for taken in self._last_taken.values())
        for waiting in (self._urgent,) if held_back else (self._urgent, self._routine):
            if key := next((key for key in waiting if key not in self._taken), None):
                del waiting[key]
                self._last_taken[waiting is self._urgent] = now
                return key
        return None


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
        self._failures: dict[Key, int] = {}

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
            self._failures.pop(key, None)
            return recheck
        self._failures[key] = self._failures.get(key, 0) + 1
        return float(min(0.1 * 2 ** min(self._failures[key], 10), _LONGEST_BACKOFF))


def timed(reconcile: Reconciler, registry: CollectorRegistry) -> Reconciler:
    durations = Histogram(
        "enginetune_reconcile_duration_seconds",
        "The time of one look at a job, with its requests.",
        buckets=_BUCKETS,
        registry=registry,
    )
    errors = Counter(
        "enginetune_reconcile_errors", "Looks at a job that had to be repeated.", ["cause"], registry=registry
    )
    for cause in ("conflict", "api", "internal"):
        errors.labels(cause)

    async def reconcile_and_count(key: Key) -> float | None:
        try:
            with durations.time():
                return await reconcile(key)
        except Exception as error:
            errors.labels(cause_of(error)).inc()
            raise

    return reconcile_and_count


def cause_of(error: Exception) -> str:
    if isinstance(error, ApiError) and error.is_overtaken:
        return "conflict"
    return "api" if isinstance(error, ApiError | aiohttp.ClientError | TimeoutError) else "internal"
