"""Makes a job from a job file or a bare model, and applies the command line's flags to it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from enginetune.api.base import API_VERSION
from enginetune.api.errors import InvalidSpecError
from enginetune.api.spec import TuningJob
from enginetune.api.validation import parse_job
from enginetune.pipeline.local import read_job

# A value for each path below spec. None leaves the job as it is.
Overrides = Mapping[tuple[str, ...], object]

_JOB_SUFFIXES = (".yaml", ".yml", ".json")
_GENERIC_NAMES = {"model", "onnx"}


def job_from(source: str, name: str | None, overrides: Overrides) -> TuningJob:
    document: dict[str, Any]
    if "://" not in source and (source.lower().endswith(_JOB_SUFFIXES) or _reads_like_a_job(Path(source))):
        document = read_job(Path(source), name).to_wire()
    else:
        document = {
            "apiVersion": API_VERSION,
            "kind": "TuningJob",
            "metadata": {"name": name or _name_for(absolute(source))},
            "spec": {"model": {"uri": absolute(source)}},
        }
    for (*parents, last), value in overrides.items():
        if value is not None:
            section = document["spec"]
            for parent in parents:
                section = section.setdefault(parent, {})
            section[last] = value
    return parse_job(document)


def absolute(uri: str) -> str:
    return uri if "://" in uri else str(Path(uri).expanduser().absolute())


def listed(flags: list[str] | None) -> list[str] | None:
    """`--precision fp16,int8` means the same as giving the flag twice."""
    return [item.strip() for flag in flags for item in flag.split(",")] if flags else None


def dims(flags: list[str] | None) -> Overrides:
    found: dict[tuple[str, ...], object] = {}
    for name, text in _pairs("--dim", flags, "sequence_length=128 or sequence_length=16:128:256"):
        sizes = text.split(":")
        if len(sizes) not in (1, 3) or not all(size.isdecimal() for size in sizes):
            raise InvalidSpecError(f"--dim {name}={text}: give one size, or MIN:OPT:MAX.")
        numbers = [int(size) for size in sizes] * (3 // len(sizes))
        found["inputs", "dims", name] = dict(zip(("min", "opt", "max"), numbers, strict=True))
    return found


def values(flags: list[str] | None) -> Overrides:
    found: dict[tuple[str, ...], object] = {}
    for name, text in _pairs("--value", flags, "temperature=0.7"):
        try:
            found["inputs", "values", name] = json.loads(text.lower())
        except ValueError:
            raise InvalidSpecError(
                f"--value {name}={text}: give a number, true, false or a list like [1, 2]."
            ) from None
    return found


def options(flags: list[str] | None) -> Overrides:
    found: dict[tuple[str, ...], object] = {}
    for name, text in _pairs("--option", flags, "onnxruntime.enable_cuda_graph=0,1"):
        backend, _, option = name.partition(".")
        if not option:
            raise InvalidSpecError(f"--option {name}: put the back end first, as in onnxruntime.{name}.")
        items = listed([text]) or []
        found["search", "options", backend.lower(), option] = [
            {"true": "1", "false": "0"}.get(i.lower(), i) for i in items
        ]
    return found


def _pairs(flag: str, flags: list[str] | None, example: str) -> list[tuple[str, str]]:
    pairs = []
    for text in flags or []:
        name, _, value = text.rpartition("=")
        if not name or not value:
            raise InvalidSpecError(f"{flag} {text}: give NAME=VALUE, as in {example}.")
        pairs.append((name, value))
    return pairs


def _reads_like_a_job(path: Path) -> bool:
    if path.suffix.lower() == ".onnx" or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return b"TuningJob" in file.read(1 << 16).replace(b"\0", b"")
    except OSError:
        return False


def _name_for(uri: str) -> str:
    """The last part of the path that says something: resnet for resnet/onnx/model.onnx."""
    path = PurePosixPath(urlsplit(uri).path if "://" in uri else uri)
    for part in (path.stem, *reversed(path.parent.parts)):
        name = re.sub(r"[^a-z0-9]+", "-", part.lower())[:40].strip("-")
        if name and name not in _GENERIC_NAMES:
            return name
    return "model"
