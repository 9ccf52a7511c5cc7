"""A server's Prometheus metrics."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from enginetune.api.engine import StoredEngine
from enginetune.serve.errors import Failure

OK = "ok"
CANCELLED = "cancelled"
_PROTOCOLS = ("http", "grpc")
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_ROWS = tuple(2**power for power in range(11))


class Metrics:
    """The series of one server. No label holds anything that a request said."""

    def __init__(self, model: str) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._model = model
        shared: dict[str, Any] = {"namespace": "enginetune_serve", "registry": self.registry}

        def counter(name: str, summary: str, *labels: str) -> Counter:
            return Counter(name, summary, ["model", *labels], **shared)

        def gauge(name: str, summary: str, *labels: str) -> Gauge:
            return Gauge(name, summary, ["model", *labels], **shared)

        def histogram(name: str, summary: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(name, summary, ["model"], buckets=buckets, **shared).labels(model)

        # Every series starts at zero, or `rate` would miss its first event.
        requests = counter("requests", "Inference requests.", "protocol", "outcome")
        self.requests = {
            (protocol, outcome): requests.labels(model, protocol, outcome)
            for protocol in _PROTOCOLS
            for outcome in (OK, CANCELLED, *Failure)
        }
        self.request_seconds = histogram("request_duration_seconds", "The time to answer a successful request.")
        self.queue_seconds = histogram("queue_duration_seconds", "The time that a request waited for the engine.")
        self.batch_seconds = histogram("batch_duration_seconds", "The time of one call to the engine.")
        self.batch_rows = histogram("batch_rows", "The rows in one call to the engine.", _ROWS)
        self.pending = gauge("pending_requests", "Requests accepted and not yet answered.").labels(model)
        self.original_calls = counter("original_calls", "Batches that the original model answered.").labels(model)
        self.swaps = counter("swaps", "Engines that replaced another.").labels(model)
        errors = counter("follow_errors", "Failures to find or to load the current engine.", "stage")
        self.poll_errors, self.load_errors = errors.labels(model, "poll"), errors.labels(model, "load")
        self._engine = gauge("engine_info", "The engine that serves.", "engine", "backend", "precision")

    def show_engine(self, record: StoredEngine) -> None:
        self._engine.clear()
        self._engine.labels(self._model, record.name, record.backend, record.precision).set(1)
