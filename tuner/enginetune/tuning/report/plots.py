"""Lays out the report's two plots, and its grid of precisions by batch sizes.

Shapes are placed in percent of their frame, so that text keeps its size at any width.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from enginetune.api.figures import Performance
from enginetune.api.spec import UNREDUCED, Goal, Precision
from enginetune.backends.registry import BASELINE
from enginetune.tuning.measure.timing import Timing
from enginetune.tuning.report.data import ReportData
from enginetune.tuning.report.numbers import number, tick
from enginetune.tuning.search.trial import Outcome, Trial, cost_of, is_accurate, pareto_front

# From the left and from the top.
Place = tuple[float, float]

# Beyond this ratio of the largest value to the smallest, the small ones would be a smear on a linear axis.
_LOGARITHMIC_FROM = 12
_MAX_TICKS = 6


@dataclass(frozen=True)
class Scale:
    """A linear or logarithmic axis."""

    ticks: tuple[float, ...]
    """The values of the ticks. The first and the last are the ends of the axis."""
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """Returns a value's position, from 0 at the first tick to 1 at the last."""
        low, high = self.ticks[0], self.ticks[-1]
        if self.logarithmic:
            return math.log(max(value, low) / low) / math.log(high / low)
        return (value - low) / (high - low)


def linear(values: Iterable[float]) -> Scale:
    """Returns a scale that starts at zero, so that lengths compare as the values do."""
    top = 1.02 * max(values, default=0) or 1
    power = 10 ** math.floor(math.log10(top / (_MAX_TICKS - 1)))
    step = next(factor * power for factor in (1, 2, 2.5, 5, 10, 20) if factor * power * (_MAX_TICKS - 1) >= top)
    return Scale(tuple(index * step for index in range(math.ceil(top / step) + 1)))


def fitting(values: Iterable[float]) -> Scale:
    positive = [value for value in values if value > 0]
    if not positive or max(positive) < _LOGARITHMIC_FROM * min(positive):
        return linear(positive)
    low, high = min(positive) / 1.02, max(positive) * 1.02
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    for factors in ((1, 2, 5), (1, 3)):
        rounds = [factor * 10.0**power for power in range(first - 1, last + 2) for factor in factors]
        start, end = max(r for r in rounds if r <= low), min(r for r in rounds if r >= high)
        if len(ticks := tuple(r for r in rounds if start <= r <= end)) <= _MAX_TICKS + 1:
            return Scale(ticks, logarithmic=True)
    step = math.ceil((last - first) / _MAX_TICKS)
    return Scale(tuple(10.0**power for power in range(first, last + step, step)), logarithmic=True)


@dataclass(frozen=True)
class Dot:
    """One trial in a plot."""

    place: Place
    precision: Precision
    rejected: bool
    winner: bool
    label: str


@dataclass(frozen=True)
class PlotAxis:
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

    x: PlotAxis
    y: PlotAxis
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
        is_untuned = own.backend == runtime and not own.options and own.precision in UNREDUCED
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


def _axis(title: str, scale: Scale, position: Callable[[Scale, float], float]) -> PlotAxis:
    ticks = [(position(scale, value), tick(value)) for value in scale.ticks]
    return PlotAxis(f"{title} (log scale)" if scale.logarithmic else title, ticks)


def _across(scale: Scale, value: float) -> float:
    return round(100 * scale.share(value), 2)


def _down(scale: Scale, value: float) -> float:
    return round(100 - 100 * scale.share(value), 2)


@dataclass(frozen=True)
class Cell:
    """One precision at one batch size."""

    text: str
    remark: str = ""
    share: float | None = None
    """The cell's figure over the largest in the grid, or None if it has no figure."""
    best: bool = False


@dataclass(frozen=True)
class Grid:
    """The table of precisions by batch sizes."""

    batch_sizes: list[int]
    rows: dict[Precision, list[Cell]]


def precision_grid(data: ReportData) -> Grid | None:
    spec = data.job.spec
    goal = spec.objective.goal
    # A trial within every limit speaks for its cell before a faster one that is not.
    order = sorted(
        data.trials, key=lambda t: (t.outcome is not Outcome.COMPLETED, not is_accurate(t, spec), cost_of(t))
    )
    chosen: dict[tuple[Precision, int], Trial] = {}
    for trial in order:
        chosen.setdefault(((trial.evaluation or trial.candidate).precision, trial.candidate.batch_size), trial)
    shown = [headline(t.evaluation.timing, goal) for t in chosen.values() if t.evaluation and is_accurate(t, spec)]
    if not any(trial.evaluation for trial in order):
        return None

    def cell(trial: Trial | None) -> Cell:
        if trial is None:
            return Cell("not tried")
        if trial.evaluation is None:
            return Cell("failed")
        if not is_accurate(trial, spec):
            return Cell("not accurate enough")
        figure, within = headline(trial.evaluation.timing, goal), trial.outcome is Outcome.COMPLETED
        text = f"{number(figure)} ms" if goal is Goal.LATENCY else f"{number(figure)}/s"
        return Cell(text, "" if within else "over a limit", figure / (max(shown) or 1), within and trial is order[0])

    sizes = sorted({size for _, size in chosen})
    tried = [precision for precision in Precision if any((precision, size) in chosen for size in sizes)]
    return Grid(sizes, {precision: [cell(chosen.get((precision, size))) for size in sizes] for precision in tried})
