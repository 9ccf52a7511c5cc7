"""Writes the manual's page of a job's fields from their declarations: python -m enginetune.cli.manual FILE"""

import json
import sys
from pathlib import Path

from pydantic.fields import FieldInfo

from enginetune.api.base import Record
from enginetune.api.placement import Placement
from enginetune.api.settings import FieldPath, fields_of
from enginetune.api.spec import SETTINGS, TuningJobSpec, section_of

_INTRODUCTION = """\
<!-- Generated from the declarations of the fields by `make docs`. Do not edit. -->
# Fields, flags and keywords

These are the fields below the `spec` of a [TuningJob](tuningjob.md). Only `model.uri` is required. A flag of
`enginetune tune` or `enginetune validate` overrides its field, and so does a keyword of the same calls in
[Python](tuningjob.md#from-python). A list replaces the job's list, and a mapping is merged with the job's mapping.

Repeat a flag to give several values. `LIST` also takes them with commas between, and a keyword that takes a list also
takes one value. The fields that schedule pods are in [kubernetes.md](kubernetes.md).
"""
_HEAD = ["| Field | Flag | Keyword | Default | Meaning |", "|---" * 5 + "|"]


def page() -> str:
    sections: dict[str, list[str]] = {}
    for path, _, info in fields_of(TuningJobSpec):
        if not _is_left_out(path) and (row := _row(path, info)):
            rows, inside = sections.setdefault(section_of(path), []), f"| `{'.'.join(path)}"
            # A record's own row goes before the rows of its fields.
            own = (number for number, other in enumerate(rows) if other.startswith((f"{inside}.", f"{inside}[]")))
            rows.insert(next(own, len(rows)), row)
    sections["Job"] = sections.pop("Job")
    tables = ("\n".join([f"## {title}", "", *_HEAD, *rows, ""]) for title, rows in sections.items())
    return "\n".join([_INTRODUCTION, *tables])


def _is_left_out(path: FieldPath) -> bool:
    scheduling = {info.alias for info in Placement.model_fields.values()}
    return "secretRef" in path[:-1] or (len(path) > 1 and path[1].removesuffix("[]") in scheduling)


def _row(path: FieldPath, info: FieldInfo) -> str | None:
    """Returns None for a section that has no description of its own."""
    setting = next((setting for setting in SETTINGS if setting.path == path), None)
    if not (meaning := setting.description if setting else " ".join((info.description or "").split())):
        return None
    default = "" if info.is_required() or isinstance(info.default, Record) else json.dumps(info.default).strip('"')
    names = [f"{setting.flag} {setting.metavar}".strip(), setting.keyword] if setting else ["", ""]
    code = [".".join(path), *names, "" if default in ("null", "{}") else default]
    cells = [*(f"`{text}`" if text else "" for text in code), meaning]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
