"""Renders a report as HTML. Every value is redacted and escaped on its way into the page."""

import functools
import shlex
from collections import Counter
from typing import Any

import jinja2
import yaml
from markupsafe import Markup

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.base import API_VERSION
from enginetune.api.messages import redact
from enginetune.api.spec import SETTINGS, Budget, DeviceKind, Precision, TuningJob, TuningJobSpec
from enginetune.api.units import format_bytes
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.registry import backend
from enginetune.tuning.measure.accuracy import judged_by_task
from enginetune.tuning.report import numbers, plots, verdict
from enginetune.tuning.report.data import ReportData
from enginetune.tuning.report.plots import precision_grid
from enginetune.tuning.report.serving import served_calls
from enginetune.tuning.search.trial import Outcome, ranked
from enginetune.tuning.search.worth import offers

JOB_FILE = "reproduce.yaml"
_SECTIONS_IN_FILE = ("objective", "accuracy", "refit")


def render(data: ReportData) -> str:
    spec, engine = data.job.spec, data.engine
    timed = {trial.evaluation.precision for trial in data.trials if trial.evaluation}
    page = _environment().get_template("page.html.j2")
    text = page.render(
        data=data,
        spec=spec,
        engine=engine,
        verdict=verdict.verdict(data),
        serves=engine and served_calls(engine.domain),
        release=engine and verdict.release(data),
        backend=engine and backend(engine.backend),
        code=engine and verdict.loading_code(engine, redact(data.uri)),
        copies=engine and verdict.copies(engine),
        effects=engine and verdict.effects(engine),
        unmeasured=engine and verdict.unmeasured(engine),
        judged_by_task=judged_by_task(engine.accuracy.task if engine and engine.accuracy else None, spec.accuracy),
        progress=plots.progress(data),
        front=plots.front(data),
        precisions=[precision for precision in Precision if precision in timed],
        grid=precision_grid(data),
        offers=offers(data.trials, spec) if len(timed) > 1 else [],
        winner=data.winner,
        outcomes=Counter(trial.outcome.value for trial in data.trials),
        completed=ranked(data.trials),
        unfit=[trial for trial in data.trials if trial.outcome is not Outcome.COMPLETED],
        job_file=job_file(data.job),
        job_file_name=JOB_FILE,
        command=functools.partial(command, spec, data.device.kind if data.device else DeviceKind.CUDA),
    )
    # A file name that is not UTF-8 holds lone surrogates, which no file can.
    return text.encode(errors="replace").decode()


def _environment() -> jinja2.Environment:
    clean = functools.cache(redact)  # It reads every environment variable, and most texts repeat.

    def finalize(value: object) -> object:
        # Markup is the output of a macro, whose values have been through here.
        return clean(value) if isinstance(value, str) and not isinstance(value, Markup) else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bytes": format_bytes,
        "duration": numbers.duration,
        "number": numbers.number,
        "of": numbers.count,
        "percent": numbers.percent,
        "times": numbers.times,
    }
    return environment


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
