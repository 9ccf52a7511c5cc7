"""A pod's Prometheus metrics. The scrape adds the namespace and the pod."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from enginetune.api.status import Leader, TrialCounts

if TYPE_CHECKING:
    from enginetune.tuning.search.trial import Trial

_LABELS = ("tuning_job", "target")
# From a small model's session to a large one's TensorRT build.
_BUILD_BUCKETS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_MEASURE_BUCKETS = (0.1, 0.3, 1, 3, 10, 30)


class WorkerMetrics(Collector):
    """The metrics of one pod."""

    def __init__(self, job: str, target: str | None, best: Callable[[], Leader | None]) -> None:
        """`target` is None in the pod that prepares the model, which has only the series of the store."""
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
            self._measures.labels(*self._key).observe(figures.gate_seconds + figures.measure_seconds)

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
