"""The command that runs one trial again, on any machine with the same kind of device."""

import json
import shlex

import yaml

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.base import API_VERSION
from enginetune.api.redact import redact
from enginetune.api.spec import Budget, DeviceKind, Goal, Io, Traffic, TuningJob, TuningJobSpec
from enginetune.backends.options.candidate import Candidate

JOB_FILE = "reproduce.yaml"


def job_file(job: TuningJob) -> str | None:
    """What JOB_FILE must hold, for a job with more limits than a command can well hold."""
    spec = job.spec
    if not _needs_file(spec):
        return None
    kept = {"model": {"uri", "sha256"}, "objective": True, "accuracy": True, "refit": True}
    fields = spec.model_dump(mode="json", exclude_defaults=True, include=kept)  # type: ignore[arg-type]
    fields["model"]["uri"] = redact(spec.model.uri)
    if spec.refit:
        fields["refit"] = spec.refit.to_wire()
    document = {"apiVersion": API_VERSION, "kind": job.kind, "metadata": {"name": job.metadata.name}, "spec": fields}
    return yaml.safe_dump(document, sort_keys=False)


def command(spec: TuningJobSpec, device: DeviceKind, number: int, candidate: Candidate) -> str:
    flags: list[tuple[str, object]] = [
        *_conditions(spec),
        ("target", "cpu" if device is DeviceKind.CPU else "gpu"),
        ("backend", candidate.backend),
        ("precision", candidate.precision),
        ("batch-size", candidate.batch_size),
        ("concurrency", candidate.concurrency),
        *(("option", f"{candidate.backend}.{name}={value}") for name, value in candidate.options.items()),
        # The baseline is always first. Kept nodes come from a repair, which follows a trial without them.
        ("trials", 3 if candidate.keep else 2),
        # In the job's own folder the search would resume, and find nothing left to do.
        ("output", f"trial-{number}"),
    ]
    source = JOB_FILE if _needs_file(spec) else spec.model.uri
    words = [word for name, value in flags if value is not None for word in (f"--{name}", str(value))]
    # Quoting can change a secret beyond recognition, so redacting comes first.
    return shlex.join(map(redact, ["enginetune", "tune", source, "--exact", *words]))


def _needs_file(spec: TuningJobSpec) -> bool:
    return spec.refit is not None or spec.accuracy != AccuracyLimits(
        max_relative_error=spec.accuracy.max_relative_error
    )


def _conditions(spec: TuningJobSpec) -> list[tuple[str, object]]:
    """All that a trial's figures and its verdict depend on, where it is not the default."""
    inputs, objective, error = spec.inputs, spec.objective, spec.accuracy.max_relative_error
    sizes = {name: r.opt if r.is_fixed else f"{r.min}:{r.opt}:{r.max}" for name, r in inputs.dims.items()}
    return [
        ("samples", inputs.samples.uri if inputs.samples else None),
        *(("column", name) for name in (inputs.samples.columns or () if inputs.samples else ())),
        ("preprocessor", inputs.preprocessor.uri if inputs.preprocessor else None),
        *(("dim", f"{name}={size}") for name, size in sizes.items()),
        *(("value", f"{name}={json.dumps(value)}") for name, value in inputs.values.items()),
        *(("traffic", _call_flag(call)) for call in inputs.traffic or ()),
        *(("state", f"{name}={output}") for name, output in (inputs.state or {}).items()),
        ("goal", None if objective.goal is Goal.LATENCY else objective.goal),
        ("io", None if objective.io is Io.HOST else objective.io),
        ("max-latency", objective.max_latency),
        ("max-memory", objective.max_memory),
        ("max-relative-error", None if error == AccuracyLimits().max_relative_error else error),
        ("seed", spec.search.seed or None),
        ("time", spec.budget.time if spec.budget.seconds > Budget().seconds else None),
    ]


def _call_flag(call: Traffic) -> str:
    fields = {"rows": call.rows, **call.dims, "share": call.share}
    return ",".join(f"{name}={value}" for name, value in fields.items() if value is not None)
