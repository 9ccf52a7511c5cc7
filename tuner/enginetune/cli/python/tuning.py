"""`enginetune.tune` and `enginetune.validate`."""

import os
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from enginetune.api.signature import Signature, TensorSpec
from enginetune.api.spec import TuningJob
from enginetune.api.status import ModelStatus, TuningJobStatus
from enginetune.catalog.locate import DEFAULT_OUTPUT
from enginetune.cli.python.jobs import Source, is_model, job_from
from enginetune.cli.python.progress import TerminalProgress
from enginetune.cli.python.samples import saved
from enginetune.cli.python.settings import Overrides, Settings, Wording, overrides_of
from enginetune.tuning import local
from enginetune.tuning.measure import task_metrics
from enginetune.tuning.observer import Observer
from enginetune.tuning.prepare import prepare
from enginetune.tuning.prepared_store import fetch_prepared, prepared_identity


@dataclass(frozen=True)
class Validation:
    """A model that is ready to tune, as `validate` found it. Printing it gives a summary."""

    job: TuningJob
    model: ModelStatus
    signature: Signature

    def __str__(self) -> str:
        model, signature = self.model, self.signature
        name = f"{model.name} at version {model.version}" if model.version else model.name
        batch = f"any size, on {signature.batch_dim}" if signature.batch_dim else f"tuned at {signature.fixed_batch}"
        lines = [f"{self.job.metadata.name} is ready to tune.", f"Model   {name}, {model.digest}"]
        lines += [f"Input   {_tensor(spec)}" for spec in signature.inputs]
        lines += [f"Output  {_tensor(spec)}" for spec in signature.outputs]
        lines += [f"Axis    {name}: min {r.min}, opt {r.opt}, max {r.max}" for name, r in signature.dims.items()]
        return "\n".join(
            [*lines, f"Batch   {batch}", f"Data    {model.data}", *(f"Note: {note}" for note in model.notes)]
        )


def tune(
    job: Source,
    *,
    output: str | os.PathLike[str] = DEFAULT_OUTPUT,
    target: str | None = None,
    observer: Observer | None = None,
    name: str | None = None,
    progress: bool = True,
    **settings: Unpack[Settings],
) -> TuningJobStatus:
    """Find the fastest correct way to run a model on this machine, and publish that engine below `output`.

        status = enginetune.tune("model.onnx", trials=20, goal="throughput", dims={"seq": (16, 128, 256)})
        engine = enginetune.load(status.best.uri)

    `job` is a model's path or URI, a TuningJob's file, or its content. The other keywords override its fields:
    model_name, model_version, samples, columns, preprocessor, dims, values, traffic, state, goal, io, max_latency,
    max_memory, max_relative_error, min_cosine, min_top1_agreement, output_limits, metric, task_output, labels,
    max_drop, task, backends, precisions, batch_sizes, concurrency, options, exact, refit, trials, time, rerun, seed,
    sampler and promotion.
    `target` is "cpu", "gpu" or one of the job's.

    Progress goes to standard error, unless `progress` is false or an `observer` follows it. Calling this again with
    the same `output` resumes. Raises an EnginetuneError if no engine was published.
    """
    overrides = _overrides(settings, Path(output, "samples"))
    wording = Wording.of(overrides, has_job_file=not is_model(job), as_flags=False)
    with wording.applied_to_errors():
        tuning_job = job_from(job, name, overrides)
        shown = TerminalProgress(tuning_job.spec.budget.trials, wording) if progress and not observer else None
        with shown or nullcontext():
            return local.tune(tuning_job, output=output, target=target, observer=observer or shown)


def validate(job: Source, *, name: str | None = None, **settings: Unpack[Settings]) -> Validation:
    """Fetch and check a model and its inputs without tuning, as a cluster does before it takes a GPU.

        print(enginetune.validate("model.onnx", dims={"seq": 128}))

    It takes the keywords of `tune`, and checks them too. Raises an EnginetuneError that says what is missing or wrong.
    """
    with tempfile.TemporaryDirectory() as folder:
        overrides = _overrides(settings, Path(folder))
        with Wording.of(overrides, has_job_file=not is_model(job), as_flags=False).applied_to_errors():
            return validate_job(job_from(job, name, overrides))


def _overrides(settings: Settings, folder: Path) -> Overrides:
    """A job holds neither arrays nor functions. Samples go to `folder`, and a metric is registered under a name."""
    samples, metric, function = settings.get("samples"), settings.get("metric"), None
    if samples is not None and not isinstance(samples, str | os.PathLike):
        settings = settings | {"samples": saved(samples, folder)}
    if callable(metric):
        settings, function = settings | {"metric": "python"}, task_metrics.register(metric)
    return {**overrides_of(settings), ("accuracy", "task", "function"): function}


def validate_job(job: TuningJob) -> Validation:
    with tempfile.TemporaryDirectory() as folder, local.open_run(job, Path(folder)) as run:
        model = prepare(run)
        return Validation(job, model, fetch_prepared(run, prepared_identity(run)).info.signature)


def _tensor(spec: TensorSpec) -> str:
    return f"{spec.name}: {spec.dtype}[{', '.join(map(str, spec.shape))}]"
