"""Parses durations and sizes as people write them. The CRD checks the same patterns."""

import re
from datetime import UTC, datetime
from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

_NUMBER = r"[0-9]+(\.[0-9]+)?"
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_BYTES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_BYTES |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_DURATION_PART = rf"({_NUMBER}) ?({'|'.join(_SECONDS)}) ?"

DURATION_PATTERN = rf"^({_DURATION_PART})+$"
SIZE_PATTERN = rf"^({_NUMBER}) ?([KMGT]i|[kKMGT])?B?$"


def to_seconds(text: str) -> float:
    if not re.fullmatch(DURATION_PATTERN, text):
        raise ValueError(f"{text!r} is not a duration; give a number and a unit, such as 10ms, 90s or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, _, unit in re.findall(_DURATION_PART, text))


def to_bytes(text: str) -> int:
    match = re.fullmatch(SIZE_PATTERN, text)
    if not match:
        raise ValueError(f"{text!r} is not a size; give a number and a unit, such as 512Mi or 4Gi")
    return round(float(match[1]) * _BYTES[match[3] or ""])


def format_bytes(count: float) -> str:
    for unit in ("Ti", "Gi", "Mi", "Ki"):
        if count >= _BYTES[unit]:
            return f"{count / _BYTES[unit]:.1f} {unit}B"
    return f"{count:.0f} B"


def _duration(value: object) -> str:
    if to_seconds(str(value)) <= 0:
        raise ValueError("must be longer than zero")
    return str(value)


def _size(value: object) -> str:
    if to_bytes(str(value)) <= 0:
        raise ValueError("must be more than zero")
    return str(value)


Duration = Annotated[
    str,
    BeforeValidator(_duration),
    WithJsonSchema({"type": "string", "pattern": DURATION_PATTERN, "maxLength": 32}),
]
ByteSize = Annotated[
    str,
    BeforeValidator(_size),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": SIZE_PATTERN, "maxLength": 32}),
]


def timestamp() -> str:
    """Returns the present time as Kubernetes writes it, which is also how every record stores it."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
