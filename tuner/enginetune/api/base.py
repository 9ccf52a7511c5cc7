"""The base class of all resources and records, and the fingerprint that names them."""

import hashlib
import json
from enum import StrEnum
from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

GROUP = "enginetune.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"


class Choice(StrEnum):
    """One of a few words, in any case: FP16 means fp16."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((member for member in cls if member.value == str(value).lower()), None)


class Record(BaseModel):
    """A frozen value: snake_case in Python, camelCase in YAML and JSON.

    The docstring under a field becomes its description in `kubectl explain`.
    """

    model_config = ConfigDict(
        alias_generator=to_camel,
        allow_inf_nan=False,
        extra="forbid",
        frozen=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        validate_by_alias=True,
        validate_by_name=True,
    )

    def to_wire(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def to_json(self, indent: int | None = None) -> str:
        return self.model_dump_json(exclude_none=True, indent=indent)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def fingerprint(*parts: object) -> str:
    """Returns a short, stable name for records and plain values, for use in store keys and object names."""

    def encode(value: object) -> object:
        if isinstance(value, Record):
            # Without defaults, so that adding a field to a record keeps the keys of stored work.
            return value.model_dump(mode="json", exclude_defaults=True)
        raise TypeError(f"cannot fingerprint a {type(value).__name__}")

    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=encode).encode()).hexdigest()[:16]
