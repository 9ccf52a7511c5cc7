"""A server's Prometheus metrics, summed over its processes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

import psutil
from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from enginetune.api.engine import StoredEngine
from enginetune.serve.board import Board, Column, Histogram
from enginetune.serve.limits import family

_PREFIX = "enginetune_serve_"


class Metrics(Collector):
    """The series of one server. No label holds anything that a request said."""

    def __init__(self, model: str, board: Board, serving: Callable[[], StoredEngine], pid: int | None = None) -> None:
        """`pid` is that of the supervisor."""
        self._model, self._board, self._serving, self._pid = model, board, serving, pid
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        board, record = self._board, self._serving()
        # Every series starts at zero, or `rate` would miss its first event.
        yield self._counters("requests", "Inference requests.", ("protocol", "outcome"), board.requests)
        yield self._histogram("request_duration_seconds", "The time to answer a request.", board.request_seconds)
        yield self._histogram("queue_duration_seconds", "The time spent waiting for the engine.", board.queue_seconds)
        yield self._histogram("batch_duration_seconds", "The time of one call to the engine.", board.batch_seconds)
        yield self._histogram("batch_rows", "The rows in one call to the engine.", board.batch_rows)
        yield self._gauge("pending_requests", "Requests accepted and not yet answered.", sum(board.pending))
        yield self._gauge("request_memory_bytes", "The memory that requests and answers hold.", sum(board.held_bytes))
        yield self._counter("original_calls", "Batches that the original model answered.", board.original_calls)
        yield self._counter("swaps", "Engines that replaced another.", board.swaps)
        yield self._counter("restarts", "Processes of the server that crashed and were started again.", board.restarts)
        errors = {("poll",): board.poll_errors, ("load",): board.load_errors, ("proof",): board.refusals}
        yield self._counters("follow_errors", "Failures to find, load or prove the current engine.", ("stage",), errors)
        labels = {"engine": record.name, "backend": record.backend, "precision": record.precision}
        yield self._gauge("engine_info", "The engine that serves.", 1, **labels)
        yield from self._processes()

    def _counter(self, name: str, summary: str, column: Column) -> Metric:
        return self._counters(name, summary, (), {(): column})

    def _counters(self, name: str, summary: str, labels: tuple[str, ...], columns: Mapping[Any, Column]) -> Metric:
        metric = CounterMetricFamily(_PREFIX + name, summary, labels=["model", *labels])
        for values, column in columns.items():
            metric.add_metric([self._model, *values], sum(column))
        return metric

    def _gauge(self, name: str, summary: str, value: float, **labels: str) -> Metric:
        metric = GaugeMetricFamily(_PREFIX + name, summary, labels=["model", *labels])
        metric.add_metric([self._model, *labels.values()], value)
        return metric

    def _histogram(self, name: str, summary: str, histogram: Histogram) -> Metric:
        metric = HistogramMetricFamily(_PREFIX + name, summary, labels=["model"])
        bounds, counts = [*map(floatToGoString, histogram.bounds), "+Inf"], accumulate(map(sum, histogram.buckets))
        metric.add_metric([self._model], list(zip(bounds, counts, strict=True)), sum(histogram.total))
        return metric

    def _processes(self) -> Iterator[Metric]:
        processes, seconds, resident = family(self._pid), 0.0, 0
        for process in processes:
            with suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])  # With the times of children that have ended.
                resident += process.memory_info().rss
        yield CounterMetricFamily("process_cpu_seconds", "The CPU time of the server's processes.", seconds)
        yield GaugeMetricFamily("process_resident_memory_bytes", "The memory of the server's processes.", resident)
        yield GaugeMetricFamily("process_start_time_seconds", "When the server started.", processes[0].create_time())
