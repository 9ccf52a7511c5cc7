"""Writes the command that runs one trial again, on any machine with the same kind of device."""

import shlex
from typing import Any

import yaml

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.base import API_VERSION
from enginetune.api.messages import redact
from enginetune.api.spec import SETTINGS, Budget, DeviceKind, TuningJob, TuningJobSpec
from enginetune.backends.options.candidate import Candidate

JOB_FILE = "reproduce.yaml"
_SECTIONS_IN_FILE = ("objective", "accuracy", "refit")


def job_file(job: TuningJob) -> str | None:
    """Returns the content of JOB_FILE, or None if the job's limits are few enough to be given as flags."""
    spec = job.spec
    if not _needs_file(spec):
        return None
    kept = {"model": {"uri", "sha256"}, **dict.fromkeys(_SECTIONS_IN_FILE, True)}
    fields = spec.model_dump(mode="json", exclude_defaults=True, include=kept)  # type: ignore[arg-type]
    fields["model"]["uri"] = redact(spec.model.uri)
    if spec.refit:
        fields["refit"] = spec.refit.to_wire()
    document = {"apiVersion": API_VERSION, "kind": job.kind, "metadata": {"name": job.metadata.name}, "spec": fields}
    return yaml.safe_dump(document, sort_keys=False)


def command(spec: TuningJobSpec, device: DeviceKind, number: int, candidate: Candidate) -> str:
    """Returns a command with every setting that the job changed, and a search that is narrowed to the candidate."""
    replaced: dict[str, Any] = {
        "backends": [candidate.backend],
        "precisions": [candidate.precision],
        "batch_sizes": [candidate.batch_size],
        "concurrency": [candidate.concurrency],
        "options": {candidate.backend: {name: [value] for name, value in candidate.options.items()}},
        # The baseline is always first. Kept nodes come from a repair, which follows a trial without them.
        "trials": 3 if candidate.keep else 2,
        "time": spec.budget.time if spec.budget.seconds > Budget().seconds else None,
        # These settings do not bear on the figures of one trial.
        **dict.fromkeys(("model_name", "model_version", "sampler", "rerun", "promotion")),
    }
    source, in_file = (JOB_FILE, _SECTIONS_IN_FILE) if _needs_file(spec) else (spec.model.uri, ())
    fields, words = spec.to_wire(), []
    for setting in SETTINGS:
        value = replaced.get(setting.keyword, setting.changed_in(fields))
        if value is not None and setting.path[0] not in in_file:
            words += setting.arguments(value)
    # In the job's own folder the search would resume, and find nothing left to do.
    words += ["--target", "cpu" if device is DeviceKind.CPU else "gpu", "--output", f"trial-{number}"]
    # Quoting can change a secret beyond recognition, so redacting comes first.
    return shlex.join(map(redact, ["enginetune", "tune", source, "--exact", *words]))


def _needs_file(spec: TuningJobSpec) -> bool:
    return spec.refit is not None or spec.accuracy != AccuracyLimits(
        max_relative_error=spec.accuracy.max_relative_error
    )
