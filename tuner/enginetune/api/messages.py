"""Text for users that knows which fields it names, so that each front end can name them in its user's words.

    raise InvalidSpecError("Lower " + spec_field("inputs.dims", axis) + ".")

This reads "Lower spec.inputs.dims.seq." in a job's status, "Lower --dim seq." on the command line, and
"Lower dims['seq']." in Python. Join such text with `+` or `joined`. An f-string keeps its words and loses its fields.
`redact` keeps credentials out of any text.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple, Self, SupportsIndex

from pydantic import SerializerFunctionWrapHandler, TypeAdapter, WrapValidator, model_serializer, model_validator

from enginetune.api.base import Record, fingerprint

_USER_INFO = re.compile(r"(?<=://)[^/\s@]+@")
_QUERY = re.compile(r"(\w+://[^\s?\"']*)\?[^\s\"')]+")
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|_KEY(_ID)?$|_SAS", re.IGNORECASE)


class Mention(NamedTuple):
    """The place in a message at which it names a field."""

    start: int
    end: int
    path: tuple[str | int, ...]
    """The names that lead to a job's field, beginning with "spec", or else the one name of a function's argument."""
    example: Any = None
    """A value that the message shows for the field, as a job file would hold it."""

    @property
    def is_of_job(self) -> bool:
        return self.path[0] == "spec"


class Message(str):
    """A string that keeps its mentions when it is concatenated, sliced or pickled."""

    mentions: tuple[Mention, ...]

    def __new__(cls, text: str, mentions: Iterable[Mention] = ()) -> Self:
        message = super().__new__(cls, text)
        message.mentions = tuple(mentions)
        return message

    def __str__(self) -> str:
        return self

    def __add__(self, other: str) -> "Message":
        return Message(str.__add__(self, other), [*self.mentions, *_moved(mentions_in(other), len(self))])

    def __radd__(self, other: str) -> "Message":
        return Message(other, mentions_in(other)) + self

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        if not isinstance(key, slice) or key.step:
            return super().__getitem__(key)
        start, end, _ = key.indices(len(self))
        whole = [mention for mention in self.mentions if start <= mention.start and mention.end <= end]
        return Message(super().__getitem__(key), _moved(whole, -start))


def spec_field(path: str, *keys: str | int, example: Any = None) -> Message:
    """Names a field of a job by its dotted path below `spec`. The keys are indices, or names that a user chose."""
    names = ("spec", *filter(None, path.split(".")), *(key if isinstance(key, int) else str(key) for key in keys))
    return _mention(dotted(names) + ("" if example is None else f": {json.dumps(example)}"), names, example)


def argument(name: str) -> Message:
    """Names an argument of a Python function, whose command has a flag of the same name."""
    return _mention(name, (name,))


def dotted(path: Iterable[str | int]) -> str:
    return "".join(f"[{name}]" if isinstance(name, int) else f".{name[:80]}" for name in path).removeprefix(".")


def joined(separator: str, texts: Iterable[str]) -> str:
    """Does what `separator.join` does, and keeps the mentions."""
    result = ""
    for number, text in enumerate(texts):
        result += separator + text if number else text
    return result


def mentions_in(text: str) -> tuple[Mention, ...]:
    return text.mentions if isinstance(text, Message) else ()


def rendered(text: str, name: Callable[[Mention], str | None], rest: Callable[[str], str] = str) -> str:
    """Returns the text with each field as `name` gives it, or unchanged for None. `rest` is applied to all else."""
    result, end = "", 0
    for mention in mentions_in(text):
        words = name(mention) or text[mention.start : mention.end]
        result += rest(text[end : mention.start]) + _mention(words, mention.path, mention.example)
        end = mention.end
    return result + rest(text[end:])


def redact(text: str) -> str:
    """Drops the user part and the query of every URL, and the value of every secret environment variable."""
    return rendered(text, lambda mention: _redacted(text[mention.start : mention.end]), _redacted)


def _redacted(text: str) -> str:
    text = _QUERY.sub(r"\1?...", _USER_INFO.sub("", text))
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, "[redacted]")
    return text


def _mention(words: str, path: tuple[str | int, ...], example: Any = None) -> Message:
    return Message(words, [Mention(0, len(words), path, example)])


def _moved(mentions: Iterable[Mention], by: int) -> list[Mention]:
    return [mention._replace(start=mention.start + by, end=mention.end + by) for mention in mentions]


Text = Annotated[str, WrapValidator(lambda value, plain: value if isinstance(value, Message) else plain(value))]
"""The type of a record's field that may hold a Message. Pydantic would turn it into a plain string."""

_STORED_MENTIONS = TypeAdapter(dict[str, list[Mention]])


class RecordWithMentions(Record):
    """A record that stores the mentions of its `Text` fields under one more key. The texts stay plain strings."""

    @model_serializer(mode="wrap")
    def _add_mentions(self, serialize: SerializerFunctionWrapHandler) -> Any:
        values = (item for _, value in self for item in (value if isinstance(value, list) else [value]))
        found = {fingerprint(value): mentions_in(value) for value in values if mentions_in(value)}
        return serialize(self) | ({"mentions": found} if found else {})

    @model_validator(mode="before")
    @classmethod
    def _restore_mentions(cls, stored: Any) -> Any:
        if not (isinstance(stored, dict) and "mentions" in stored):
            return stored
        found = _STORED_MENTIONS.validate_python(stored["mentions"])

        def restored(value: Any) -> Any:
            if isinstance(value, str) and (mentions := found.get(fingerprint(value))):
                return Message(value, mentions)
            return [restored(item) for item in value] if isinstance(value, list) else value

        return {key: restored(value) for key, value in stored.items() if key != "mentions"}
