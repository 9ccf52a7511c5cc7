"""Renders a story as HTML. Every value is redacted and escaped on its way into the page."""

import functools
from collections import Counter

import jinja2
from markupsafe import Markup

from enginetune.api.redact import redact
from enginetune.api.spec import DeviceKind, Precision
from enginetune.api.units import format_bytes
from enginetune.report import numbers, plots, reproduce, verdict
from enginetune.report.grid import precision_grid
from enginetune.report.story import Story
from enginetune.search.trial import Outcome, ranked


def render(story: Story) -> str:
    spec, engine = story.job.spec, story.engine
    timed = {trial.evaluation.precision for trial in story.trials if trial.evaluation}
    page = _environment().get_template("page.html.j2")
    text = page.render(
        story=story,
        spec=spec,
        engine=engine,
        verdict=verdict.verdict(story),
        backend_names=verdict.BACKEND_NAMES,
        code=engine and verdict.loading_code(engine, redact(story.uri)),
        copies=engine and verdict.copies(engine),
        effects=engine and verdict.effects(engine),
        unmeasured=engine and verdict.unmeasured(engine),
        progress=plots.progress(story),
        front=plots.front(story),
        precisions=[precision for precision in Precision if precision in timed],
        grid=precision_grid(story),
        winner=story.winner,
        outcomes=Counter(trial.outcome.value for trial in story.trials),
        completed=ranked(story.trials),
        unfit=[trial for trial in story.trials if trial.outcome is not Outcome.COMPLETED],
        job_file=reproduce.job_file(story.job),
        job_file_name=reproduce.JOB_FILE,
        command=functools.partial(reproduce.command, spec, story.device.kind if story.device else DeviceKind.CUDA),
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
