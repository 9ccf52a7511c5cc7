"""Parses the flags that hold lists and NAME=VALUE pairs."""

import json
from collections.abc import Callable

from enginetune.api.errors import InvalidSpecError
from enginetune.cli.python.settings import Overrides, camel_case

# As in a job file, where true and false are not text.
_SWITCHES = {"true": "1", "false": "0"}
_Split = Callable[[str, str], tuple[str, str, str]]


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


def traffic(flags: list[str] | None) -> Overrides:
    example, calls = "rows=8,sequence_length=256,share=0.2", []
    for text in flags or []:
        dims = dict(_pairs("--traffic", listed([text]), example))
        calls.append({name: dims.pop(name) for name in ("rows", "share") if name in dims} | {"dims": dims})
    return {("inputs", "traffic"): calls} if calls else {}


def state(flags: list[str] | None) -> Overrides:
    return {("inputs", "state", name): output for name, output in _pairs("--state", flags, "past_key=present_key")}


def options(flags: list[str] | None) -> Overrides:
    found: dict[tuple[str, ...], object] = {}
    for name, text in _pairs("--option", flags, "onnxruntime.enable_cuda_graph=0,1", str.partition):
        backend, _, option = name.partition(".")
        if not option:
            raise InvalidSpecError(f"--option {name}: put the back end first, as in onnxruntime.{name}.")
        found["search", "options", backend.lower(), option] = [
            _SWITCHES.get(item.lower(), item) for item in listed([text]) or []
        ]
    return found


def output_limits(flags: list[str] | None) -> Overrides:
    found: dict[tuple[str, ...], object] = {}
    for name, text in _pairs("--output-limit", flags, "logits.max-relative-error=0.05 or features.check=false"):
        output, _, limit = name.rpartition(".")
        if not output:
            raise InvalidSpecError(f"--output-limit {name}: put the output first, as in logits.{name}.")
        found["accuracy", "outputs", output, camel_case(limit)] = text
    return found


def task(flags: list[str] | None) -> Overrides:
    return {("accuracy", "task", camel_case(name)): text for name, text in _pairs("--task", flags, "top-k=5")}


def _pairs(flag: str, flags: list[str] | None, example: str, split: _Split = str.rpartition) -> list[tuple[str, str]]:
    """The name of an axis or an input may hold an equals sign, and so may the value of an option."""
    pairs = []
    for text in flags or []:
        name, _, value = split(text, "=")
        if not name or not value:
            raise InvalidSpecError(f"{flag} {text}: give NAME=VALUE, as in {example}.")
        pairs.append((name, value))
    return pairs
