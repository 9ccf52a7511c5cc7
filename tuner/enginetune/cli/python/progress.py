"""Shows a job in a terminal: a line for each trial while it runs, and a table of the result at its end."""

import io
from collections.abc import Callable
from typing import Any, Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from enginetune.api.catalog import PromotionState
from enginetune.api.figures import Performance
from enginetune.api.status import Best, TargetStatus, TuningJobStatus
from enginetune.api.units import format_bytes
from enginetune.backends.registry import BASELINE, baseline_title
from enginetune.catalog.rules.admission import why_held
from enginetune.cli.python.console import err, out
from enginetune.tuning.report.serving import served_calls
from enginetune.tuning.search.trial import Observer, Outcome, Trial

_STYLES = {Outcome.COMPLETED: "green", Outcome.REJECTED: "yellow", Outcome.FAILED: "red"}
_WIDTH = 100
_HTML = '<pre style="white-space: pre-wrap; line-height: normal">{code}</pre>'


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


class PrintedStatus(TuningJobStatus):
    """The status that `enginetune.tune` returns. It prints as the command's summary, in a terminal and a notebook."""

    def __repr__(self) -> str:
        return "\n".join(line.rstrip() for line in self._printed().export_text().splitlines()).strip()

    def __str__(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str:
        return self._printed().export_html(inline_styles=True, code_format=_HTML)

    def _printed(self) -> Console:
        plain: dict[str, Any] = dict.fromkeys(("markup", "emoji", "highlight", "force_jupyter"), False)
        print_summary(self, console := Console(file=io.StringIO(), record=True, width=_WIDTH, **plain))
        return console


def print_summary(status: TuningJobStatus, console: Console = out) -> None:
    for target in status.targets:
        console.print()
        if target.best:
            _print_result(target, target.best, console)
        else:
            console.print(f"{target.name}: {target.message}", style="red", soft_wrap=True)
        for sentence in target.advice or []:
            console.print(f"{sentence}.", soft_wrap=True)
        for note in [*(status.model.notes if status.model else []), *target.notes]:
            console.print(f"Note: {note}", style="dim", soft_wrap=True)
        if target.best:
            console.print(f"\nengine = enginetune.load({target.best.uri!r})", soft_wrap=True)


def verdict(best: Best, trials: int | None = None) -> str:
    speedup = best.speedup
    if speedup is None:
        return "tuned, with no baseline to compare with"
    if speedup.low == speedup.high == 1:
        if trials == 1:
            return f"{baseline_title(best)}'s defaults, as nothing else was tried"
        return f"{baseline_title(best)}'s defaults win: nothing was clearly faster"
    interval = f"95%: {speedup.low:.2f} to {speedup.high:.2f}"
    return f"{speedup.value:.2f}x the speed of {baseline_title(best)}'s defaults ({interval})"


def _print_result(target: TargetStatus, best: Best, console: Console) -> None:
    state = PromotionState(held=target.held, regressed=bool(target.comparison and target.comparison.regressed))
    if state.held_back:
        console.print(Text(f"{target.name}: held back, as {why_held(state)}", style="bold yellow"), soft_wrap=True)
    console.print(Text(f"{target.name}: {verdict(best, target.trials.total)}", style="bold"), soft_wrap=True)
    table = Table("", "Back end", "Precision", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("Batch", "Calls", "p50 ms", "p99 ms", "Samples/s"):
        table.add_column(heading, justify="right")
    if target.baseline:
        table.add_row("Baseline", best.baseline_backend or BASELINE, "default", *_figures(target.baseline))
    table.add_row("Best", best.backend, best.precision, *_figures(best), style="bold")
    console.print(table)

    accuracy, trials = best.accuracy, target.trials
    details = Table.grid(padding=(0, 2))
    details.add_column(style="cyan", no_wrap=True)
    details.add_column(overflow="fold")
    if best.pipeline:
        details.add_row("Pipeline", f"{best.pipeline}: call engine.{best.pipeline.method}")
    if best.serves:
        details.add_row("Serves", Text("\n".join(served_calls(best.serves))))
    details.add_row("Options", " ".join(f"{name}={value}" for name, value in best.options.items()) or "defaults")
    if best.kept_nodes:
        more = best.kept_node_count - len(best.kept_nodes)
        details.add_row("Kept exact", ", ".join(best.kept_nodes) + (f" and {more} more" if more else ""))
    if accuracy:
        details.add_row("Accuracy", str(accuracy))
    if accuracy and accuracy.task:
        details.add_row("Task", Text(str(accuracy.task)))
    if best.host_latency_ms and best.device_latency_ms:
        details.add_row("Copies", f"{best.host_latency_ms.p50:g} ms with them, {best.device_latency_ms.p50:g} without")
    if len(best.shape_latency_ms) > 1:
        details.add_row("Shapes", ", ".join(f"{point} {ms.p50:g} ms" for point, ms in best.shape_latency_ms.items()))
    if best.refit:
        cost = f"; fixed weights would be {best.refit.slowdown.value:.2f}x as fast" if best.refit.slowdown else ""
        details.add_row("Refit", f"{best.refit.weights} weights in {best.refit.time_ms:g} ms{cost}")
    details.add_row("Memory", format_bytes(best.peak_memory_bytes))
    details.add_row("Trials", f"{trials.completed} completed, {trials.rejected} rejected, {trials.failed} failed")
    console.print(details)
    console.print()


def _figures(performance: Performance) -> list[str]:
    latency, throughput = performance.latency_ms, performance.throughput
    rate = f"{throughput:,.0f}" if throughput >= 100 else f"{throughput:.3g}"
    return [str(performance.batch_size), str(performance.concurrency), f"{latency.p50:g}", f"{latency.p99:g}", rate]
