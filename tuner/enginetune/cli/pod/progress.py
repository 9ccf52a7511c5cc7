"""Shows the operator and Prometheus how a pod is doing. The scrape adds the namespace and the pod to each metric."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, MetricsHandler, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from enginetune.api.protocol import PROGRESS_PATH, Problem, Progress
from enginetune.api.status import Leader, TargetStatus, TrialCounts

if TYPE_CHECKING:
    from enginetune.tuning.search.trial import Trial

_LABELS = ("tuning_job", "target")
# From a small model's session to a large one's TensorRT build.
_BUILD_BUCKETS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_MEASURE_BUCKETS = (0.1, 0.3, 1, 3, 10, 30)

log = logging.getLogger(__name__)


class WorkerMetrics(Collector):
    """The metrics of one pod. The pod that prepares the model has no target, and only the series of the store."""

    def __init__(self, job: str, target: str | None, best: Callable[[], Leader | None]) -> None:
        self.registry = registry = CollectorRegistry()
        self._best = best
        self._key = (job, target or "")
        self._trials = Counter(
            "enginetune_worker_trials", "Trials that this pod has finished.", [*_LABELS, "outcome"], registry=registry
        )
        self._builds = Histogram(
            "enginetune_worker_build_duration_seconds",
            "The time to rewrite, build and load a trial's model.",
            _LABELS,
            buckets=_BUILD_BUCKETS,
            registry=registry,
        )
        self._measures = Histogram(
            "enginetune_worker_measure_duration_seconds",
            "The time to check a trial's accuracy and to time it.",
            _LABELS,
            buckets=_MEASURE_BUCKETS,
            registry=registry,
        )
        store_errors = Counter(
            "enginetune_worker_store_errors", "Probes that the store did not answer.", _LABELS, registry=registry
        )
        self.store_errors = store_errors.labels(*self._key)
        registry.register(self)
        ProcessCollector(registry=registry)
        if target:
            # From zero, since `rate` cannot see a series' first step.
            for outcome in TrialCounts.model_fields:
                self._trials.labels(*self._key, outcome)
            for histogram in (self._builds, self._measures):
                histogram.labels(*self._key)

    def count(self, trial: "Trial") -> None:
        self._trials.labels(*self._key, trial.outcome.value).inc()
        if figures := trial.evaluation:
            self._builds.labels(*self._key).observe(figures.rewrite_seconds + figures.build_seconds)
            self._measures.labels(*self._key).observe(figures.check_seconds + figures.measure_seconds)

    def collect(self) -> Iterator[Metric]:
        if not (best := self._best()):
            return
        for name, figure, value in (
            ("latency_seconds", "median latency", best.latency_ms.p50 / 1000),
            ("throughput_samples_per_second", "throughput", best.throughput),
        ):
            family = GaugeMetricFamily(
                f"enginetune_worker_best_{name}", f"The {figure} of the best trial so far.", labels=_LABELS
            )
            family.add_metric(self._key, value)
            yield family


class PodState:
    """The progress of a pod. The stage and the watch on the store write it, and the server reads it."""

    def __init__(self, job: str, target: str | None) -> None:
        self.target: TargetStatus | None = None
        self.problem: Problem | None = None
        self.metrics = WorkerMetrics(job, target, lambda: self.target.best_so_far if self.target else None)

    def trial(self, trial: "Trial") -> None:
        self.metrics.count(trial)
        figures = trial.evaluation
        result = f"{figures.timing.latency_ms.p50:g} ms" if figures and not trial.reason else trial.reason
        fields = {"trial": trial.number, "outcome": trial.outcome.value}
        log.info("Trial %d %s: %s: %s", trial.number, trial.outcome, trial.candidate, result, extra=fields)


@contextmanager
def serving(state: PodState, address: str, port: int) -> Iterator[None]:
    class Handler(MetricsHandler):
        registry = state.metrics.registry
        timeout = 10

        def do_GET(self) -> None:  # noqa: N802
            if self.path != PROGRESS_PATH:
                super().do_GET()
                return
            body = Progress(target=state.target, problem=state.problem).to_json().encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    class Server(ThreadingHTTPServer):
        # A pod's address may be of either family.
        address_family = socket.AF_INET6 if not address and socket.has_dualstack_ipv6() else socket.AF_INET

        def handle_error(self, request: object, client_address: object) -> None:
            log.debug("A reader of the progress hung up.", exc_info=True)

    try:
        server = Server((address, port), Handler)
    except OSError as error:
        log.warning("Cannot serve progress on port %d (%s). The result will be reported all the same.", port, error)
        yield
        return
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
