"""The commands `enginetune tune` and `enginetune validate`. The tuner is imported late, so that help comes at once."""

import inspect
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enginetune.api.errors import EnginetuneError, tuner_installed
from enginetune.api.settings import Setting
from enginetune.api.spec import SETTINGS, TuningJob, section_of
from enginetune.api.status import TuningJobStatus
from enginetune.cli.flags import flag, print_json
from enginetune.cli.help import add_command
from enginetune.cli.python.console import err, out
from enginetune.cli.python.settings import add_parameters

if TYPE_CHECKING:
    from enginetune.cli.python.tuning import LocalJob

Source = Annotated[
    str,
    typer.Argument(
        metavar="JOB.yaml|MODEL", help="A TuningJob, or the path or URI of an ONNX file, a checkpoint or a .pt2."
    ),
]
Job = Annotated[str | None, flag("Which job, if the file holds several. Names the job of a bare model.", "NAME")]
Exact = Annotated[bool, typer.Option("--exact", help="Keep the options that --option does not name at their defaults.")]
TrafficFrom = Annotated[str | None, flag("Take --traffic from the calls that a running server has had.", "URL")]
Json = Annotated[bool, typer.Option("--json", help="Print the status alone on standard output.")]


def register(app: typer.Typer) -> None:
    add_command(
        app,
        tune,
        "tune model.onnx --dim seq=16:128:256 --goal throughput --max-latency 10ms",
        "tune hf://OWNER/CLASSIFIER --samples reviews.csv --max-drop 0.005",
        "tune job.yaml --time 5m --option onnxruntime.enable_cuda_graph=1",
    )
    add_command(app, validate, "validate model.onnx --samples inputs.npz")


def tune(
    source: Source,
    output: Annotated[
        str | None,
        flag("The folder for the study and the engines (default ./enginetune-output).", "DIR", "--output", "--store"),
    ] = None,
    target: Annotated[str | None, flag("One of the job's targets; gpu or cpu if it lists none.", "NAME")] = None,
    job: Job = None,
    exact: Exact = False,
    traffic_from: TrafficFrom = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Tune a model on this machine and publish the fastest correct engine.

    Run it again to resume. Flags override the job file. Exit status: 0 an engine was published, 2 bad input, 3 no
    configuration met the limits, 1 anything else.
    """
    with tuner_installed():
        from enginetune.catalog.locate import DEFAULT_OUTPUT
        from enginetune.cli.python.progress import print_summary

    with _failure_shown(as_json):
        local_job = _local_job(source, job, flags, exact=exact, traffic_from=traffic_from)
        try:
            status = local_job.tune(output or DEFAULT_OUTPUT, target)
        except KeyboardInterrupt:
            err.print("Interrupted. Finished trials are kept: run the same command to resume.", soft_wrap=True)
            raise
    if as_json:
        print_json(status.to_wire())
    else:
        print_summary(status)
        out.print(_report_command(local_job.job, output), soft_wrap=True)


def validate(
    source: Source,
    job: Job = None,
    exact: Exact = False,
    traffic_from: TrafficFrom = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Check a job, its model and its inputs, without tuning.

    A cluster does the same before it takes a GPU. Flags override the job file.
    """
    with _failure_shown(as_json):
        found = _local_job(source, job, flags, exact=exact, traffic_from=traffic_from).validate()
    if as_json:
        print_json(TuningJobStatus(model=found.model).to_wire())
    else:
        out.print(str(found), soft_wrap=True)


def _parameter(setting: Setting) -> inspect.Parameter:
    is_switch = setting.sets is not None
    kind = bool if is_switch else list[str] | None if setting.is_repeatable else str | None
    option = typer.Option(
        setting.flag, metavar=setting.metavar, help=setting.help, rich_help_panel=section_of(setting.path)
    )
    return inspect.Parameter(
        setting.keyword,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if is_switch else None,
        annotation=Annotated[kind, option],
    )


def _local_job(source: str, name: str | None, flags: dict[str, Any], **others: Any) -> "LocalJob":
    from enginetune.cli.python.tuning import LocalJob

    keywords = {setting.keyword: setting.from_flag(flags[setting.keyword]) for setting in SETTINGS}
    return LocalJob.of(source, name, keywords | others, as_flags=True)


def _report_command(job: TuningJob, output: str | None) -> str:
    words = ["enginetune", "report", job.metadata.name]
    words += [] if job.metadata.namespace == "default" else ["--namespace", job.metadata.namespace]
    words += ["--store", output] if output else []
    return f"For the full report: {shlex.join(words)}"


@contextmanager
def _failure_shown(as_json: bool) -> Iterator[None]:
    """Prints a failed status for an error, so that with --json standard output always holds a status."""
    with tuner_installed():
        from enginetune.tuning import local

    try:
        yield
    except EnginetuneError as error:
        if as_json:
            print_json(local.final_status(error).to_wire())
        raise


add_parameters(tune, map(_parameter, SETTINGS))
add_parameters(validate, map(_parameter, SETTINGS))
