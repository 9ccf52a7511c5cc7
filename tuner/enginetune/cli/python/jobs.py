"""Makes a job from whatever a user gave: a job file, a job's content or a bare model, and settings on top."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from enginetune.api.documents import decode
from enginetune.api.identity import is_version
from enginetune.api.spec import TuningJob
from enginetune.api.validation import parse_job
from enginetune.cli.python.settings import Overrides, absolute
from enginetune.tuning.local import read_job

Source = TuningJob | Mapping[str, Any] | str | os.PathLike[str]

_JOB_SUFFIXES = (".yaml", ".yml", ".json")
_LARGEST_UNNAMED_JOB = 2**16
_GENERIC_NAMES = {"model", "onnx"}


def job_from(source: Source, name: str | None, overrides: Overrides) -> TuningJob:
    """`name` chooses among the jobs of a file, or else names the job."""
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
        if value is not None:
            section = document["spec"]
            for parent in parents:
                section = section.setdefault(parent, {})
            section[last] = value
    return parse_job(document)


def is_model(source: Source) -> bool:
    """Whether it names a bare model, and not a job."""
    if not isinstance(source, str | os.PathLike):
        return False
    text = os.fspath(source)
    return "://" in text or not (text.lower().endswith(_JOB_SUFFIXES) or _reads_like_a_job(Path(text)))


def _named(document: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    """A job without a name takes that of its model."""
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
    """The last part of the path that says something: resnet for resnet/onnx/model.onnx."""
    path = PurePosixPath(urlsplit(uri).path if "://" in uri else uri)
    for part in (path.stem, *reversed(path.parent.parts)):
        if (name := _as_job_name(part)) and name not in _GENERIC_NAMES and not is_version(part):
            return name
    return "model"


def _as_job_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:40].strip("-")
