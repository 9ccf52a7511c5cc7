"""The fields of a job that a keyword or a flag can set, and messages that name them as the user did."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from enginetune.api.errors import EnginetuneError, InvalidSpecError
from enginetune.api.validation import suggestion
from enginetune.backends.options.values import DEFAULT
from enginetune.backends.registry import backend_names
from enginetune.tuning.search.job_options import OTHER_OPTIONS

Overrides = Mapping[tuple[str, ...], object]
"""A value for each path below spec. None leaves the job as it is."""


class Settings(TypedDict, total=False):
    """The keywords of `enginetune.tune`. Each sets a field of the TuningJob, as SETTINGS says."""

    model_name: str | None
    model_version: str | int | None
    samples: str | os.PathLike[str] | Iterable[Mapping[str, Any] | str] | Mapping[str, Any] | None
    """A path or a URI, texts, dicts of inputs, or one dict with all samples in an array for each input."""
    columns: str | Sequence[str] | None
    preprocessor: str | os.PathLike[str] | None
    dims: Mapping[str, int | Sequence[int] | Mapping[str, int]] | None
    """For each dynamic axis, a size or (min, opt, max)."""
    values: Mapping[str, Any] | None
    traffic: Sequence[Mapping[str, Any]] | None
    """The sizes of the calls, such as {"rows": 8, "dims": {"seq": 256}, "share": 0.2}."""
    state: Mapping[str, str] | None
    """For each input of a state, the output that feeds it."""
    goal: str | None
    io: str | None
    max_latency: str | None
    max_memory: str | None
    max_relative_error: float | str | None
    min_cosine: float | str | None
    min_top1_agreement: float | str | None
    output_limits: Mapping[str, Mapping[str, Any]] | None
    """For each output, its own limits, or {"check": False}."""
    metric: str | Callable[..., float] | None
    """A name, or a function of the outputs and the labels whose result is higher for better."""
    task_output: str | None
    labels: str | None
    max_drop: float | str | None
    task: Mapping[str, Any] | None
    """Further fields of the task, such as top_k."""
    backends: str | Sequence[str] | None
    precisions: str | Sequence[str] | None
    batch_sizes: int | Sequence[int | str] | None
    concurrency: int | Sequence[int | str] | None
    options: Mapping[str, Mapping[str, Any]] | None
    """For each back end, the value or the values to try for an option."""
    exact: bool
    refit: str | Sequence[str] | None
    trials: int | str | None
    time: str | None
    rerun: int | str | None
    seed: int | str | None
    sampler: str | None
    promotion: str | None


def absolute(uri: str | os.PathLike[str]) -> str:
    text = os.fspath(uri)
    return text if "://" in text else str(Path(text).expanduser().absolute())


def camel_case(name: str) -> str:
    return re.sub(r"[-_](\w)", lambda found: found[1].upper(), name)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Collection) and not isinstance(value, str) else [value]


def _as_calls(value: Any) -> list[Any]:
    return [value] if isinstance(value, Mapping) else _as_list(value)


def _as_range(size: Any) -> Any:
    is_triple = isinstance(size, tuple | list) and len(size) == 3
    return dict(zip(("min", "opt", "max"), size, strict=True)) if is_triple else size


@dataclass(frozen=True)
class Setting:
    """One field of a job, with its keyword in Python and its flag on the command line."""

    keyword: str
    flag: str
    field: str
    convert: Callable[[Any], Any] = lambda value: value
    depth: int = 0
    """How many levels of a mapping are merged with the job's own, and do not replace it."""


SETTINGS = (
    Setting("model_name", "--model-name", "model.name"),
    Setting("model_version", "--model-version", "model.version"),
    Setting("samples", "--samples", "inputs.samples.uri", absolute),
    Setting("columns", "--column", "inputs.samples.columns", _as_list),
    Setting("preprocessor", "--preprocessor", "inputs.preprocessor.uri", absolute),
    Setting("dims", "--dim", "inputs.dims", _as_range, depth=1),
    Setting("values", "--value", "inputs.values", depth=1),
    Setting("traffic", "--traffic", "inputs.traffic", _as_calls),
    Setting("state", "--state", "inputs.state", depth=1),
    Setting("goal", "--goal", "objective.goal"),
    Setting("io", "--io", "objective.io"),
    Setting("max_latency", "--max-latency", "objective.maxLatency"),
    Setting("max_memory", "--max-memory", "objective.maxMemory"),
    Setting("max_relative_error", "--max-relative-error", "accuracy.maxRelativeError"),
    Setting("min_cosine", "--min-cosine", "accuracy.minCosine"),
    Setting("min_top1_agreement", "--min-top1-agreement", "accuracy.minTop1Agreement"),
    Setting("output_limits", "--output-limit", "accuracy.outputs", depth=2),
    Setting("metric", "--metric", "accuracy.task.metric"),
    Setting("task_output", "--task-output", "accuracy.task.output"),
    Setting("labels", "--labels", "accuracy.task.labels"),
    Setting("max_drop", "--max-drop", "accuracy.task.maxDrop"),
    Setting("task", "--task", "accuracy.task", depth=1),
    Setting("backends", "--backend", "search.backends", _as_list),
    Setting("precisions", "--precision", "search.precisions", _as_list),
    Setting("batch_sizes", "--batch-size", "search.batchSizes", _as_list),
    Setting("concurrency", "--concurrency", "search.concurrency", _as_list),
    Setting("options", "--option", "search.options", _as_list, depth=2),
    Setting("seed", "--seed", "search.seed"),
    Setting("sampler", "--sampler", "search.sampler"),
    Setting("refit", "--refit", "refit.weights", _as_list),
    Setting("trials", "--trials", "budget.trials"),
    Setting("time", "--time", "budget.time"),
    Setting("rerun", "--rerun", "rerun"),
    Setting("promotion", "--no-promote", "promotion"),
)


