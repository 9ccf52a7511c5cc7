"""Keeps a prepared model in the store: its examples with the job, and the model itself once for each namespace."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from enginetune.api.base import Record, fingerprint
from enginetune.api.engine import StoredEngine
from enginetune.api.errors import DamagedStateError
from enginetune.api.messages import argument, redact, spec_field
from enginetune.catalog.ownership import JobLinks, ModelMark
from enginetune.model.decoding.traces import read_traces
from enginetune.model.prepared import (
    INFO_FILE,
    MODEL_FILE,
    ExampleKind,
    ModelInfo,
    PreparedModel,
    Purpose,
    ShapePoint,
    arrays_digest,
)
from enginetune.store import layout
from enginetune.store.objects import Store, folder_digests
from enginetune.tuning.run import Run

_MODEL_FOLDER = Path(MODEL_FILE).parent.name


class _Pointer(Record):
    prepared: str
    """The fingerprint of the prepared folder, which is also its name."""


def keep_prepared(run: Run, model: PreparedModel) -> None:
    """Moves a prepared folder into the store. It replaces each stored file that is missing or damaged."""
    store, info, digests = run.store, model.info, folder_digests(model.folder)
    identity = fingerprint(digests)
    shared = {name: digest for name, digest in digests.items() if name.startswith(f"{_MODEL_FOLDER}/")}
    model_key = fingerprint(shared)
    # A study outlasts any change of the spec, or of enginetune's wording, that leaves the model and its inputs alone.
    study = fingerprint(model_key, inputs_digest(model), info.digest, info.data, info.task)
    # These come first, since they show a prune that the job's folder is ours, and which model it needs.
    store.put_record(layout.RUN.within(run.prefix, key=run.key), _Pointer(prepared=identity))
    store.put_record(layout.RUN_LINKS.within(run.prefix, key=run.key), JobLinks(study=study, model=model_key))
    # The mark is written anew each time, so that a prune sees a model that has just come into use.
    copy = _model_prefix(run, model_key)
    store.put_record(layout.MODEL_MARK.within(copy), ModelMark(files=[Path(name).name for name in shared]))
    own = layout.PREPARED.within(run.prefix, key=identity)
    for name, digest in digests.items():
        if name in shared:
            key = layout.MODEL_COPY_FILE.within(copy, path=Path(name).name)
        else:
            key = layout.PREPARED_FILE.within(own, path=name)
        if store.digest(key) != digest:
            store.move(key, model.folder / name)


def inputs_digest(model: PreparedModel) -> str:
    """Returns a digest of the examples' inputs. The last bits of their outputs depend on the CPU that prepared them."""
    sets = [(purpose, point) for purpose in (Purpose.SEARCH, Purpose.HOLDOUT) for point in model.info.points]
    sets.append((Purpose.CALIBRATION, ShapePoint.OPT))
    sets = [] if model.decoder else sets  # Their caches are outputs too.
    digests = [arrays_digest(example.inputs).hex() for chosen in sets for example in model.examples(*chosen)]
    for kind in (ExampleKind.OWN_SIZES, ExampleKind.TASK):
        for example in (*model.examples_of(Purpose.SEARCH, kind), *model.examples_of(Purpose.HOLDOUT, kind)):
            digests.append(
                arrays_digest(example.inputs | ({} if example.labels is None else {"": example.labels})).hex()
            )
    if model.decoder:
        traces = [
            trace for purpose in (Purpose.SEARCH, Purpose.HOLDOUT) for trace in read_traces(model.folder, purpose)
        ]
        digests += [fingerprint(trace.pieces, trace.label, arrays_digest(trace.source).hex()) for trace in traces]
    return fingerprint(model.info.signature, digests)


def prepared_identity(run: Run) -> str:
    """Returns the fingerprint of the run's prepared folder."""
    key = layout.RUN.within(run.prefix, key=run.key)
    pointer = run.store.get_readable(key, _Pointer)
    if not pointer or not layout.is_hash(pointer.prepared):
        raise _damage(run.store, key)
    return pointer.prepared


def study_identity(run: Run) -> str:
    """Returns what the model and its examples add to the names of the run's studies."""
    return _links(run).study or prepared_identity(run)


