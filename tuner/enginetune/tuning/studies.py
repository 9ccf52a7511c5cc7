"""Finds the place of a target's study in the store."""

import itertools
from collections.abc import Mapping

from enginetune.api.base import fingerprint
from enginetune.api.figures import DeviceInfo
from enginetune.backends.registry import BASELINE
from enginetune.store.journal import ObjectJournal
from enginetune.tuning.run import Run


def study_prefix(run: Run, target: str, prepared: str, device: DeviceInfo, versions: Mapping[str, str]) -> str:
    """Named after all that a trial's figures depend on. Limits and lists are not, so changing them keeps the trials."""
    spec = run.job.spec
    how = (spec.objective.goal, spec.objective.io, spec.refit and spec.refit.weights, spec.rerun)
    traffic = [spec.inputs.traffic] if spec.inputs.traffic else []
    return f"{run.prefix}/studies/{target}-{fingerprint(prepared, device, versions, *how, *traffic)}"


def open_study(run: Run, target: str, prepared: str, device: DeviceInfo, versions: Mapping[str, str]) -> str:
    """The study's prefix. A new study starts with the trials of one from before further back ends were installed."""
    prefix, others = study_prefix(run, target, prepared, device, versions), [n for n in versions if n != BASELINE]
    earlier = [
        study_prefix(run, target, prepared, device, {n: v for n, v in versions.items() if n in (BASELINE, *names)})
        for count in reversed(range(len(others)))
        for names in itertools.combinations(others, count)
    ]
    ObjectJournal(run.store, prefix).start_from(earlier)
    return prefix
