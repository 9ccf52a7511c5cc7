"""Reads the TuningJobs in a file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from enginetune.api.documents import parse_documents
from enginetune.api.errors import InvalidSpecError
from enginetune.api.redact import redact
from enginetune.api.spec import TuningJob
from enginetune.api.units import format_bytes
from enginetune.api.validation import nearest, parse_job

MAX_FILE_BYTES = 2**20


def read_jobs(path: Path) -> list[TuningJob]:
    """Returns the TuningJobs in a file, with relative paths resolved against its folder. It must hold at least one."""
    documents = [document for document in _objects(_read(path)) if _is_job(document)]
    if not documents:
        raise InvalidSpecError(f"{path} holds no TuningJob. A job has `kind: TuningJob` and at least spec.model.uri.")
    jobs = []
    for number, document in enumerate(documents, 1):
        try:
            jobs.append(_anchored(parse_job(_named(document, path)), path.absolute().parent))
        except InvalidSpecError as error:
            which = f"Job {number} of {path}" if len(documents) > 1 else str(path)
            raise InvalidSpecError(f"{which} is not a valid TuningJob:\n{error}") from None
    return jobs


def _read(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidSpecError(f"Cannot read the job file {path}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_FILE_BYTES:
        raise InvalidSpecError(
            f"{path} is larger than a job file's limit of {format_bytes(MAX_FILE_BYTES)}. "
            "If it is a model, name it in a job's spec.model.uri, or end its name in .onnx."
        )
    try:
        return parse_documents(content)
    except ValueError as error:
        raise InvalidSpecError(f"Cannot read the job file {path}: {redact(str(error))}.") from None


def _objects(documents: list[Any]) -> Iterator[dict[str, Any]]:
    """Yields each object, also from the List in which `kubectl get -o yaml` wraps them."""
    for document in documents:
        if isinstance(document, list):
            yield from _objects(document)
        elif isinstance(document, dict):
            is_list = str(document.get("kind")).endswith("List") and isinstance(document.get("items"), list)
            yield from _objects(document["items"]) if is_list else [document]


def _is_job(document: dict[str, Any]) -> bool:
    """Returns true for a missing or misspelt kind too, so that the job gets an error and is not skipped."""
    kind = str(document.get("kind") or "TuningJob")
    return kind != "Job" and nearest(kind, ["TuningJob"]) is not None


def _named(document: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns the document with a name. A job that has none is named after its file."""
    metadata = document.get("metadata") or {}
    if not isinstance(metadata, dict) or metadata.get("name") is not None:
        return document
    stem = str(metadata.get("generateName") or path.stem)
    name = re.sub(r"[^a-z0-9]+", "-", stem.lower())[:63].strip("-") or "job"
    return document | {"metadata": metadata | {"name": name}}


def _anchored(job: TuningJob, folder: Path) -> TuningJob:
    def absolute(uri: str) -> str:
        if "://" in uri:
            return uri
        return str(Path.home() / uri[2:] if uri.startswith("~/") else folder / uri)

    model, inputs = job.spec.model, job.spec.inputs
    if inputs.samples:
        inputs = inputs.replace(samples=inputs.samples.replace(uri=absolute(inputs.samples.uri)))
    if inputs.preprocessor:
        inputs = inputs.replace(preprocessor=inputs.preprocessor.replace(uri=absolute(inputs.preprocessor.uri)))
    return job.replace(spec=job.spec.replace(model=model.replace(uri=absolute(model.uri)), inputs=inputs))
