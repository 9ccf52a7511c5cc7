"""Writes protobuf's text format. Triton's schema comes only with tritonclient, which pins an older protobuf."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias


class Word(str):
    """A value of an enumeration, which has no quotes."""


Message: TypeAlias = Mapping[str, object]


def entries(mapping: Mapping[str, object]) -> list[Message]:
    """Returns a mapping as the value of a map field."""
    return [{"key": key, "value": value} for key, value in mapping.items()]


def to_text(message: Message) -> str:
    """Returns a message as text. None, and a list without items, leave a field out."""
    return "".join(f"{line}\n" for line in _lines(message))


def _lines(message: Message) -> Iterator[str]:
    for name, value in message.items():
        items: list[Any] = value if isinstance(value, list) else [] if value is None else [value]
        if items and isinstance(items[0], Mapping):
            for item in items:
                yield f"{name} {{"
                yield from (f"  {line}" for line in _lines(item))
                yield "}"
        elif items:
            text = ", ".join(map(_scalar, items))
            yield f"{name}: [{text}]" if isinstance(value, list) else f"{name}: {text}"


def _scalar(value: object) -> str:
    if isinstance(value, Word) or not isinstance(value, str):
        return str(value).lower() if isinstance(value, bool) else str(value)
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in value.encode())
    return f'"{"".join(plain)}"'
