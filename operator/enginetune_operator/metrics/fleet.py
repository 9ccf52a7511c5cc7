"""The series that follow from TuningJobs and Engines alone. So they go with their object, and outlast the operator."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from enginetune.api.catalog import CURRENT, Entry, Slot
from enginetune.api.engine import Hold
from enginetune.api.status import Phase
from enginetune_operator.kube.client import Manifest, to_moment
from enginetune_operator.tuningjob.observed import Observed

# Prometheus keeps the label `job` for the scrape.
_JOB = ("namespace", "tuning_job")
_SLOT = Slot._fields
_STATES = ("current", "superseded", "regressed", "held")
_WAITING = frozenset({"NamespaceBusy", "Queued", "QuotaExceeded", "Unschedulable"})


@dataclass(frozen=True)
class JobFacts:
    """The little that the series need of a TuningJob."""

    uid: str
    namespace: str
    name: str
    phase: Phase
    reason: str
    stalled: bool
    created: int
    completed: int
    gpu_seconds: int
    trials: dict[tuple[str, str], int]
    """The number of trials, by target and outcome."""
    activity: str | None
    """The activity: queued, preparing or tuning. None while the job is stalled or suspended, and once it has ended."""

    @classmethod
    def of(cls, document: Manifest) -> Self:
        metadata, status = document["metadata"], Observed(document, now=0).status
        conditions = {condition.type: condition for condition in status.conditions}
        reason = conditions["Ready"].reason if "Ready" in conditions else status.phase.value
        stalled = "Stalled" in conditions and conditions["Stalled"].status == "True"
        activity = None
        if not stalled and status.phase in (Phase.PENDING, Phase.PREPARING, Phase.TUNING):
            activity = "queued" if reason in _WAITING or status.phase is Phase.PENDING else status.phase.lower()
        return cls(
            uid=metadata["uid"],
            namespace=metadata["namespace"],
            name=metadata["name"],
            phase=status.phase,
            reason=reason,
            stalled=stalled and status.phase is not Phase.FAILED,
            created=to_moment(metadata["creationTimestamp"]),
            completed=to_moment(status.completion_time),
            gpu_seconds=status.gpu_seconds or 0,
            trials={(target.name, outcome): count for target in status.targets for outcome, count in target.trials},
            activity=activity,
        )


@dataclass(frozen=True)
class EngineFacts:
    """The little that the series need of an Engine."""

    slot: Slot
    state: str
    created: int
    current: Entry | None
    """The whole entry, if the engine is current."""
    unchecked: bool = False
    """True if the engine is held back since no check reached a verdict."""
    is_unknown: bool = False
    """True if its labels do not say whether it was admitted."""

    @classmethod
    def of(cls, document: Manifest) -> Self:
        entry = Entry.of_object(document)
        is_current = (document["metadata"].get("labels") or {}).get(CURRENT) == "true"
        held = "regressed" if entry.state.regressed else "held"
        state = "current" if is_current else held if entry.held_back else "superseded"
        unchecked = state == "held" and entry.state.held in (Hold.INCONCLUSIVE, Hold.NOT_COMPARED, Hold.UNCHECKED)
        current = entry if is_current else None
        return cls(entry.slot, state, to_moment(entry.created), current, unchecked, entry.state.is_unknown)


def job_series(jobs: Sequence[JobFacts]) -> Iterator[Metric]:
    counts = _gauge("jobs", "TuningJobs, by phase.", "namespace", "phase")
    found = Counter((job.namespace, job.phase) for job in jobs)
    for namespace in sorted({job.namespace for job in jobs}):
        for phase in Phase:
            counts.add_metric([namespace, phase], found[namespace, phase])
    status = _gauge("job_status", "1, with the job's phase and the reason for it.", *_JOB, "phase", "reason")
    stalled = _gauge("job_stalled", "Whether the job waits for somebody to act.", *_JOB)
    created = _gauge("job_creation_timestamp_seconds", "When the job was created.", *_JOB)
    completed = _gauge("job_completion_timestamp_seconds", "When the job succeeded or failed.", *_JOB, "phase")
    trials = _gauge("job_trials", "Finished trials over all workers.", *_JOB, "target", "outcome")
    # For each job: a sum by namespace would fall when a job is deleted, which Prometheus takes for a restart.
    gpu = CounterMetricFamily("enginetune_job_gpu_seconds", "How long the job's pods have held GPUs.", labels=_JOB)
    for job in jobs:
        key = [job.namespace, job.name]
        status.add_metric([*key, job.phase, job.reason], 1)
        stalled.add_metric(key, job.stalled)
        created.add_metric(key, job.created)
        gpu.add_metric(key, job.gpu_seconds)
        if job.completed:
            completed.add_metric([*key, job.phase], job.completed)
        for (target, outcome), count in job.trials.items():
            trials.add_metric([*key, target, outcome], count)
    yield from (counts, status, stalled, created, completed, trials, gpu)


def engine_series(engines: Sequence[EngineFacts]) -> Iterator[Metric]:
    counts = _gauge("engines", "Engines in the catalog.", "namespace", "standing")
    found = Counter((engine.slot.namespace, engine.state) for engine in engines)
    for namespace in sorted({engine.slot.namespace for engine in engines}):
        for state in _STATES:
            counts.add_metric([namespace, state], found[namespace, state])
    # The newest of each slot: while the label moves, two can be current, and a series must not appear twice.
    in_order = sorted(engines, key=lambda engine: engine.created)
    regression = _gauge(
        "engine_regression_timestamp_seconds", "When an engine was last held back as regressed.", *_SLOT
    )
    for slot, at in {engine.slot: engine.created for engine in in_order if engine.state == "regressed"}.items():
        regression.add_metric(slot, at)
    unchecked = _gauge(
        "engine_unchecked_timestamp_seconds", "When an engine was last held back without a verdict.", *_SLOT
    )
    for slot, at in {engine.slot: engine.created for engine in in_order if engine.unchecked}.items():
        unchecked.add_metric(slot, at)
    unknown = _gauge("engine_state_unknown", "1 while the state of one of a slot's engines is unknown.", *_SLOT)
    for slot in dict.fromkeys(engine.slot for engine in in_order if engine.is_unknown):
        unknown.add_metric(slot, 1)
    yield from (counts, regression, unchecked, unknown)
    yield from _current_series({engine.slot: engine.current for engine in in_order if engine.current})


def _current_series(current: dict[Slot, Entry]) -> Iterator[Metric]:
    details = ("engine", "device", "backend", "runtime_version", "precision")
    info = _gauge("engine_info", "1, with what the current engine is.", *_SLOT, *details)
    latency = _gauge("engine_latency_seconds", "The time of a call of the current engine.", *_SLOT, "percentile")
    throughput = _gauge("engine_throughput_samples_per_second", "The throughput of the current engine.", *_SLOT)
    speedup = _gauge("engine_speedup_ratio", "The current engine's speed over that of the untuned model.", *_SLOT)
    error = _gauge("engine_error_ratio", "The current engine's relative error.", *_SLOT)
    for slot, entry in current.items():
        spec = entry.spec
        info.add_metric([*slot, entry.name, spec.device.name, spec.backend, spec.runtime_version, spec.precision], 1)
        latency.add_metric([*slot, "50"], spec.latency_ms.p50 / 1000)
        latency.add_metric([*slot, "99"], spec.latency_ms.p99 / 1000)
        throughput.add_metric(slot, spec.throughput)
        if spec.accuracy and spec.accuracy.relative_error is not None:
            error.add_metric(slot, spec.accuracy.relative_error)
        if spec.speedup:
            speedup.add_metric(slot, spec.speedup.value)
    yield from (info, latency, throughput, speedup, error)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"enginetune_{name}", meaning, labels=labels)
