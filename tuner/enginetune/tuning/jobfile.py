"""Reads the TuningJobs in a YAML or JSON file, however it was saved, as kubectl would send them."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from enginetune.api.errors import InvalidSpecError
from enginetune.api.identity import is_uri
from enginetune.api.messages import redact
from enginetune.api.spec import TuningJob
from enginetune.api.units import format_bytes
from enginetune.api.validation import nearest, parse_job
from enginetune.model.sample_formats.records import decode

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000

_TAG = "tag:yaml.org,2002:"
_PLAIN_KINDS = {"map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value", "merge"}
_TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH} levels, or an anchor refers to itself"
# These are common causes of a syntax error, each with its fix.
_SLIPS = {
    r"(?m)^ *\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}": "replace the no-break space in line {} with a plain one",
    r"(?m)^```": "remove the Markdown fence in line {}",
    r"(?m)^\s*//": "begin the comment in line {} with #",
}


def read_jobs(path: Path) -> list[TuningJob]:
    """Returns the TuningJobs in a file, with relative paths resolved against its folder. It must hold at least one."""
    objects = list(_objects(_read(path)))
    if not (documents := list(filter(_is_job, objects))):
        kinds = ", ".join(dict.fromkeys(repr(str(each["kind"])[:40]) for each in objects))
        found = f"{path} holds no TuningJob" + (f", only {kinds}" if kinds else "")
        raise InvalidSpecError(f"{found}. A job has `kind: TuningJob` and at least spec.model.uri.")
    jobs = []
    for number, document in enumerate(documents, 1):
        try:
            jobs.append(_anchored(parse_job(_named(document, path)), path.absolute().parent))
        except InvalidSpecError as error:
            which = f"Job {number} of {path}" if len(documents) > 1 else str(path)
            raise InvalidSpecError(f"{which} is not a valid TuningJob:\n" + str(error)) from None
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
        return _parse_documents(content)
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
        if is_uri(uri):
            return uri
        return str(Path.home() / uri[2:] if uri.startswith("~/") else folder / uri)

    model, inputs = job.spec.model, job.spec.inputs
    if inputs.samples:
        inputs = inputs.replace(samples=inputs.samples.replace(uri=absolute(inputs.samples.uri)))
    if inputs.preprocessor:
        inputs = inputs.replace(preprocessor=inputs.preprocessor.replace(uri=absolute(inputs.preprocessor.uri)))
    return job.replace(spec=job.spec.replace(model=model.replace(uri=absolute(model.uri)), inputs=inputs))


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads 1e-2 as a number, as kubectl does and PyYAML does not."""


_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,3}$"), list("-+.0123456789")
)


def _parse_documents(content: bytes) -> list[Any]:
    """Returns every document of a file. Raises ValueError with the line and the cause."""
    text = decode(content)
    try:
        if text.lstrip().startswith(("{", "[")) and _is_json(text):
            # JSON is YAML, but for tabs between its tokens; inside its strings they are always escaped.
            text = text.replace("\t", " ")
        reader = _Reader()
        return [reader.value(node, 0) for node in yaml.compose_all(text, _Loader)]
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        slips = ((re.search(pattern, text), fix) for pattern, fix in _SLIPS.items())
        advice = "".join(f"; {fix.format(len(text[: found.end()].splitlines()))}" for found, fix in slips if found)
        raise ValueError(f"{line}{error.problem}{advice}") from None
    except yaml.YAMLError:
        raise ValueError("it holds control characters, so it is not YAML or JSON text") from None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


class _Reader:
    """Expands anchors within limits, since a few hundred bytes of them can stand for billions of values."""

    def __init__(self) -> None:
        self._scalars = _Loader("")
        self._count = 0

    def value(self, node: yaml.Node, depth: int) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise ValueError(f"it expands to more than the limit of {MAX_VALUES} values")
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if node.tag.removeprefix(_TAG) not in _PLAIN_KINDS:
            raise ValueError(f"line {node.start_mark.line + 1}: the tag {node.tag} is not supported; remove it")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node.value, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        return self._scalar(node)

    def _mapping(self, pairs: Iterable[tuple[yaml.Node, yaml.Node]], depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, node in pairs:
            line, value = key.start_mark.line + 1, self.value(node, depth)
            if key.tag == f"{_TAG}merge":
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise ValueError(f"line {line}: << merges only mappings")
                    merged = source | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"line {line}: a key must be plain text; is a template's {{{{ }}}} left unfilled?")
            elif key.value in own:
                raise ValueError(f"line {line}: the key {key.value!r} appears twice; keep one")
            else:
                own[key.value] = value
        return merged | own

    def _scalar(self, node: yaml.Node) -> Any:
        kind, line = node.tag.removeprefix(_TAG), node.start_mark.line + 1
        # Dates and numbers in base 60, such as 1:30, stay text in kubectl.
        if kind not in ("int", "float", "bool", "null") or ":" in node.value:
            return node.value
        try:
            value = self._scalars.construct_object(node)
        except (ValueError, LookupError):
            raise ValueError(f"line {line}: {node.value[:40]!r} is not a valid {kind}") from None
        # On its way into a cluster, 1.0 becomes 1.
        return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
