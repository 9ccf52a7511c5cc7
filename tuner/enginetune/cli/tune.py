"""`enginetune tune` and `enginetune validate`. The pipeline is imported late, so that help comes at once."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from enginetune.api.errors import EnginetuneError
from enginetune.api.spec import TuningJob
from enginetune.api.status import TuningJobStatus
from enginetune.catalog.locate import DEFAULT_OUTPUT
from enginetune.cli import overrides
from enginetune.cli.help import add_command
from enginetune.cli.places import flag, print_json
from enginetune.cli.python.console import err, out
from enginetune.cli.python.settings import Overrides, Settings, Wording, overrides_of
from enginetune.cli.summary import print_summary

Source = Annotated[
    str,
    typer.Argument(
        metavar="JOB.yaml|MODEL", help="A TuningJob, or the path or URI of an ONNX file, a checkpoint or a .pt2."
    ),
]
Job = Annotated[str | None, flag("Which job, if the file holds several. Names the job of a bare model.", "NAME")]
Json = Annotated[bool, typer.Option("--json", help="Print the status alone on standard output.")]
Samples = Annotated[str | None, flag("Real inputs: a .txt, .jsonl, .csv or .npz file, or a folder of images.", "PATH")]
Columns = Annotated[list[str] | None, flag("The column that holds the text. Twice for pairs.", "NAME")]
Preprocessor = Annotated[str | None, flag("The tokenizer's or image settings' folder (default: the model's).", "URI")]
Dims = Annotated[list[str] | None, flag("The size of a dynamic axis: 128, or MIN:OPT:MAX.", "NAME=SIZE")]
Values = Annotated[list[str] | None, flag("A fixed value for an input that is a setting.", "NAME=VALUE")]
Traffic = Annotated[
    list[str] | None, flag("One size of the calls to tune for, such as rows=8,seq=256,share=0.2.", "NAME=VALUE,...")
]
State = Annotated[list[str] | None, flag("An input, and the output that feeds it in the next call.", "INPUT=OUTPUT")]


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
        str, typer.Option("--output", "--store", metavar="DIR", help="The folder for the study and the engines.")
    ] = DEFAULT_OUTPUT,
    target: Annotated[str | None, flag("One of the job's targets; gpu or cpu if it lists none.", "NAME")] = None,
    job: Job = None,
    as_json: Json = False,
    model_name: Annotated[str | None, flag("The model's name in the catalog (default: from its path).", "NAME")] = None,
    model_version: Annotated[str | None, flag("Names these weights, such as 2026-52.", "TEXT")] = None,
    no_promote: Annotated[
        bool, typer.Option("--no-promote", help="Publish and check the engine, but do not make it current.")
    ] = False,
    samples: Samples = None,
    column: Columns = None,
    preprocessor: Preprocessor = None,
    dim: Dims = None,
    value: Values = None,
    traffic: Traffic = None,
    state: State = None,
    goal: Annotated[str | None, flag("What to optimize (default latency).", "latency|throughput")] = None,
    io: Annotated[
        str | None, flag("host: copies count (default). device: tensors stay on the GPU.", "host|device")
    ] = None,
    max_latency: Annotated[str | None, flag("The longest p99 of a call, such as 10ms.", "DURATION")] = None,
    max_memory: Annotated[str | None, flag("The most memory on the device, such as 4Gi.", "SIZE")] = None,
    max_relative_error: Annotated[str | None, flag("The accuracy limit (default 0.01).", "NUMBER")] = None,
    min_cosine: Annotated[str | None, flag("The lowest cosine similarity.", "NUMBER")] = None,
    min_top1_agreement: Annotated[str | None, flag("The lowest share of equal predictions.", "NUMBER")] = None,
    output_limit: Annotated[
        list[str] | None, flag("A limit for one output, such as features.check=false.", "OUTPUT.LIMIT=VALUE")
    ] = None,
    metric: Annotated[
        str | None, flag("The task: accuracy (default), regression, ranking, retrieval or detection.", "NAME")
    ] = None,
    max_drop: Annotated[str | None, flag("How much worse the task may score, such as 0.005.", "NUMBER")] = None,
    task_output: Annotated[str | None, flag("The output that the task scores.", "NAME")] = None,
    labels: Annotated[str | None, flag("The samples' column of labels (default label).", "NAME")] = None,
    task: Annotated[list[str] | None, flag("A further field of the task, such as top-k=5.", "NAME=VALUE")] = None,
    backend: Annotated[
        list[str] | None,
        flag("Back ends to try, such as onnxruntime,openvino (default: all that are installed).", "LIST"),
    ] = None,
    precision: Annotated[list[str] | None, flag("Precisions to try, such as fp32,fp16.", "LIST")] = None,
    batch_size: Annotated[list[str] | None, flag("Batch sizes to try, such as 1,8,32.", "LIST")] = None,
    concurrency: Annotated[list[str] | None, flag("Numbers of calls in flight to try.", "LIST")] = None,
    option: Annotated[list[str] | None, flag("Values to try for an option.", "BACKEND.NAME=LIST")] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Keep the options that are not named at their defaults.")
    ] = False,
    refit: Annotated[list[str] | None, flag("Weights to make refittable: names, or '*' for all.", "PATTERN")] = None,
    trials: Annotated[str | None, flag("The most configurations to try (default 60).", "COUNT")] = None,
    time: Annotated[str | None, flag("The most time to take (default 20m).", "DURATION")] = None,
    rerun: Annotated[str | None, flag("Raise it to tune a finished job from scratch.", "NUMBER")] = None,
    seed: Annotated[str | None, flag("Seeds the search and the synthetic data.", "NUMBER")] = None,
    sampler: Annotated[str | None, flag("What chooses the trials (default guided).", "guided|tpe|random")] = None,
) -> None:
    """Tune a model on this machine and publish the fastest correct engine.

    Run it again to resume. Flags override the job file. Exit status: 0 an engine was published, 2 bad input, 3 no
    configuration met the limits, 1 anything else.
    """
    from enginetune.cli.python.jobs import is_model, job_from
    from enginetune.cli.python.progress import TerminalProgress
    from enginetune.tuning import local

    settings: Settings = {
        "model_name": model_name,
        "model_version": model_version,
        "promotion": "manual" if no_promote else None,
        "goal": goal,
        "io": io,
        "max_latency": max_latency,
        "max_memory": max_memory,
        "max_relative_error": max_relative_error,
        "min_cosine": min_cosine,
        "min_top1_agreement": min_top1_agreement,
        "metric": metric,
        "max_drop": max_drop,
        "task_output": task_output,
        "labels": labels,
        "backends": overrides.listed(backend),
        "precisions": overrides.listed(precision),
        "batch_sizes": overrides.listed(batch_size),
        "concurrency": overrides.listed(concurrency),
        "exact": exact,
        "refit": refit or None,
        "trials": trials,
        "time": time,
        "rerun": rerun,
        "seed": seed,
        "sampler": sampler,
    }
    with _failure_shown(as_json):
        changes = {**_input_flags(samples, column, preprocessor, dim, value, traffic, state), **overrides_of(settings)}
        changes |= {**overrides.options(option), **overrides.output_limits(output_limit), **overrides.task(task)}
        wording = Wording.of(changes, has_job_file=not is_model(source), as_flags=True)
        with wording.applied_to_errors():
            tuning_job = job_from(source, job, changes)
            with TerminalProgress(tuning_job.spec.budget.trials, wording) as progress:
                status = local.tune(tuning_job, output=output, target=target, observer=progress)
    if as_json:
        print_json(status.to_wire())
    else:
        print_summary(status, wording)
        out.print(_report_command(tuning_job, output), soft_wrap=True)


def validate(
    source: Source,
    job: Job = None,
    as_json: Json = False,
    samples: Samples = None,
    dim: Dims = None,
    value: Values = None,
    column: Columns = None,
    preprocessor: Preprocessor = None,
    traffic: Traffic = None,
    state: State = None,
) -> None:
    """Check a model and its inputs, without tuning.

    A cluster does the same before it takes a GPU.
    """
    from enginetune.cli.python.jobs import is_model, job_from
    from enginetune.cli.python.tuning import validate_job

    with _failure_shown(as_json):
        changes = _input_flags(samples, column, preprocessor, dim, value, traffic, state)
        wording = Wording.of(changes, has_job_file=not is_model(source), as_flags=True)
        with wording.applied_to_errors():
            found = validate_job(job_from(source, job, changes))
    if as_json:
        print_json(TuningJobStatus(model=found.model).to_wire())
    else:
        out.print(wording(str(found)), soft_wrap=True)


def _report_command(job: TuningJob, output: str) -> str:
    words = ["enginetune", "report", job.metadata.name]
    words += [] if job.metadata.namespace == "default" else ["--namespace", job.metadata.namespace]
    words += [] if output == DEFAULT_OUTPUT else ["--store", output]
    return f"For the full report: {shlex.join(words)}"


@contextmanager
def _failure_shown(as_json: bool) -> Iterator[None]:
    """With --json, standard output holds a status whatever happens."""
    from enginetune.tuning import local

    try:
        yield
    except EnginetuneError as error:
        if as_json:
            print_json(local.final_status(error).to_wire())
        raise
    except KeyboardInterrupt:
        err.print("Interrupted. Finished trials are kept: run the same command to resume.", soft_wrap=True)
        raise


def _input_flags(
    samples: str | None,
    columns: list[str] | None,
    preprocessor: str | None,
    dim: list[str] | None,
    value: list[str] | None,
    traffic: list[str] | None,
    state: list[str] | None,
) -> Overrides:
    sources = {"samples": samples, "columns": columns or None, "preprocessor": preprocessor}
    calls = {**overrides.traffic(traffic), **overrides.state(state)}
    return {**overrides_of(sources), **overrides.dims(dim), **overrides.values(value), **calls}
