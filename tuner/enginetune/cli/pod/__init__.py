"""`enginetune pod`: what the operator's pods run. See enginetune.api.protocol for how they are told and heard."""

from pathlib import Path
from typing import Annotated

import typer

from enginetune.api import protocol
from enginetune.cli.pod import upkeep
from enginetune.cli.pod.lifetime import run_in_pod, worker_number
from enginetune.cli.pod.work import prepare_model, tune_as_worker

app = typer.Typer(help="Commands for the pods that the operator starts.", no_args_is_help=True)
app.command()(upkeep.retain)
app.command()(upkeep.mirror)

_Scratch = Annotated[Path, typer.Option(help="A folder for working files.")]
_ReportFile = Annotated[Path, typer.Option(help="Where the result goes.")]
_Address = Annotated[str, typer.Option(help="Where progress and metrics are served. Empty means every address.")]
_Port = Annotated[int, typer.Option(help="Their port.")]


@app.command()
def prepare(
    scratch: _Scratch = Path(protocol.SCRATCH_FOLDER),
    report: _ReportFile = Path(protocol.REPORT_FILE),
    address: _Address = "",
    port: _Port = protocol.METRICS_PORT,
) -> None:
    """Fetch and check the model, and put it in the store."""
    raise typer.Exit(run_in_pod(lambda request, _: prepare_model(request, scratch), report, address, port))


@app.command()
def tune(
    scratch: _Scratch = Path(protocol.SCRATCH_FOLDER),
    report: _ReportFile = Path(protocol.REPORT_FILE),
    address: _Address = "",
    port: _Port = protocol.METRICS_PORT,
) -> None:
    """Take part in the search of one target. Worker 0 also runs the finals and publishes."""
    worker = worker_number()
    raise typer.Exit(
        run_in_pod(lambda request, state: tune_as_worker(request, scratch, worker, state), report, address, port)
    )


def register(commands: typer.Typer) -> None:
    commands.add_typer(app, name="pod", hidden=True)
