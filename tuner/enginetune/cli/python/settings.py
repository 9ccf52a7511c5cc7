"""Gives a function the settings of a job as parameters, and names them in messages as the user did."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginetune.api.errors import EnginetuneError
from enginetune.api.settings import FieldPath, Setting
from enginetune.api.spec import SETTINGS


def absolute(uri: str | os.PathLike[str]) -> str:
    text = os.fspath(uri)
    return text if "://" in text else str(Path(text).expanduser().absolute())


def add_parameters(function: Any, parameters: Iterable[inspect.Parameter]) -> None:
    """Puts these parameters in the place of the function's `**` one, in the signature that Typer and `help` read."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    function.__signature__ = signature.replace(parameters=[*named, *parameters])


@dataclass(frozen=True)
class Wording:
    """Puts the flag or the keyword that a user would give in place of each field that a message names."""

    settings: tuple[Setting, ...]
    as_flags: bool

    @classmethod
    def of(cls, overrides: Mapping[FieldPath, object], *, has_job_file: bool, as_flags: bool) -> "Wording":
        """With a job file, messages keep the names of its fields, except for the fields that were overridden."""
        chosen = (s for s in SETTINGS if not has_job_file or any(path[: len(s.path)] == s.path for path in overrides))
        return cls(tuple(chosen), as_flags)

    def __call__(self, text: str) -> str:
        for setting in self.settings:
            # A message may name the record, such as spec.refit, whose one field the setting gives.
            record, _, last = setting.field.rpartition(".")
            shortest, rest = (record, rf"(\.{last})?") if last in ("uri", "weights") else (setting.field, "")
            name = re.escape(shortest) + rest
            # Without "spec.", a name of one word could be plain English.
            start = r"(spec\.)?" if "." in shortest else r"spec\."
            key = r"(\.(?P<key>[^\s:,]*[^\s:,.]))?" if setting.keys else r"(\[\d+\])?"
            text = re.sub(rf"(?<![\w./'\"-]){start}{name}{key}(?![\w]|\.\w)", self._namer(setting), text)
        return (
            text.replace("{min, opt, max}", "MIN:OPT:MAX, as in --dim NAME=128" if self.as_flags else "(min, opt, max)")
            if self._has_dims
            else text
        )

    @contextmanager
    def applied_to_errors(self) -> Iterator[None]:
        try:
            yield
        except EnginetuneError as error:
            error.args = (self(str(error)),)
            raise

    @property
    def _has_dims(self) -> bool:
        return any(setting.keyword == "dims" for setting in self.settings)

    def _namer(self, setting: Setting) -> Callable[[re.Match[str]], str]:
        def name(found: re.Match[str]) -> str:
            key = found.groupdict().get("key")
            if self.as_flags:
                return f"{setting.flag} {key}" if key else setting.flag
            keys = key.split(".", len(setting.keys) - 1) if key else []
            return setting.keyword + ("".join(f"[{part!r}]" for part in keys) or "=")

        return name