def fetch_prepared(run: Run, identity: str) -> PreparedModel:
    """Opens the run's prepared model, after checking all its files against the fingerprint that names it."""
    store, folder = run.store, run.scratch / "prepared"
    prefix, keys = layout.PREPARED.within(run.prefix, key=identity), prepared_keys(run, identity)
    shutil.rmtree(folder, ignore_errors=True)
    if store.folder:
        digests = {name: store.digest(key) for name, key in keys.items()}
    else:
        for name, key in keys.items():
            store.download(key, folder / name)
        digests = dict(folder_digests(folder))
    if fingerprint(digests) != identity:
        copy = _links(run).model
        raise _damage(store, prefix, *([_model_prefix(run, copy)] if copy else []))
    if store.folder:
        # ONNX refuses a weight file that is a link, so a whole folder is linked.
        links = {Path(name).parts[0]: store.folder / key.rsplit("/", name.count("/"))[0] for name, key in keys.items()}
        folder.mkdir(parents=True)
        for name, path in links.items():
            (folder / name).symlink_to(path)
    return PreparedModel.open(folder)


def find_prepared(store: Store, record: StoredEngine) -> PreparedModel | None:
    """Returns the intact examples that an engine was tuned on, if a folder store still has them."""
    assert store.folder
    source, wanted = record.source, (record.model.digest, record.signature)
    files = store.listing(layout.JOB.listing(namespace=source.namespace, job=source.job))
    keys = [file.key for file in sorted(files, key=lambda file: file.modified, reverse=True)]
    in_use = {each.prepared for key in keys if layout.RUN.parse(key) and (each := store.get_readable(key, _Pointer))}
    damaged = []
    for prefix in filter(None, dict.fromkeys(map(layout.PREPARED.folder_of, keys))):
        identity = Path(prefix).name
        info = store.get_readable(layout.PREPARED_FILE.within(prefix, path=INFO_FILE), ModelInfo)
        is_wanted = info is not None and (info.digest, info.signature) == wanted
        if not (is_wanted or identity in in_use):
            continue
        own = {name: store.digest(key) for name, key in _own_keys(store, prefix).items()}
        if any(fingerprint(own | model) == identity for model in _model_digests(store, source.namespace, keys)):
            if is_wanted:
                return PreparedModel.open(store.folder / prefix)
        elif identity in in_use:  # The model of any other folder may have been pruned.
            damaged.append(redact(store.uri_of(prefix)))
    if damaged:
        raise DamagedStateError(
            f"The examples of the job {source.job} at {damaged[0]}, or its copy of the model, are damaged. "
            "Run that job again to prepare them anew, or give " + argument("samples") + "."
        )
    return None


def _model_digests(store: Store, namespace: str, keys: list[str]) -> Iterator[dict[str, str | None]]:
    """Yields the digests of each model that a job with these keys may have used, with the likeliest first."""
    yield {}  # Earlier releases could keep the model beside the examples.
    links = filter(None, (store.get_readable(key, JobLinks) for key in keys if layout.RUN_LINKS.parse(key)))
    linked = [
        layout.MODEL(namespace=namespace, key=str(each.model)) for each in links if layout.is_hash(each.model or "")
    ]
    stored = map(layout.MODEL.folder_of, store.sizes(layout.MODEL.listing(namespace=namespace)))
    for prefix in filter(None, dict.fromkeys([*linked, *stored])):
        yield {name: store.digest(key) for name, key in _model_keys(store, prefix).items()}


def prepared_keys(run: Run, identity: str) -> dict[str, str]:
    """Returns the key of each stored file of the run's prepared model, by the file's path in a prepared folder."""
    keys, model_key = _own_keys(run.store, layout.PREPARED.within(run.prefix, key=identity)), _links(run).model
    return keys | (_model_keys(run.store, _model_prefix(run, model_key)) if model_key else {})


def _own_keys(store: Store, prefix: str) -> dict[str, str]:
    # File managers leave hidden files of their own in a folder.
    return {key.removeprefix(f"{prefix}/"): key for key in store.sizes(prefix) if not Path(key).name.startswith(".")}


def _model_keys(store: Store, prefix: str) -> dict[str, str]:
    mark = layout.MODEL_MARK.within(prefix)
    return {f"{_MODEL_FOLDER}/{name}": key for name, key in _own_keys(store, prefix).items() if key != mark}


def _links(run: Run) -> JobLinks:
    key = layout.RUN_LINKS.within(run.prefix, key=run.key)
    try:
        links = run.store.get_record(key, JobLinks) or JobLinks()  # 0.1.0 wrote none.
    except ValidationError:
        raise _damage(run.store, key) from None
    if not all(map(layout.is_hash, filter(None, (links.study, links.model)))):
        raise _damage(run.store, key)
    return links


def _model_prefix(run: Run, key: str) -> str:
    return layout.MODEL(namespace=run.job.metadata.namespace, key=key)


def _damage(store: Store, *keys: str) -> DamagedStateError:
    uris = " or ".join(redact(store.uri_of(key)) for key in keys)
    return DamagedStateError(
        f"The job's prepared model is damaged or incomplete at {uris}. Run the command again, or in a cluster "
        "raise " + spec_field("retry") + ". That prepares the model again, and keeps the study."
    )
