"""Shows a search as it goes: a line for each trial, under a bar when there is a terminal."""

from collections.abc import Callable
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from enginetune.api.status import TargetStatus
from enginetune.cli.python.console import err
from enginetune.tuning.observer import Observer
from enginetune.tuning.search.trial import Outcome, Trial

_STYLES = {Outcome.COMPLETED: "green", Outcome.REJECTED: "yellow", Outcome.FAILED: "red"}


class TerminalProgress(Observer):
    """Shows a search on standard error. `wording` is applied to the reasons of trials."""

    def __init__(self, trials: int, wording: Callable[[str], str] = str) -> None:
        self._wording = wording
        stage = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False, table_column=stage),
            console=err,
            disable=not err.is_terminal,
            expand=True,
            transient=True,
            # Drawing takes a core from the model that is being timed.
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=trials)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def stage(self, text: str) -> None:
        self._bar.update(self._task, description=text)
        if not err.is_terminal and not text.startswith("Trying"):
            err.print(text, soft_wrap=True)

    def trial(self, trial: Trial) -> None:
        timing = trial.evaluation.timing if trial.evaluation else None
        figures = f"{timing.latency_ms.p50:>9.4g} ms {timing.throughput:>9,.0f}/s" if timing else " " * 24
        line = Text.assemble(f"{trial.number:>3} ", (f"{trial.outcome:<9}", _STYLES[trial.outcome]), f"{figures}  ")
        line.append(str(trial.candidate), "dim")
        if trial.reason:
            line.append(f"\n    {self._wording(trial.reason)}")
        if err.is_terminal:
            err.print(line, no_wrap=True, overflow="ellipsis")
        else:
            err.print(line, soft_wrap=True)

    def progress(self, status: TargetStatus) -> None:
        self._bar.update(self._task, completed=status.trials.total)
