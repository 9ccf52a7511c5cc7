"""Writes one model into a repository: NAME/config.pbtxt, and in NAME/1 the files that Triton's back end reads."""

import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from enginetune.api.base import Record
from enginetune.api.domain import size_range
from enginetune.api.engine import StoredEngine
from enginetune.api.errors import BadInputError
from enginetune.api.messages import spec_field
from enginetune.api.pipeline import PIPELINE_FILES
from enginetune.backends.base import USE_PYTHON, other_answers_in_triton
from enginetune.backends.options.shared import PIN_DIMENSIONS
from enginetune.backends.registry import backend
from enginetune.catalog.export.config import HEADER, Config, configure, translate
from enginetune.catalog.export.python import python_model
from enginetune.catalog.export.tensors import interface_of, is_compiled
from enginetune.graph.recipe import MODEL_FILE
from enginetune.runtime.loading import candidate_of
from enginetune.runtime.programs import ORIGINAL_FOLDER, PROGRAMS_FILE, Programs
from enginetune.runtime.refit.weight_map import REFIT_FILES, WEIGHTS_FILE
from enginetune.runtime.stored import REPORT_FILE, TRIALS_FILE, LocalEngine

CONFIG_FILE = "config.pbtxt"
_NOT_OF_THE_MODEL = {PROGRAMS_FILE, *REFIT_FILES, REPORT_FILE, TRIALS_FILE}


class Exported(Record):
    """The result of an export."""

    folder: Path
    runtime: str
    """What Triton's back end should have been built with, or its Python have installed."""
    server_flags: list[str]
    pool_bytes: int | None = None
    warnings: list[str]


def export(
    engines: list[LocalEngine], repository: Path, name: str | None = None, *, force: bool = False, python: bool = False
) -> Exported:
    """Exports an engine, or one model's plans for different GPUs. With `python`, Triton runs the engine itself."""
    first = engines[0].record
    name = name or re.sub(r"[^\w.-]+", "-", first.model.name, flags=re.ASCII).strip(".-")[:128] or "model"
    if not re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII):
        raise BadInputError(f"--name {name!r}: use letters, digits, dots, hyphens and underscores.")
    config, files = (python_model if python else native_model)(name, engines)
    _write(repository / name, config.text, files, force)
    return Exported(
        folder=repository / name,
        runtime=f"{first.backend} {first.runtime_version}",
        server_flags=[f"--model-repository={repository}", *config.server_flags],
        pool_bytes=config.pool_bytes,
        warnings=config.warnings,
    )


def _is_an_export(folder: Path) -> bool:
    config = folder / CONFIG_FILE
    is_ours = config.is_file() and config.read_bytes().startswith(HEADER.encode())
    return is_ours and {path.name for path in folder.iterdir()} <= {CONFIG_FILE, "1"}


