"""Lists what programs are written against: record fields and command-line flags."""

import typer.main

from enginetune.api.catalog import Entry
from enginetune.api.engine import StoredEngine
from enginetune.api.protocol import Report, Request
from enginetune.api.status import TuningJobStatus
from enginetune.cli.app import build_app
from enginetune.tuning.search.trial import Trial


def record_fields() -> dict[str, list[str]]:
    """The stored names of the fields of each record, required ones with an exclamation mark."""
    found = {}
    for record in (Entry, Report, Request, StoredEngine, Trial, TuningJobStatus):
        schema = record.model_json_schema()
        for name, part in {record.__name__: schema, **schema["$defs"]}.items():
            if "properties" in part:
                found[name] = [field + "!" * (field in part.get("required", ())) for field in part["properties"]]
    return dict(sorted(found.items()))


def flags(command=None, path="enginetune") -> dict[str, list[str]]:
    command = command or typer.main.get_command(build_app())
    found = {path: [name for parameter in command.params for name in parameter.opts if name.startswith("-")]}
    for name, below in getattr(command, "commands", {}).items():
        found |= flags(below, f"{path} {name}")
    return found
