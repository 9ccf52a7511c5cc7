"""Leaves a report with every run, whether it published an engine or failed."""

import html
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from enginetune.api.engine import StoredEngine
from enginetune.api.figures import DeviceInfo
from enginetune.pipeline.run import Run
from enginetune.search.trial import Trial

REPORT_FILE = "report.html"


@dataclass
class Known:
    """What a run has found out so far, for its report if it fails."""

    device: DeviceInfo | None = None
    trials: list[Trial] = field(default_factory=list)


def engine_report(run: Run, record: StoredEngine, trials: list[Trial]) -> str:
    return f"<pre>{html.escape(record.to_json(indent=1))}</pre>"


@contextmanager
def failure_reported(run: Run, target: str | None) -> Iterator[Known]:
    """`target` is None while the model is prepared."""
    yield Known()