def _write(folder: Path, config: str, files: Mapping[str, Path], force: bool) -> None:
    if folder.exists() and not _is_an_export(folder):
        raise BadInputError(f"{folder} exists, and holds files that no export wrote. Choose another --name.")
    if folder.exists() and not force:
        raise BadInputError(f"{folder} exists. Choose another --name, or replace an earlier export with --force.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as temporary:
            fresh = Path(temporary) / "new"
            for name, source in files.items():
                (fresh / "1" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, fresh / "1" / name)
            (fresh / CONFIG_FILE).write_text(config, encoding="utf-8")
            if folder.exists():
                folder.rename(Path(temporary) / "old")
            fresh.rename(folder)
    except OSError as error:
        raise BadInputError(f"Cannot write {folder}: {error.strerror}. Name another place.") from None


def native_model(name: str, engines: list[LocalEngine]) -> tuple[Config, dict[str, Path]]:
    """Returns the configuration, from the first engine's settings, and the files by their names in the version."""
    first = engines[0]
    for engine in engines:
        _check_servable(engine.record)
        _check_unguarded(engine)
        backend(engine.record.backend).check_graph_for_triton(engine.folder)
    if len(engines) == 1:
        return configure(name, first.record, interface_of(first), {}), _files(first)
    warnings = _check_siblings(engines)
    plan = Path(backend(first.record.backend).files[0])
    names = {capability: f"{plan.stem}-{capability}{plan.suffix}" for capability in map(_capability, engines)}
    config = configure(name, first.record, interface_of(first), names)
    config.warnings.extend(warnings)
    return config, {names[_capability(engine)]: engine.folder / plan for engine in engines}


def _capability(engine: LocalEngine) -> str:
    return ".".join(map(str, engine.record.device.capability))


def _check_servable(record: StoredEngine) -> None:
    if record.pipeline and record.pipeline.decodes:
        raise BadInputError(
            f"{record.name} is for {record.pipeline}, and Triton has no decoding loop. Use `enginetune serve`."
        )
    if WEIGHTS_FILE in record.files:
        raise BadInputError(
            f"{record.name} gets its weights when enginetune loads it, so Triton would serve the old ones. "
            f"Tune the model that has the new weights. {USE_PYTHON}"
        )
    if any(program.part is not None for program in record.programs or ()):
        raise BadInputError(f"{record.name} runs in several parts, on more than one runtime. {USE_PYTHON}")
    translate(record)  # Refuses a back end that Triton lacks, and a setting that the answers depend on.
    if (file := backend(record.backend).files[0]) not in record.files:
        raise BadInputError(f"{record.name} has no {file}. Tune again.")


def _check_unguarded(engine: LocalEngine) -> None:
    """Refuses an engine that gives the original model a call which Triton would give to the tuned one."""
    record, domain = engine.record, engine.record.domain
    has_original = any(program.is_original for program in record.programs or ())
    guarded = [name for name, values in domain.values.items() if not values.is_far]
    if inputs := ", ".join(guarded or Programs.read(engine.folder).assumed):
        raise other_answers_in_triton(f"it has no guard on the values of {inputs}, which {record.name} needs")
    if domain.own_rows and not interface_of(engine).batched:
        raise other_answers_in_triton(f"only the original model takes other rows in {', '.join(domain.own_rows)}")
    # A plan knows its own ranges, and a pinned graph its sizes, so Triton refuses any other size.
    for axis, sizes in () if is_compiled(record) else domain.sizes.items():
        is_pinned = sizes.tuned_min == sizes.tuned_max and PIN_DIMENSIONS.is_set_in(record.options)
        if sizes.needs_original and not is_pinned:
            raise other_answers_in_triton(
                f"the tuned graph was checked where {axis} is {size_range(sizes.tuned_min, sizes.tuned_max)}, and "
                "only the original model takes other sizes. For a native export, tune with the whole range in "
                + spec_field("inputs.dims", axis)
            )
    if has_original and not domain.needs_original:
        raise other_answers_in_triton(f"{record.name} gives some calls to the original model")


def _check_siblings(engines: list[LocalEngine]) -> list[str]:
    """Refuses engines that cannot share a model, and returns warnings. Triton has one configuration for all GPUs."""
    first = engines[0]
    if other := next(
        (e.record for e in engines if not is_compiled(e.record) or e.record.backend != first.record.backend), None
    ):
        raise BadInputError(
            f"Only the plans of one back end can share a model, and {other.name} is not one. Export it alone."
        )
    if len(set(map(_capability, engines))) < len(engines):
        raise BadInputError("Two of the engines are for one compute capability. Give one for each kind of GPU.")
    shared: dict[str, Callable[[LocalEngine], object]] = {
        "the model": lambda engine: engine.record.model.digest,
        f"the version of {backend(first.record.backend).title}": lambda engine: engine.record.runtime_version,
        "the batch size": lambda engine: candidate_of(engine.record).rows_per_run,
        "the shapes or the types": interface_of,
    }
    for what, of in shared.items():
        if differing := next((engine.record.name for engine in engines if of(engine) != of(first)), None):
            raise BadInputError(f"{first.record.name} and {differing} differ in {what}. Export each with its --name.")
    return [
        f"{record.name} was tuned with another concurrency or other run-time options. Those of the first count."
        for record in (engine.record for engine in engines[1:])
        if (record.concurrency, translate(record)) != (first.record.concurrency, translate(first.record))
    ]


def _files(engine: LocalEngine) -> dict[str, Path]:
    if is_compiled(engine.record):
        model = backend(engine.record.backend).files[0]
        return {model: engine.folder / model}
    names = [name for name in engine.record.files if name not in (*_NOT_OF_THE_MODEL, *PIPELINE_FILES)]
    names = [name for name in names if not name.startswith(f"{ORIGINAL_FOLDER}/")]
    prefix = f"{MODEL_FILE}/" if len(names) > 1 and translate(engine.record).weights_in_folder else ""
    return {prefix + name: engine.folder / name for name in names}