def overrides_of(settings: Mapping[str, Any]) -> Overrides:
    known = {setting.keyword: setting for setting in SETTINGS}
    found: dict[tuple[str, ...], object] = {}
    if settings.get("exact"):
        found |= {("search", "options", name.value, OTHER_OPTIONS): [DEFAULT] for name in backend_names()}
    for keyword, value in settings.items():
        if keyword not in known and keyword != "exact":
            raise InvalidSpecError(f"There is no keyword {keyword}; {suggestion(keyword, [*known, 'exact'])}")
        if keyword in known and value is not None:
            setting = known[keyword]
            found |= _leaves(setting, tuple(setting.field.split(".")), value, setting.depth)
    return found


def _leaves(setting: Setting, path: tuple[str, ...], value: Any, depth: int) -> dict[tuple[str, ...], object]:
    if not depth:
        return {path: setting.convert(value)}
    if not isinstance(value, Mapping):
        raise InvalidSpecError(f"{setting.keyword}: needs a dict by name, but has {value!r}.")
    # The last level of these holds fields, which may be spelled as in Python or as in a job file.
    spelled = camel_case if depth == 1 and setting.field.startswith("accuracy") else str
    parts = (_leaves(setting, (*path, spelled(name)), item, depth - 1) for name, item in value.items())
    return {place: item for part in parts for place, item in part.items()}


@dataclass(frozen=True)
class Wording:
    """Puts the flag or the keyword that a user would give in place of each field that a message names."""

    settings: tuple[Setting, ...]
    as_flags: bool

    @classmethod
    def of(cls, overrides: Overrides, *, has_job_file: bool, as_flags: bool) -> "Wording":
        """Someone with a job file hears of its fields, but for those that they have overridden."""
        given = [".".join(path) for path, value in overrides.items() if value is not None]
        chosen = (s for s in SETTINGS if not has_job_file or any(path.startswith(s.field) for path in given))
        return cls(tuple(chosen), as_flags)

    def __call__(self, text: str) -> str:
        for setting in self.settings:
            # A message may name the record, such as spec.refit, whose one field the setting gives.
            record, _, last = setting.field.rpartition(".")
            name = rf"{re.escape(record)}(\.{last})?" if last in ("uri", "weights") else re.escape(setting.field)
            start = r"spec\." if name.startswith(("refit", "rerun", "promotion")) else r"(spec\.)?"
            key = r"(\.(?P<key>[^\s:,]*[^\s:,.]))?" if setting.depth else r"(\[\d+\])?"
            text = re.sub(rf"(?<![\w./'\"-]){start}{name}{key}(?![\w]|\.\w)", self._namer(setting), text)
        return (
            text.replace("{min, opt, max}", "MIN:OPT:MAX, as in --dim NAME=128" if self.as_flags else "(min, opt, max)")
            if self._has_dims
            else text
        )

    @contextmanager
    def applied_to_errors(self) -> Iterator[None]:
        try:
            yield
        except EnginetuneError as error:
            error.args = (self(str(error)),)
            raise

    @property
    def _has_dims(self) -> bool:
        return any(setting.keyword == "dims" for setting in self.settings)

    def _namer(self, setting: Setting) -> Callable[[re.Match[str]], str]:
        def name(found: re.Match[str]) -> str:
            key = found.groupdict().get("key")
            if self.as_flags:
                return f"{setting.flag} {key}" if key else setting.flag
            keys = key.split(".", setting.depth - 1) if key else []
            return setting.keyword + ("".join(f"[{part!r}]" for part in keys) or "=")

        return name
