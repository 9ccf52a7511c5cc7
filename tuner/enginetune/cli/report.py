"""The commands `enginetune report` and `enginetune study`, which save what a job has found."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from enginetune.api.errors import BadInputError
from enginetune.catalog.locate import DEFAULT_OUTPUT, Place
from enginetune.cli import flags
from enginetune.cli.flags import with_catalog
from enginetune.cli.help import add_command, add_group
from enginetune.cli.python.catalog import Catalog
from enginetune.cli.python.console import out
from enginetune.tuning.report.numbers import count


def register(app: typer.Typer) -> None:
    add_command(app, report, "report resnet50 -o report.html", "report resnet50 --cluster -n team-a")
    group = add_group(app, "study", "Look at a search with Optuna's tools.", "study export resnet50 study.log")
    add_command(group, export, "study export resnet50 study.log", "study export resnet50 study.log --cluster -n team-a")


@with_catalog(namespace="The job's namespace.", target="Only this target of the job.")
def report(
    catalog: Catalog,
    subject: Annotated[
        str, typer.Argument(metavar="JOB|ENGINE", help="A job's name or file, an engine, or a model's name.")
    ],
    output: Annotated[
        str | None, flags.flag("Where to write it; - is standard output.", "FILE", "--output", "-o")
    ] = None,
) -> None:
    """Save the HTML report of an engine or a job.

    For a job, it saves the latest report of each target, even of a target that failed.
    """
    # These are imported late, so that the other commands do not wait for them.
    from enginetune.tuning.report.find import find_reports

    subject = _name_of(subject)
    reports = find_reports(subject, catalog.place, catalog.namespace, catalog.target)
    if output and len(reports) > 1:
        raise BadInputError(f"{subject} has {len(reports)} targets. Choose one with --target, or leave out --output.")
    for found in reports:
        if output == "-":
            sys.stdout.buffer.write(found.content)
        else:
            path = _save(found.content, Path(output or f"{found.name}.html"))
            out.print(f"{path}: {found.about}", soft_wrap=True)


def _save(content: bytes, path: Path) -> Path:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise BadInputError(f"Cannot write {path}: {error.strerror}. Name another file with --output.") from None
    return path


@with_catalog(namespace="The job's namespace.", target=None)
def export(
    catalog: Catalog,
    job: Annotated[str, typer.Argument(metavar="JOB", help="A job's name or file, or an engine.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The journal to write.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a job's trials as an Optuna journal.

    The journal holds a study for each run of each target, finished or not.
    """
    from enginetune.tuning.search.export import export_studies

    if file.exists() and not force:
        raise BadInputError(f"{file} exists. Name another file, or replace it with --force.")
    place = catalog.place
    if place == Place() and Path(DEFAULT_OUTPUT, "jobs").is_dir():
        place = Place(store=DEFAULT_OUTPUT)  # A folder without an engine does not count as a catalog.
    for run in export_studies(place.open(), _name_of(job), catalog.namespace, file):
        out.print(f"{run.name}: {count(len(run.trials), 'trial')}", soft_wrap=True)
    out.print(f"To look at them: {shlex.join(['optuna-dashboard', str(file)])}", soft_wrap=True)


def _name_of(subject: str) -> str:
    """Returns the name of the job if the subject is a job file, and otherwise the subject itself."""
    from enginetune.tuning.local import read_job

    return read_job(Path(subject)).metadata.name if subject.lower().endswith((".yaml", ".yml")) else subject
