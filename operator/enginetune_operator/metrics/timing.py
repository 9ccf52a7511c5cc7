"""Times the reconciler, counts its errors, and marks its log lines with their job."""

from http import HTTPStatus

import aiohttp
from prometheus_client import CollectorRegistry, Counter, Histogram

from enginetune.api import logs
from enginetune_operator.client import ApiError
from enginetune_operator.controller import Controller
from enginetune_operator.settings import Settings
from enginetune_operator.workqueue import Key

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class TimedController(Controller):
    def __init__(self, settings: Settings, registry: CollectorRegistry) -> None:
        super().__init__(settings)
        self._durations = Histogram(
            "enginetune_reconcile_duration_seconds",
            "The time of one look at a job, with its requests.",
            buckets=_BUCKETS,
            registry=registry,
        )
        self._errors = Counter(
            "enginetune_reconcile_errors", "Looks at a job that had to be repeated.", ["cause"], registry=registry
        )
        for cause in ("conflict", "api", "internal"):
            self._errors.labels(cause)

    async def _reconcile(self, key: Key) -> float | None:
        logs.about(namespace=key.namespace, job=key.name)
        try:
            with self._durations.time():
                return await super()._reconcile(key)
        except Exception as error:
            self._errors.labels(cause_of(error)).inc()
            raise


def cause_of(error: Exception) -> str:
    if isinstance(error, ApiError) and error.code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
        return "conflict"
    return "api" if isinstance(error, ApiError | aiohttp.ClientError | TimeoutError) else "internal"
