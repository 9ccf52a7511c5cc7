"""Gives a function the settings of a job as parameters, and names them in messages as the user did."""

import inspect
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from enginetune.api.base import Record
from enginetune.api.errors import EnginetuneError
from enginetune.api.identity import is_uri
from enginetune.api.messages import Mention, Message, dotted, rendered
from enginetune.api.settings import FieldPath, Setting
from enginetune.api.spec import SETTINGS

T = TypeVar("T")


def absolute(uri: str | os.PathLike[str]) -> str:
    text = os.fspath(uri)
    return text if is_uri(text) else str(Path(text).expanduser().absolute())


def add_parameters(function: Any, parameters: Iterable[inspect.Parameter]) -> None:
    """Puts these parameters in the place of the function's `**` one, in the signature that Typer and `help` read."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    function.__signature__ = signature.replace(parameters=[*named, *parameters])


@dataclass(frozen=True)
class Wording:
    """Names each field of a message by the flag or the keyword that its reader would give."""

    as_flags: bool
    overridden: Collection[FieldPath] | None = None
    """The values that the user gave on top of a job file, whose other fields keep their names. None without a file."""

    def __call__(self, value: T) -> T:
        """Returns a copy of a message, or of a record or a list with messages at any depth."""
        found: Any = value
        if isinstance(value, Record):
            found = value.replace(**{name: self(item) for name, item in value})
        elif isinstance(value, list):
            found = [self(item) for item in value]
        elif isinstance(value, Message):
            found = rendered(value, self._name)
        return cast(T, found)

    @contextmanager
    def applied_to_errors(self) -> Iterator[None]:
        try:
            yield
        except EnginetuneError as error:
            error.args = tuple(map(self, error.args))
            raise

    def _name(self, mention: Mention) -> str | None:
        path = mention.path[1:]
        setting = next((setting for setting in SETTINGS if _gives(setting, path)), None)
        if not (mention.is_of_job and setting):
            return None
        keys = path[len(setting.path) :]
        whole = (*setting.path, *keys)
        if self.overridden is not None and not any(
            given[: len(whole)] == whole[: len(given)] for given in self.overridden
        ):
            return None
        if (value := mention.example) is not None:
            for key in reversed(keys):
                value = {key: value}
            return " ".join(setting.arguments(value)) if self.as_flags else f"{setting.keyword}={value!r}"
        if self.as_flags:
            # The items of a list have no index on the command line, and those of --traffic no level for their dims.
            names = keys if setting.keys else [key for key in keys if isinstance(key, str)][-1:]
            return f"{setting.flag} {dotted(names)}".rstrip()
        return setting.keyword + ("".join(f"[{key!r}]" for key in keys) or "=")


def _gives(setting: Setting, path: tuple[str | int, ...]) -> bool:
    """Returns true if the setting gives the field, or is the main field of the record, as `uri` is of the samples."""
    is_main = setting.path[-1] in ("uri", "weights")
    return path[: len(setting.path)] == setting.path or (is_main and path == setting.path[:-1])
