"""Renders a report as HTML. Every value is redacted and escaped on its way into the page."""

import functools
from collections import Counter

import jinja2
from markupsafe import Markup

from enginetune.api.messages import redact
from enginetune.api.spec import DeviceKind, Precision
from enginetune.api.units import format_bytes
from enginetune.backends.registry import backend
from enginetune.tuning.report import numbers, plots, reproduce, verdict
from enginetune.tuning.report.data import ReportData
from enginetune.tuning.report.plots import precision_grid
from enginetune.tuning.search.trial import Outcome, ranked


def render(data: ReportData) -> str:
    spec, engine = data.job.spec, data.engine
    timed = {trial.evaluation.precision for trial in data.trials if trial.evaluation}
    page = _environment().get_template("page.html.j2")
    text = page.render(
        data=data,
        spec=spec,
        engine=engine,
        verdict=verdict.verdict(data),
        backend=engine and backend(engine.backend),
        code=engine and verdict.loading_code(engine, redact(data.uri)),
        copies=engine and verdict.copies(engine),
        effects=engine and verdict.effects(engine),
        unmeasured=engine and verdict.unmeasured(engine),
        progress=plots.progress(data),
        front=plots.front(data),
        precisions=[precision for precision in Precision if precision in timed],
        grid=precision_grid(data),
        winner=data.winner,
        outcomes=Counter(trial.outcome.value for trial in data.trials),
        completed=ranked(data.trials),
        unfit=[trial for trial in data.trials if trial.outcome is not Outcome.COMPLETED],
        job_file=reproduce.job_file(data.job),
        job_file_name=reproduce.JOB_FILE,
        command=functools.partial(reproduce.command, spec, data.device.kind if data.device else DeviceKind.CUDA),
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
