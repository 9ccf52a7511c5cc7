"""`enginetune report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from enginetune.api.errors import BadInputError
from enginetune.cli import places
from enginetune.cli.help import add_command
from enginetune.cli.python.console import out


def register(app: typer.Typer) -> None:
    add_command(app, report, "report resnet50 -o report.html", "report resnet50 --cluster -n team-a")


def report(
    subject: Annotated[
        str, typer.Argument(metavar="JOB|ENGINE", help="A job's name or file, an engine, or a model's name.")
    ],
    output: Annotated[
        str | None, places.flag("Where to write it; - is standard output.", "FILE", "--output", "-o")
    ] = None,
    target: Annotated[str | None, places.flag("Only this target of the job.", "NAME")] = None,
    namespace: Annotated[str | None, places.flag("The job's namespace.", "NAME", "--namespace", "-n")] = None,
    store: places.StoreFlag = None,
    cluster: places.ClusterFlag = False,
    kubeconfig: places.Kubeconfig = None,
    context: places.Context = None,
) -> None:
    """Save the HTML report of an engine or a job.

    For a job, it saves the latest report of each target, even of a target that failed.
    """
    # These are imported late, so that the other commands do not wait for them.
    from enginetune.tuning.local import read_job
    from enginetune.tuning.report.find import find_reports

    if subject.lower().endswith((".yaml", ".yml")):
        subject = read_job(Path(subject)).metadata.name
    reports = find_reports(subject, places.place(store, cluster, kubeconfig, context), namespace, target)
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
