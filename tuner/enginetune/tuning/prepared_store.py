"""Keeps a prepared model in the store: its examples with the job, and the model itself once for each namespace."""

import shutil
from pathlib import Path

from enginetune.api.base import Record, fingerprint
from enginetune.api.errors import EnginetuneError
from enginetune.api.messages import spec_field
from enginetune.catalog.ownership import MODEL_MARK, JobLinks, ModelMark, links_key, model_prefix
from enginetune.model.prepared import (
    CALLS_FILE,
    INFO_FILE,
    MODEL_FILE,
    ExampleKind,
    ModelInfo,
    PreparedModel,
    Purpose,
    ShapePoint,
    examples_file,
)
from enginetune.store.objects import Store, bytes_digest, folder_digests
from enginetune.tuning.run import Run

_MODEL_FOLDER = Path(MODEL_FILE).parent.name
# These follow from the other examples, so a study that began without them goes on. Its winner has to pass them.
_DERIVED = {
    examples_file(Path(), purpose, kind).name
    for purpose in Purpose
    for kind in (
        ExampleKind.EDGES,
        ExampleKind.BRANCHES,
        ExampleKind.FINITE,
        ExampleKind.NEIGHBOURS,
        ExampleKind.TRAFFIC,
    )
} | {CALLS_FILE}
_AGAIN = "Raise " + spec_field("retry") + ", or run the command again."


class _Pointer(Record):
    prepared: str
    """The fingerprint of the prepared folder, which is also its name."""


def keep_prepared(run: Run, model: PreparedModel) -> None:
    """Move the folder into the store."""
    store, digests = run.store, folder_digests(model.folder)
    # Named by content: a changed spec keeps its study unless it changes the model or the examples.
    identity = fingerprint(digests)
    shared = {name: digest for name, digest in digests.items() if name.startswith(f"{_MODEL_FOLDER}/")}
    links = JobLinks(study=_study(run, model.info, digests), model=fingerprint(shared) if shared else None)
    # First, since they are also what shows a prune that the job's folder is ours, and which model it needs.
    store.put_record(_pointer_key(run), _Pointer(prepared=identity))
    store.put_record(links_key(_pointer_key(run)), links)
    if links.model:
        prefix = model_prefix(run.job.metadata.namespace, links.model)
        # Written anew each time, so that a prune sees a model that has just come into use.
        store.put_record(f"{prefix}/{MODEL_MARK}", ModelMark(files=[Path(name).name for name in shared]))
        _move(store, model.folder / _MODEL_FOLDER, prefix, [Path(name).name for name in shared])
    own = sorted(digests.keys() - shared.keys(), key=lambda name: name == INFO_FILE)
    _move(store, model.folder, f"{run.prefix}/prepared/{identity}", own)


def prepared_identity(run: Run) -> str:
    pointer = run.store.get_record(_pointer_key(run), _Pointer)
    if pointer is None:
        raise EnginetuneError(f"The store has no prepared model for this job. Was it emptied? {_AGAIN}")
    return pointer.prepared


def study_identity(run: Run) -> str:
    return _links(run).study or prepared_identity(run)


def fetch_prepared(run: Run, identity: str) -> PreparedModel:
    store, prefix, folder = run.store, f"{run.prefix}/prepared/{identity}", run.scratch / "prepared"
    shared = (key := _links(run).model) and model_prefix(run.job.metadata.namespace, key)
    if store.folder and not shared:
        return PreparedModel.open(store.folder / prefix)
    if store.folder and shared:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        parts = {path.name: path for path in (store.folder / prefix).iterdir()}
        for name, path in (parts | {_MODEL_FOLDER: store.folder / shared}).items():
            (folder / name).symlink_to(path)
        return PreparedModel.open(folder)
    paths = {key: folder / key.removeprefix(f"{prefix}/") for key in store.sizes(prefix)}
    if shared:
        names = (Path(key).name for key in store.sizes(shared))
        paths |= {f"{shared}/{name}": folder / _MODEL_FOLDER / name for name in names if name != MODEL_MARK}
    for key, path in paths.items():
        store.download(key, path)
    if fingerprint(folder_digests(folder)) != identity:
        raise EnginetuneError(f"The prepared model in the store is damaged or incomplete. {_AGAIN}")
    return PreparedModel.open(folder)


def _study(run: Run, info: ModelInfo, digests: dict[str, str]) -> str:
    """What names the job's studies. They go on if only the model's derived name differs from an earlier run's."""
    essential = {name: digest for name, digest in digests.items() if name not in _DERIVED}
    if pointer := run.store.get_record(_pointer_key(run), _Pointer):
        earlier = study_identity(run)
        if pointer.prepared == fingerprint(digests):
            return earlier
        content = run.store.get(f"{run.prefix}/prepared/{pointer.prepared}/{INFO_FILE}")
        is_same = content and fingerprint(essential | {INFO_FILE: bytes_digest(content)}) == earlier
        if content and is_same and ModelInfo.model_validate_json(content).replace(name=info.name) == info:
            return earlier
    return _first_release_study(run, info, digests) or fingerprint(essential)


def _first_release_study(run: Run, info: ModelInfo, digests: dict[str, str]) -> str | None:
    """That release refused a text shorter than the shortest sample. Its trials hold for the wider range too."""

    def essence(of: ModelInfo) -> object:
        dims = {name: dim if dim.is_fixed else dim.replace(min=0) for name, dim in of.signature.dims.items()}
        return of.digest, of.data, of.task, of.signature.replace(dims=dims)

    keys, usual = run.store.sizes(f"{run.prefix}/runs"), examples_file(Path(), Purpose.SEARCH, ShapePoint.OPT).name
    for key in (key for key in keys if Path(key).suffixes == [".json"] and links_key(key) not in keys):
        if pointer := run.store.get_record(key, _Pointer):
            prefix = f"{run.prefix}/prepared/{pointer.prepared}"
            earlier = run.store.get_record(f"{prefix}/{INFO_FILE}", ModelInfo)
            is_alike = earlier and essence(earlier) == essence(info)
            if is_alike and bytes_digest(run.store.get(f"{prefix}/{usual}") or b"") == digests[usual]:
                return pointer.prepared
    return None


def _move(store: Store, folder: Path, prefix: str, names: list[str]) -> None:
    """Stores those files that are not there yet, in order."""
    stored = store.sizes(prefix)
    for name in (name for name in names if f"{prefix}/{name}" not in stored):
        if store.folder:  # The scratch folder is on the same disk, so this is atomic and copies nothing.
            (store.folder / prefix / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(folder / name, store.folder / prefix / name)
        else:
            store.put(f"{prefix}/{name}", folder / name)


def _links(run: Run) -> JobLinks:
    return run.store.get_record(links_key(_pointer_key(run)), JobLinks) or JobLinks()


def _pointer_key(run: Run) -> str:
    return f"{run.prefix}/runs/{run.key}.json"
