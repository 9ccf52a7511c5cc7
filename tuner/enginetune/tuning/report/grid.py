"""Precision by batch size: the best accurate trial of each pair, or why there is none."""

from dataclasses import dataclass

from enginetune.api.spec import Goal, Precision
from enginetune.tuning.report.data import ReportData
from enginetune.tuning.report.numbers import number
from enginetune.tuning.report.plots import headline
from enginetune.tuning.search.trial import Outcome, Trial, cost_of, is_accurate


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
