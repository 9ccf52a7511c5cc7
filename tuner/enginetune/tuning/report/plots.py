"""The two plots, as shapes placed in percent of their frame, so that text keeps its size at any width."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from enginetune.api.figures import Performance
from enginetune.api.spec import Goal, Precision
from enginetune.backends.registry import BASELINE
from enginetune.tuning.measure.timing import Timing
from enginetune.tuning.report.data import ReportData
from enginetune.tuning.report.numbers import number, tick
from enginetune.tuning.report.scale import Scale, fitting, linear
from enginetune.tuning.search.tradeoffs import pareto_front
from enginetune.tuning.search.trial import Outcome, Trial

# From the left and from the top.
Place = tuple[float, float]


@dataclass(frozen=True)
class Dot:
    """One trial in a plot."""

    place: Place
    precision: Precision
    rejected: bool
    winner: bool
    label: str


@dataclass(frozen=True)
class Axis:
    """An axis of a plot."""

    title: str
    ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class Rule:
    """A line across the plot."""

    at: float
    label: str


@dataclass(frozen=True)
class Plot:
    """The shapes of one plot."""

    x: Axis
    y: Axis
    dots: list[Dot]
    line: list[tuple[Place, Place]]
    baseline: Rule | None = None
    """The horizontal line of the untuned model."""
    limit: Rule | None = None
    """The vertical line of the latency limit. Everything to its right is out of bounds."""


def headline(figures: Timing | Performance, goal: Goal) -> float:
    """Returns the figure that the job was tuned for."""
    return figures.latency_ms.p50 if goal is Goal.LATENCY else figures.throughput


def progress(data: ReportData) -> Plot | None:
    """Plots each trial at the time that it ended, and the best within the limits up to then."""
    goal = data.job.spec.objective.goal
    timed = sorted(_timed(data), key=lambda pair: pair[0].clock)
    if not timed:
        return None
    end = max(trial.clock for trial in data.trials)
    unit, seconds = ("minutes", 60) if end > 300 else ("seconds", 1)
    baseline = _untuned(data, goal)
    # A logarithmic axis spreads the small values, which are the interesting ones only for latency.
    scale = fitting if goal is Goal.LATENCY else linear
    x, y = linear([end / seconds]), scale([*baseline, *(headline(timing, goal) for _, timing in timed)])

    def place(trial: Trial, timing: Timing) -> Place:
        return _across(x, trial.clock / seconds), _down(y, headline(timing, goal))

    corners: list[Place] = []
    best = float("inf")
    for trial, timing in timed:
        if trial.outcome is Outcome.COMPLETED and timing.usual_cost(goal) < best:
            best, (left, top) = timing.usual_cost(goal), place(trial, timing)
            corners += [(left, corners[-1][1]), (left, top)] if corners else [(left, top)]
    if corners:
        corners.append((_across(x, end / seconds), corners[-1][1]))
    return Plot(
        x=_axis(f"Search time, {unit}", x, _across),
        y=_axis("Median latency, ms" if goal is Goal.LATENCY else "Samples a second", y, _down),
        dots=_dots(data, place),
        line=list(pairwise(corners)),
        baseline=Rule(_down(y, baseline[0]), "untuned") if baseline else None,
    )


def _untuned(data: ReportData, goal: Goal) -> list[float]:
    """Returns the untuned model's figure, from its own trial if it has one.

    The finals may have met a slower machine, which would look like a gain.
    """
    if not (data.engine and (final := data.engine.baseline)):
        return []
    runtime = data.engine.baseline_backend or BASELINE
    for trial, timing in _timed(data):
        own = trial.candidate
        is_untuned = own.backend == runtime and not own.options and own.precision in (Precision.FP32, Precision.TF32)
        if is_untuned and (own.batch_size, own.concurrency) == (final.batch_size, final.concurrency):
            return [headline(timing, goal)]
    return [headline(final, goal)]


def front(data: ReportData) -> Plot | None:
    """Plots throughput against p99 latency, with a line through the accurate trials that no other beats in both."""
    objective, timed = data.job.spec.objective, _timed(data)
    if not timed:
        return None
    limit = objective.max_latency_ms
    x = fitting([limit or 0, *(timing.latency_ms.p99 for _, timing in timed)])
    y = linear(timing.throughput for _, timing in timed)

    def place(figures: Timing | Performance) -> Place:
        return _across(x, figures.latency_ms.p99), _down(y, figures.throughput)

    return Plot(
        x=_axis("p99 latency, ms", x, _across),
        y=_axis("Samples a second", y, _down),
        dots=_dots(data, lambda _, timing: place(timing)),
        line=list(pairwise(map(place, pareto_front(data.trials, data.job.spec)))),
        limit=Rule(_across(x, limit), f"limit {objective.max_latency}") if limit else None,
    )


def _timed(data: ReportData) -> list[tuple[Trial, Timing]]:
    return [(trial, trial.evaluation.timing) for trial in data.trials if trial.evaluation]


def _dots(data: ReportData, place: Callable[[Trial, Timing], Place]) -> list[Dot]:
    winner = data.winner
    dots = [
        Dot(
            place=place(trial, figures.timing),
            precision=figures.precision,
            rejected=trial.outcome is Outcome.REJECTED,
            winner=trial is winner,
            label=f"Trial {trial.number}: {number(figures.timing.latency_ms.p50)} ms, "
            f"{number(figures.timing.throughput)} samples a second\n{trial.candidate}",
        )
        for trial in data.trials
        if (figures := trial.evaluation)
    ]
    return sorted(dots, key=lambda dot: dot.winner)  # Drawn last, so that nothing covers it.


def _axis(title: str, scale: Scale, position: Callable[[Scale, float], float]) -> Axis:
    ticks = [(position(scale, value), tick(value)) for value in scale.ticks]
    return Axis(f"{title} (log scale)" if scale.logarithmic else title, ticks)


def _across(scale: Scale, value: float) -> float:
    return round(100 * scale.share(value), 2)


def _down(scale: Scale, value: float) -> float:
    return round(100 - 100 * scale.share(value), 2)
