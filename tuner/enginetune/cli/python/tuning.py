"""The functions `enginetune.tune` and `enginetune.validate`, and the code that their commands share with them."""

import inspect
import os
import tempfile
import textwrap
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import argument
from enginetune.api.pipeline import PipelineKind
from enginetune.api.signature import Signature
from enginetune.api.spec import SETTINGS, TuningJob
from enginetune.api.status import ModelStatus, TuningJobStatus
from enginetune.api.validation import parse_job
from enginetune.catalog.locate import DEFAULT_OUTPUT
from enginetune.cli.python.console import err
from enginetune.cli.python.jobs import Source, document_of, is_model, overrides_of
from enginetune.cli.python.modules import exported, is_module
from enginetune.cli.python.progress import PrintedStatus, TerminalProgress
from enginetune.cli.python.settings import Wording, add_parameters
from enginetune.cli.python.traffic import with_traffic_of
from enginetune.store import layout
from enginetune.tuning import local
from enginetune.tuning.prepare import prepare
from enginetune.tuning.prepared_store import fetch_prepared, prepared_identity
from enginetune.tuning.search.trial import Observer

if TYPE_CHECKING:
    from torch.nn import Module

_Function = TypeVar("_Function", bound=Callable[..., object])


@dataclass(frozen=True, repr=False)
class Validation:
    """A model that is ready to tune, as `validate` found it. Printing it gives a summary."""

    job: TuningJob
    model: ModelStatus
    signature: Signature
    pipeline: PipelineKind | None = None

    def __repr__(self) -> str:
        model, signature = self.model, self.signature
        name = f"{model.name} at version {model.version}" if model.version else model.name
        batch = f"any size, on {signature.batch_dim}" if signature.batch_dim else f"tuned at {signature.fixed_batch}"
        lines = [f"{self.job.metadata.name} is ready to tune.", f"Model   {name}, {model.digest}"]
        lines += [f"For     {self.pipeline}"] if self.pipeline else []
        lines += [f"Input   {spec.name}: {spec.form}" for spec in signature.inputs]
        lines += [f"Output  {spec.name}: {spec.form}" for spec in signature.outputs]
        lines += [f"Axis    {name}: min {r.min}, opt {r.opt}, max {r.max}" for name, r in signature.dims.items()]
        return "\n".join(
            [*lines, f"Batch   {batch}", f"Data    {model.data}", *(f"Note: {note}" for note in model.notes)]
        )


@dataclass(frozen=True)
class LocalJob:
    """A job for this machine, whose messages name each setting as its user gave it: as a field, flag or keyword."""

    job: TuningJob
    wording: Wording

    @classmethod
    def of(
        cls,
        source: Any,
        name: str | None,
        keywords: Mapping[str, Any],
        folder: Path = Path(DEFAULT_OUTPUT),
        *,
        as_flags: bool = False,
    ) -> Self:
        """Applies the keywords to the source. Samples that are given as values are saved below `folder`.

        So is the export of a module.
        """
        keywords = dict(keywords)
        server = keywords.pop("traffic_from", None)
        if server and keywords.get("traffic"):
            raise InvalidSpecError("Give " + argument("traffic") + " or " + argument("traffic_from") + ", not both.")
        if is_module(source):
            with Wording(as_flags).applied_to_errors():
                source, keywords = exported(source, name, keywords, folder)
        overrides = overrides_of(keywords, folder / layout.SAMPLES())
        wording = Wording(as_flags, None if is_model(source) else overrides.keys())
        document = document_of(source, name, overrides)
        with wording.applied_to_errors():
            job = parse_job(document)
            return cls(with_traffic_of(server, job) if server else job, wording)

    def tune(
        self, output: str | os.PathLike[str], target: str | None, observer: Observer | None = None
    ) -> TuningJobStatus:
        """Tunes the job. Without an observer, its progress goes to standard error."""
        shown = nullcontext(observer) if observer else TerminalProgress(self.job.spec.budget.trials, self.wording)
        with self.wording.applied_to_errors(), shown as follower:
            return self.wording(local.tune(self.job, output=output, target=target, observer=follower))

    def validate(self) -> Validation:
        with (
            self.wording.applied_to_errors(),
            tempfile.TemporaryDirectory() as folder,
            local.open_run(self.job, Path(folder)) as run,
        ):
            model = self.wording(prepare(run, partial(err.print, soft_wrap=True)))
            prepared = fetch_prepared(run, prepared_identity(run))
            kind = prepared.pipeline.kind if prepared.pipeline else None
            return Validation(self.job, model, prepared.info.signature, kind)


def _with_keywords(function: _Function) -> _Function:
    """Lists the settings in the function's signature and in its docstring."""
    add_parameters(
        function, (inspect.Parameter(s.keyword, inspect.Parameter.KEYWORD_ONLY, default=None) for s in SETTINGS)
    )
    entries = (f"{s.keyword} ({s.field}): {s.description}" for s in SETTINGS)
    lines = (textwrap.fill(entry, 100, initial_indent="  ", subsequent_indent="      ") for entry in entries)
    function.__doc__ = "\n".join([f"{inspect.getdoc(function)}\n", "These keywords override the job's fields:", *lines])
    return function


@_with_keywords
def tune(
    job: "Source | Module",
    *,
    output: str | os.PathLike[str] = DEFAULT_OUTPUT,
    target: str | None = None,
    observer: Observer | None = None,
    name: str | None = None,
    progress: bool = True,
    exact: bool = False,
    **settings: Any,
) -> TuningJobStatus:
    """Find the fastest correct way to run a model on this machine, and publish that engine below `output`.

        status = enginetune.tune("model.onnx", trials=20, goal="throughput", dims={"seq": (16, 128, 256)})
        engine = enginetune.load(status.best.uri)

    `job` is a model's path or URI, a torch.nn.Module, a TuningJob's file, or its content. `target` is "cpu", "gpu" or
    one of the job's. `exact` keeps the options that are not named at their defaults. `samples` also takes texts, dicts
    of inputs, or one dict with all samples in an array for each input. A module needs samples, which may also be
    tensors, tuples of its arguments or a DataLoader. `metric` also takes a function of the outputs and the labels
    whose result is higher for better. `traffic_from` is the URL of a server, whose calls give the traffic.

    Progress goes to standard error, unless `progress` is false or an `observer` follows it. Calling this again with
    the same `output` resumes. Raises an EnginetuneError if no engine was published.
    """
    observer = observer or (None if progress else Observer())
    status = LocalJob.of(job, name, settings | {"exact": exact}, Path(output)).tune(output, target, observer)
    return PrintedStatus.model_construct(status.model_fields_set, **dict(status))


@_with_keywords
def validate(job: "Source | Module", *, name: str | None = None, exact: bool = False, **settings: Any) -> Validation:
    """Fetch and check a model and its inputs without tuning, as a cluster does before it takes a GPU.

        print(enginetune.validate("model.onnx", dims={"seq": 128}))

    The arguments mean the same as those of `tune`. Raises an EnginetuneError that says what is missing or wrong.
    """
    with tempfile.TemporaryDirectory() as folder:
        return LocalJob.of(job, name, settings | {"exact": exact}, Path(folder)).validate()
