"""Makes a job from whatever a user gave: a job file, a job's content or a bare model, and settings on top."""

import hashlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from enginetune.api.errors import InvalidSamplesError, InvalidSpecError
from enginetune.api.identity import REGISTERED, is_uri, is_version
from enginetune.api.settings import FieldPath
from enginetune.api.spec import SETTINGS, TuningJob
from enginetune.api.validation import parse_job, suggestion
from enginetune.backends.options.option import DEFAULT
from enginetune.backends.registry import backend_names
from enginetune.cli.python.settings import absolute
from enginetune.model.inputs.samples import MOST_SAMPLES
from enginetune.model.prepared import arrays_digest
from enginetune.model.sample_formats.records import decode
from enginetune.tuning.local import read_job
from enginetune.tuning.measure import task_metrics
from enginetune.tuning.search.space_builder import OTHER_OPTIONS

Source = TuningJob | Mapping[str, Any] | str | os.PathLike[str]

_JOB_SUFFIXES = (".yaml", ".yml", ".json")
_LARGEST_UNNAMED_JOB = 2**16
_GENERIC_NAMES = {"model", "onnx"}


def overrides_of(keywords: Mapping[str, Any], samples_folder: Path) -> dict[FieldPath, Any]:
    """Returns the values of a job that these keywords replace. A keyword that is None replaces nothing.

    A job holds neither arrays nor functions, so samples go to `samples_folder` and a metric is registered by name.
    """
    known = [*(setting.keyword for setting in SETTINGS), "exact"]
    if unknown := [keyword for keyword in keywords if keyword not in known]:
        raise InvalidSpecError(f"There is no keyword {unknown[0]}; {suggestion(unknown[0], known)}")
    given = {keyword: value for keyword, value in keywords.items() if value is not None}
    found: dict[FieldPath, Any] = {}
    if given.get("exact"):
        found |= {("search", "options", name.value, OTHER_OPTIONS): [DEFAULT] for name in backend_names()}
    if not isinstance(given.get("samples", ""), str | os.PathLike):
        given["samples"] = _save_samples(given["samples"], samples_folder)
    if callable(given.get("metric")):
        found["accuracy", "task", "function"], given["metric"] = task_metrics.register(given["metric"]), "python"
    for setting in SETTINGS:
        if (value := given.get(setting.keyword)) is not None:
            is_path = setting.path[-1] == "uri" and isinstance(value, str | os.PathLike)
            found |= setting.overrides(absolute(value) if is_path else value)
    return found


def document_of(source: Source, name: str | None, overrides: Mapping[FieldPath, Any]) -> dict[str, Any]:
    """Returns a job's content with the overrides applied. `name` chooses among a file's jobs, or else names the job."""
    document: dict[str, Any]
    model_name = _as_job_name(str(overrides.get(("model", "name")) or ""))
    if isinstance(source, TuningJob):
        document = source.to_wire()
    elif isinstance(source, Mapping):
        document = parse_job(_named(source, name)).to_wire()
    elif is_model(source):
        document = _named({"spec": {"model": {"uri": absolute(source)}}}, name or model_name)
    else:
        document = read_job(Path(source), name).to_wire()
    for (*parents, last), value in overrides.items():
        section = document["spec"]
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
    return document


def is_model(source: Source) -> bool:
    """Returns true if the source is a bare model, and false if it is a job."""
    if not isinstance(source, str | os.PathLike):
        return False
    text = os.fspath(source)
    return is_uri(text) or not (text.lower().endswith(_JOB_SUFFIXES) or _reads_like_a_job(Path(text)))


def _named(document: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    """Returns the document with a name. A job that has none is named after its model."""
    try:
        metadata = {"name": name or _name_for(absolute(document["spec"]["model"]["uri"]))} | (
            document.get("metadata") or {}
        )
    except (KeyError, TypeError):  # Validation will say what is wrong.
        return {"metadata": {"name": "job"}, **document}
    return {**document, "metadata": metadata}


def _reads_like_a_job(path: Path) -> bool:
    try:
        is_small = path.suffix.lower() != ".onnx" and path.is_file() and path.stat().st_size < _LARGEST_UNNAMED_JOB
        return is_small and re.search(r'TuningJob|\bspec"?:', decode(path.read_bytes())) is not None
    except (OSError, ValueError):
        return False


def _name_for(uri: str) -> str:
    """Returns the last part of the path that identifies the model: resnet for resnet/onnx/model.onnx."""
    if registered := REGISTERED.fullmatch(uri):
        return _as_job_name(registered["name"]) or "model"
    path = PurePosixPath(urlsplit(uri).path if "://" in uri else uri)
    for part in (path.stem, *reversed(path.parent.parts)):
        if (name := _as_job_name(part)) and name not in _GENERIC_NAMES and not is_version(part):
            return name
    return "model"


def _as_job_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:40].strip("-")


def _save_samples(samples: Iterable[Mapping[str, Any] | str], parent: Path) -> Path:
    """Writes samples to files that are named after their content, so that the same samples resume the same job."""
    # A stream may have no end.
    given = [samples] if isinstance(samples, Mapping) else list(itertools.islice(samples, MOST_SAMPLES))
    calls = [{"text": sample} if isinstance(sample, str) else sample for sample in given]
    if wrong := [number for number, call in enumerate(calls) if not isinstance(call, Mapping)]:
        raise InvalidSamplesError(f"samples: item {wrong[0]} is neither text nor a dict of inputs by name.")
    if not calls:
        raise InvalidSamplesError("samples: there are none. An iterator can be read only once.")
    arrays = [{name: _array(number, name, value) for name, value in call.items()} for number, call in enumerate(calls)]
    name = hashlib.sha256(repr(list(calls[0])).encode() + b"".join(map(arrays_digest, arrays))).hexdigest()[:16]
    if all(array.dtype.kind == "U" or not array.ndim for array in arrays[0].values()):
        lines = (json.dumps({key: array.tolist() for key, array in call.items()}) + "\n" for call in arrays)
        files = {f"{name}.jsonl": "".join(lines).encode()}
    elif isinstance(samples, Mapping):
        files = {f"{name}.npz": _npz(arrays[0])}
    else:
        files = {f"{name}/{number:04}.npz": _npz(call) for number, call in enumerate(arrays)}
    for path, content in files.items():
        (parent / path).parent.mkdir(parents=True, exist_ok=True)
        (parent / path).write_bytes(content)
    return parent / Path(next(iter(files))).parts[0]


def _array(number: int, name: str, value: Any) -> np.ndarray[Any, Any]:
    try:
        if (array := np.asarray(value)).dtype.kind in "biufU":
            return array
        cause = f"it is a {type(value).__name__}"
    except (TypeError, ValueError, RuntimeError) as error:
        cause = str(error)
    raise InvalidSamplesError(f"samples: {name!r} of item {number} is neither text nor an array on the host: {cause}.")


def _npz(arrays: Mapping[str, Any]) -> bytes:
    np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
    return content.getvalue()
