"""`enginetune study`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from enginetune.api.errors import BadInputError
from enginetune.catalog.locate import DEFAULT_OUTPUT, Place
from enginetune.cli import places
from enginetune.cli.help import add_command, add_group
from enginetune.cli.python.console import out
from enginetune.tuning.report.numbers import count


def register(app: typer.Typer) -> None:
    group = add_group(app, "study", "Look at a search with Optuna's tools.", "study export resnet50 study.log")
    add_command(group, export, "study export resnet50 study.log", "study export resnet50 study.log --cluster -n team-a")


def export(
    job: Annotated[str, typer.Argument(metavar="JOB", help="A job's name or file, or an engine.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The journal to write.")],
    namespace: Annotated[str | None, places.flag("The job's namespace.", "NAME", "--namespace", "-n")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    store: places.StoreFlag = None,
    cluster: places.ClusterFlag = False,
    kubeconfig: places.Kubeconfig = None,
    context: places.Context = None,
) -> None:
    """Write a job's trials as an Optuna journal.

    The journal holds a study for each run of each target, finished or not.
    """
    from enginetune.tuning.local import read_job
    from enginetune.tuning.search.export import export_studies

    if file.exists() and not force:
        raise BadInputError(f"{file} exists. Name another file, or replace it with --force.")
    if job.lower().endswith((".yaml", ".yml")):
        job = read_job(Path(job)).metadata.name
    place = places.place(store, cluster, kubeconfig, context)
    if place == Place() and Path(DEFAULT_OUTPUT, "jobs").is_dir():
        place = Place(store=DEFAULT_OUTPUT)  # A folder without an engine does not count as a catalog.
    for run in export_studies(place.open(), job, namespace, file):
        out.print(f"{run.name}: {count(len(run.trials), 'trial')}", soft_wrap=True)
    out.print(f"To look at them: {shlex.join(['optuna-dashboard', str(file)])}", soft_wrap=True)
