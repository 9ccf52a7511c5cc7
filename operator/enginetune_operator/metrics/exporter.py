"""Answers a scrape from a fresh list of the jobs and engines, since a copy fed by a watch can miss a deletion.

Only the time that jobs spend queued, preparing and tuning is added up from the changes of their status.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import aiohttp
import kopf
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

import enginetune
from enginetune.api import labels
from enginetune.api.base import GROUP, VERSION
from enginetune_operator.kube.client import ApiError, Client, Manifest, path_of
from enginetune_operator.kube.health import Health
from enginetune_operator.metrics.fleet import EngineFacts, JobFacts, engine_series, job_series
from enginetune_operator.metrics.models import ModelFacts, model_series

F = TypeVar("F")

_PAGE = 100
# Anybody who can reach the port can scrape, and must not be able to load the API server through it.
_FRESH_SECONDS = 2
# Half of Prometheus's usual timeout. A slower list goes on, and serves the next scrape.
_WAIT_SECONDS = 5

log = logging.getLogger(__name__)
_ACTIVITIES = ("queued", "preparing", "tuning")


class Exporter(Collector):
    """Answers Prometheus's scrapes of the operator."""

    def __init__(self, client: Client, namespaces: Sequence[str], health: Health, registry: CollectorRegistry) -> None:
        self._client, self._namespaces, self._health, self._registry = client, namespaces, health, registry
        self._stopwatch = Stopwatch()
        self._series: list[Metric] = []
        self._listing: asyncio.Task[None] | None = None
        self._fresh_until = 0.0
        self._listed_at = 0.0
        registry.register(self)
        ProcessCollector(registry=registry)

    def watch(self, registry: kopf.OperatorRegistry) -> None:
        @kopf.on.event(GROUP, VERSION, "tuningjobs", registry=registry)
        async def time_activity(event: kopf.RawEvent, **_: Any) -> None:
            document: Manifest = dict(event["object"])
            if event["type"] == "DELETED":
                self._stopwatch.forget(document["metadata"]["uid"], time.monotonic())
            else:
                self._stopwatch.see(JobFacts.of(document), time.monotonic())

    async def answer(self, _: web.Request) -> web.Response:
        if not self._listing or (self._listing.done() and time.monotonic() > self._fresh_until):
            self._listing = asyncio.create_task(self._list())
        await asyncio.wait([self._listing], timeout=_WAIT_SECONDS)
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self._registry), headers=headers)

    def collect(self) -> Iterator[Metric]:
        now = time.monotonic()
        info = GaugeMetricFamily("enginetune_operator_info", "1, with the operator's version.", labels=["version"])
        info.add_metric([enginetune.__version__], 1)
        watches = GaugeMetricFamily("enginetune_watch_up", "Whether a resource is being watched.", labels=["resource"])
        stale = {path.rpartition("/")[2] for path in self._health.stale(now)}
        for resource in sorted({path.rpartition("/")[2] for path in self._health.opened}):
            watches.add_metric([resource], resource not in stale)
        listed = GaugeMetricFamily(
            "enginetune_list_timestamp_seconds", "When the series of jobs and engines were read.", self._listed_at
        )
        yield from (info, watches, listed, self._stopwatch.series(now), *self._series)

    async def _list(self) -> None:
        """While the API server does not answer, the last series stay, so that no alert resolves by accident."""
        started = time.monotonic()
        try:
            scopes: list[str | None] = [*self._namespaces] or [None]
            jobs = [job for scope in scopes for job in await self._read("tuningjobs", scope, JobFacts.of)]
            models = [each for scope in scopes for each in await self._read("tunedmodels", scope, ModelFacts.of)]
            engines = await self._read("engines", None, EngineFacts.of, f"!{labels.FORMER_NAMESPACE}")
        except (ApiError, aiohttp.ClientError, TimeoutError) as error:
            log.warning("The jobs and engines cannot be listed for the metrics: %r", error)
        else:
            served = [engine for engine in engines if not self._namespaces or engine.slot.namespace in self._namespaces]
            self._series, self._listed_at = (
                [*job_series(jobs), *model_series(models), *engine_series(served)],
                time.time(),
            )
            self._stopwatch.keep_only({job.uid for job in jobs}, started)
        finally:
            self._fresh_until = time.monotonic() + _FRESH_SECONDS

    async def _read(
        self, plural: str, namespace: str | None, facts: Callable[[Manifest], F], selector: str = ""
    ) -> list[F]:
        """A page at a time, so that memory holds only the facts of the whole list."""
        found: list[F] = []
        query = {"limit": str(_PAGE), "labelSelector": selector}
        while True:
            page = await self._client.call("GET", path_of(plural, namespace), None, **query)
            for document in page["items"]:
                # One object from another release must not take the series of all others with it.
                with suppress(ValueError):
                    found.append(facts(document))
            if not page["metadata"].get("continue"):
                return found
            query["continue"] = page["metadata"]["continue"]


class _Lap(NamedTuple):
    namespace: str
    activity: str | None
    since: float


class Stopwatch:
    """Measures how long jobs take, from the changes that the operator sees."""

    def __init__(self) -> None:
        self._laps: dict[str, _Lap] = {}
        self._seconds: defaultdict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(_ACTIVITIES, 0.0))

    def see(self, job: JobFacts, now: float) -> None:
        self.forget(job.uid, now)
        self._laps[job.uid] = _Lap(job.namespace, job.activity, now)

    def forget(self, uid: str, now: float) -> None:
        if (lap := self._laps.pop(uid, None)) and lap.activity:
            self._seconds[lap.namespace][lap.activity] += now - lap.since

    def keep_only(self, uids: Collection[str], listed_at: float) -> None:
        """Forgets the other jobs. A watch that had to start over does not tell what was deleted in between."""
        for uid in [uid for uid, lap in self._laps.items() if uid not in uids and lap.since < listed_at]:
            self.forget(uid, listed_at)

    def series(self, now: float) -> Metric:
        namespaces = {lap.namespace for lap in self._laps.values()}
        for namespace in self._seconds.keys() - namespaces:
            del self._seconds[namespace]
        totals = {namespace: dict(self._seconds[namespace]) for namespace in namespaces}
        for lap in self._laps.values():
            if lap.activity:
                totals[lap.namespace][lap.activity] += now - lap.since
        family = CounterMetricFamily(
            "enginetune_job_activity_seconds",
            "The time that jobs have spent queued, preparing and tuning.",
            labels=("namespace", "activity"),
        )
        for namespace, seconds in totals.items():
            for activity, total in seconds.items():
                # Whole milliseconds: a sum in another order can be a hair lower, which would count as a restart.
                family.add_metric([namespace, activity], round(total, 3))
        return family
