"""Parses a plain document into a TuningJob, with errors that name the field and the nearest valid name."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import dotted, joined, redact, spec_field
from enginetune.api.spec import TuningJob

_MOST_PROBLEMS_SHOWN = 10
_FORMS = {
    **dict.fromkeys(("model.name", "model.version"), "letters and digits, with . - or _ only between them"),
    "sha256": "64 hexadecimal digits",
    **dict.fromkeys(("name", "namespace"), "the letters a to z and digits, with hyphens only between them"),
}
_WANTED = {
    "dict_type": "needs a mapping",
    "model_type": "needs a mapping",
    "list_type": "needs a list, such as [a, b]",
    "string_type": "needs text",
}


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name that `name` most likely stands for, or None if no name is close."""

    def plain(text: str) -> str:
        return text.lower().replace("_", "").replace("-", "")

    by_plain = {plain(candidate): candidate for candidate in known}
    wanted = plain(name)
    close = difflib.get_close_matches(wanted, by_plain, n=1, cutoff=0.65)
    close += [candidate for candidate in by_plain if len(wanted) >= 3 and wanted in candidate]
    return by_plain[close[0]] if close else None


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns the end of a sentence about an unknown name: the nearest valid name, or else the list of them."""
    names = list(known)
    if match := nearest(name, names):
        return f"did you mean {match}?"
    return f"the valid names are {', '.join(names[:20])}." if names else "there are none."


def parse_job(document: Mapping[str, Any]) -> TuningJob:
    """Parses a whole TuningJob. Its status, and metadata other than the name and the namespace, are ignored."""
    fields = _without_nulls({key: value for key, value in document.items() if key != "status"})
    if isinstance(metadata := fields.get("metadata"), Mapping):
        fields["metadata"] = {key: metadata[key] for key in ("name", "namespace") if key in metadata}
    try:
        # A cluster knows only the camelCase names, so the Python names are errors here too.
        return TuningJob.model_validate(fields, by_name=False)
    except ValidationError as error:
        problems = list(dict.fromkeys(_problem(detail) for detail in error.errors()))
    if (hidden := len(problems) - _MOST_PROBLEMS_SHOWN) > 0:
        problems[_MOST_PROBLEMS_SHOWN:] = [f"... and {hidden} more."]
    raise InvalidSpecError(redact(joined("\n", problems)))


def _without_nulls(value: Any) -> Any:
    """Drops each field whose value is null, as the API server does."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _problem(detail: ErrorDetails) -> str:
    location, kind = [part for part in detail["loc"] if part != "[key]"], detail["type"]
    if location[:3] == ["spec", "inputs", "values"] and len(location) > 4:
        # Each member of the union complains under a name of its own.
        return _path(location[:4]) + ": needs a number, true, false or a flat list of those."
    path, given = _path(location), redact(repr(detail["input"]))[:80]
    if kind == "extra_forbidden":
        return path + ": unknown field; " + _advice_on_field(location)
    if kind == "missing":
        return path + ": is required."
    if kind == "value_error":
        return path + f": {detail['msg'].removeprefix('Value error, ')}."
    if kind == "string_pattern_mismatch":
        form = (
            _FORMS.get(dotted(location[-2:]))
            or _FORMS.get(str(location[-1]))
            or f"text that matches {detail['ctx']['pattern']}"
        )
        return path + f": needs {form}, but has {given}."
    wanted = _WANTED.get(kind) or detail["msg"].split(", unable")[0].replace("Input should", "should")
    return path + f": {wanted}, but has {given}."


def _path(location: Sequence[int | str]) -> str:
    names = [redact(name) if isinstance(name, str) else name for name in location]
    return spec_field("", *names[1:]) if names[:1] == ["spec"] else dotted(names)


def _advice_on_field(location: Sequence[int | str]) -> str:
    fields = _fields(TuningJob)
    for part in location[:-1]:
        # A part that is no field is an index or a key, which leads to the same kind of record.
        if str(part) in fields:
            fields = _fields(fields[str(part)])
    name = str(location[-1])
    if not nearest(name, fields) and (homes := [path for path in _paths(TuningJob) if path.endswith(f".{name}")]):
        return "it belongs at " + joined(" or ", (_path(home.split(".")) for home in homes)) + "."
    return suggestion(name, fields)


def _fields(annotation: Any) -> dict[str, Any]:
    """Returns the stored names and the types of the fields of a record, which may be inside a container."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    return {name: kind for argument in get_args(annotation) for name, kind in _fields(argument).items()}


def _paths(annotation: Any) -> Iterator[str]:
    for name, kind in _fields(annotation).items():
        yield name
        yield from (f"{name}.{below}" for below in _paths(kind))
