"""The data that a report is made from, and the software that its run was measured with."""

import platform
import re
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import enginetune
from enginetune.api.catalog import PromotionState
from enginetune.api.engine import StoredEngine
from enginetune.api.figures import DeviceInfo
from enginetune.api.protocol import Problem
from enginetune.api.spec import TuningJob
from enginetune.backends.registry import backend, backend_names
from enginetune.tuning.search.trial import Trial

_DRIVER = Path("/proc/driver/nvidia/version")


@dataclass(frozen=True)
class ReportData:
    """One target's run. It has either an engine or a problem."""

    job: TuningJob
    created: str
    """The time of the report, in RFC 3339."""
    target: str | None = None
    """The target's name, or None if the model could not be prepared."""
    device: DeviceInfo | None = None
    trials: list[Trial] = field(default_factory=list)
    engine: StoredEngine | None = None
    uri: str = ""
    """The location of the stored engine."""
    problem: Problem | None = None
    versions: dict[str, str] = field(default_factory=dict)
    state: PromotionState = field(default_factory=PromotionState)
    """The catalog's decision on the engine, as it was when the engine was published."""

    @property
    def winner(self) -> Trial | None:
        """The trial that became the engine. A baseline that first ran in the finals has none."""
        if not (engine := self.engine):
            return None
        wanted = (engine.backend, engine.batch_size, engine.concurrency, engine.options, tuple(engine.kept_nodes))
        for trial in self.trials:
            c, figures = trial.candidate, trial.evaluation
            same = (c.backend, c.batch_size, c.concurrency, c.options, c.keep) == wanted
            if same and figures and figures.precision is engine.precision:
                return trial
        return None


def installed_versions() -> dict[str, str]:
    versions = {"enginetune": enginetune.__version__}
    packages: list[str] = []
    for name in backend_names():
        with suppress(Exception):  # A plug-in that does not import is no reason to withhold a report.
            packages += backend(name).packages
    for package in (*packages, "onnx"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    with suppress(OSError):
        if found := re.search(r"\s(\d{3}\.[\d.]+)\s", _DRIVER.read_text()):
            versions["NVIDIA driver"] = found[1]
    return versions | {"Python": platform.python_version(), "System": platform.platform(terse=True)}
