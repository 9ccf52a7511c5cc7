"""The commands that the operator's pods run. enginetune.api.protocol has the messages between the two.

The tuner is imported late. That takes seconds, in which a pod should already answer and obey signals.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from enginetune.api import protocol
from enginetune.api.errors import InvalidSpecError
from enginetune.api.protocol import Report, Request
from enginetune.api.status import TargetStatus
from enginetune.cli.pod import relay, server, upkeep
from enginetune.cli.pod.lifetime import run_in_pod, worker_number
from enginetune.cli.pod.progress import PodState

if TYPE_CHECKING:
    from enginetune.tuning.run import Run
    from enginetune.tuning.search.trial import Trial

log = logging.getLogger(__name__)
app = typer.Typer(help="Commands for the pods that the operator starts.", no_args_is_help=True)
app.command()(upkeep.retain)
app.command()(upkeep.mirror)
app.command()(relay.relay)
app.command()(server.serve)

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


def prepare_model(request: Request, scratch: Path) -> Report:
    from enginetune.catalog.files import check_store
    from enginetune.tuning.prepare import prepare

    model = prepare(run := _run(request, scratch), log.info)
    log.info("Prepared %s (%s).", model.name, model.digest)
    return Report(model=model.replace(stored=check_store(run.store, run.job.metadata.namespace, model.digest)))


def tune_as_worker(request: Request, scratch: Path, worker: int, state: PodState) -> Report:
    from enginetune.tuning.search.trial import Observer
    from enginetune.tuning.target import tune_target

    class PodObserver(Observer):
        def stage(self, text: str) -> None:
            log.info("%s", text)

        def trial(self, trial: "Trial") -> None:
            state.trial(trial)

        def progress(self, status: TargetStatus) -> None:
            if not state.target or state.target.trials != status.trials:
                log.info("Trials: %s.", ", ".join(f"{count} {outcome}" for outcome, count in status.trials))
            state.target = status

    target = next((target for target in request.job.spec.targets or [] if target.name == request.target), None)
    if not target:
        raise InvalidSpecError(f"The request names the target {request.target}, which its job does not have.")
    outcome = tune_target(
        _run(request, scratch), target, worker=worker, current=request.current, observer=PodObserver()
    )
    if not outcome:
        return Report(target=state.target)
    log.info("Published %s.", outcome.engine.uri)
    return Report.of_outcome(outcome)


def _run(request: Request, scratch: Path) -> "Run":
    from enginetune.store.objects import Store
    from enginetune.tuning.run import Run

    return Run(request.job, Store(request.store, retry_timeout=request.store_patience_seconds), scratch, request.uid)
