"""Summaries of a study for those who would trade the winner for something else."""

from enginetune.api.engine import TradeOff
from enginetune.api.spec import Precision, TuningJobSpec
from enginetune.tuning.measure.timing import Timing
from enginetune.tuning.search.trial import Trial, cost_of, is_accurate


def pareto_front(trials: list[Trial], spec: TuningJobSpec) -> list[TradeOff]:
    """Lists the accurate trials that no other beats in both p99 latency and throughput, from the lowest latency up."""
    front: list[TradeOff] = []
    for point in sorted(_accurate(trials, spec), key=lambda point: (point.latency_ms.p99, -point.throughput)):
        if not front or point.throughput > front[-1].throughput:
            front.append(point)
    return front


def precision_by_batch(trials: list[Trial], spec: TuningJobSpec) -> list[TradeOff]:
    cells: dict[tuple[int, int], TradeOff] = {}
    for point in _accurate(sorted(trials, key=cost_of), spec):
        cells.setdefault((list(Precision).index(point.precision), point.batch_size), point)
    return [cells[cell] for cell in sorted(cells)]


def trade_off(trial: Trial, timing: Timing) -> TradeOff:
    assert trial.evaluation
    return TradeOff(
        trial=trial.number,
        backend=trial.candidate.backend,
        precision=trial.evaluation.precision,
        batch_size=trial.candidate.batch_size,
        concurrency=trial.candidate.concurrency,
        latency_ms=timing.latency_ms,
        throughput=timing.throughput,
    )


def _accurate(trials: list[Trial], spec: TuningJobSpec) -> list[TradeOff]:
    return [
        trade_off(trial, trial.evaluation.timing) for trial in trials if trial.evaluation and is_accurate(trial, spec)
    ]
