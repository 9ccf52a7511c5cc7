"""`enginetune report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from enginetune.api.errors import BadInputError
from enginetune.catalog.locate import Place
from enginetune.cli.console import out
from enginetune.pipeline.local import read_job
from enginetune.report.find import Found, find_reports


def register(app: typer.Typer) -> None:
    app.command()(report)


def report(
    subject: Annotated[
        str, typer.Argument(metavar="JOB|ENGINE", help="A job's name or file, or an engine's name, folder or URI.")
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Where to write it; - is standard output."),
    ] = None,
    target: Annotated[str | None, typer.Option(metavar="NAME", help="Only this target of the job.")] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NAME", help="The job's namespace.")
    ] = None,
    store: Annotated[
        str | None, typer.Option(metavar="DIR|URI", help="The --output of `enginetune tune`, or a job's storage.uri.")
    ] = None,
    cluster: Annotated[bool, typer.Option("--cluster", help="Look in the cluster.")] = False,
    kubeconfig: Annotated[str | None, typer.Option(metavar="FILE", help="The cluster's kubeconfig.")] = None,
    context: Annotated[str | None, typer.Option(metavar="NAME", help="A context of the kubeconfig.")] = None,
) -> None:
    """Save the report of an engine, or the latest report of each target of a job, even one that failed."""
    if subject.lower().endswith((".yaml", ".yml")):
        subject = read_job(Path(subject)).metadata.name
    reports = find_reports(subject, Place(store, cluster, kubeconfig, context), namespace, target)
    if output and len(reports) > 1:
        raise BadInputError(f"{subject} has {len(reports)} targets. Choose one with --target, or leave out --output.")
    for found in reports:
        if output == "-":
            sys.stdout.buffer.write(found.content)
        else:
            _save(found, Path(output or f"{found.name}.html"))


def _save(found: Found, path: Path) -> None:
    try:
        path.write_bytes(found.content)
    except OSError as error:
        raise BadInputError(f"Cannot write {path}: {error.strerror}. Name another file with --output.") from None
    out.print(f"{path}: {found.about}", soft_wrap=True)
