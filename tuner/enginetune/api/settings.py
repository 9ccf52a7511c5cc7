"""A setting is a field of a job that also has a flag on the command line and a keyword in Python.

A field becomes a setting by carrying a `Flag`:

    warm_up_calls: Annotated[int, Flag()] = 3
    '''The number of calls before the timing starts.'''

That gives `--warm-up-calls` and `warm_up_calls=`, their help, a row in the manual, and a place in the command that
reproduces a trial. The field's type decides whether the flag takes a value, a list, NAME=VALUE pairs or nothing.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from enginetune.api.base import Choice, Record
from enginetune.api.errors import InvalidSpecError

FieldPath = tuple[str, ...]
"""The names that lead from `spec` to a value, as a job file spells them."""


@dataclass(frozen=True)
class Syntax:
    """The way in which one value of a setting is written."""

    read: Callable[[str], Any] = str
    """Parses the text of a flag. It raises a ValueError that says what to give instead."""
    write: Callable[[Any], str] = str
    """Turns a value of a job file into the text of a flag."""
    convert: Callable[[Any], Any] = lambda value: value
    """Turns a Python value into that of a job file."""


@dataclass(frozen=True)
class Flag:
    """Declares a field to be a setting. Whatever is left out follows from the field's name, type and docstring."""

    name: str = ""
    metavar: str = ""
    help: str = ""
    keyword: str = ""
    example: str = ""
    """A value to show when NAME=VALUE is malformed."""
    syntax: Syntax = Syntax()
    sets: object = None
    """If this is given, the flag takes no value and sets the field to this one."""


@dataclass(frozen=True)
class Setting:
    """A field of a job, with its flag and its keyword."""

    path: FieldPath
    keyword: str
    flag: str
    metavar: str
    help: str
    description: str
    default: Any
    declared: Flag
    keys: tuple[Any, ...]
    """The type of the names at each level of a mapping, or the record whose fields they are. These levels are merged
    with the job's own, and do not replace them."""
    item: Any
    """The type of the items if the field is a list, and otherwise None."""
    sets: object
    """The value that the flag sets if it takes none itself, and otherwise None."""

    @property
    def field(self) -> str:
        return ".".join(self.path)

    @property
    def is_repeatable(self) -> bool:
        return bool(self.keys or self.item)

    def from_flag(self, given: Any) -> Any:
        """Turns what the command line has for the flag into a value for the keyword, or None if it has nothing."""
        if self.sets is not None:
            return self.sets if given else None
        if given is None or not self.is_repeatable:
            return given if given is None else self._read(given, given)
        if not self.keys:
            return [item for text in given for item in self._read(text, text)] or None
        found: dict[str, Any] = {}
        for text in given:
            (*parents, last), value = self._split(text)
            level = found
            for parent in parents:
                level = level.setdefault(parent, {})
            level[last] = self._read(value, text)
        return found

    def overrides(self, value: Any) -> dict[FieldPath, Any]:
        """Returns the values of the job that this value of the keyword replaces."""
        convert, found = self.declared.syntax.convert, {}
        for names, leaf in self._leaves(value, self.keys):
            if leaf is not None:
                is_many = isinstance(leaf, Collection) and not isinstance(leaf, str | Mapping)
                items = leaf if is_many else [leaf]
                found[(*self.path, *names)] = [convert(item) for item in items] if self.item else convert(leaf)
        return found

    def changed_in(self, spec: Mapping[str, Any]) -> Any:
        """Returns the field's value in the content of a spec, or None if it is absent or the default."""
        value: Any = spec
        for name in self.path:
            value = (value or {}).get(name)
        return None if value == self.default else value

    def arguments(self, value: Any) -> list[str]:
        """Returns the words of a command that give the field this value, as a job file would hold it."""
        if self.sets is not None:
            return [self.flag] if value == self.sets else []
        words = []
        for names, leaf in self._leaves(value, self.keys):
            texts = [self.declared.syntax.write(item) for item in (leaf if self.item else [leaf])]
            for text in [",".join(texts)] if self._takes_commas else texts:
                words += [self.flag, f"{'.'.join(names)}={text}" if names else text]
        return words

    @property
    def _takes_commas(self) -> bool:
        """Returns false for free text and records. They may hold commas of their own, so their flag is repeated."""
        return bool(self.item) and (bool(self.keys) or not (self.item is str or _is(self.item, Record)))

    def _read(self, text: str, whole: str) -> Any:
        read = self.declared.syntax.read
        try:
            if self._takes_commas:
                return [read(item.strip()) for item in text.split(",")]
            return [read(text)] if self.item else read(text)
        except ValueError as error:
            raise InvalidSpecError(f"{self.flag} {whole}: {error}.") from None

    def _split(self, text: str) -> tuple[Sequence[str], str]:
        # The name of an axis or an input may hold an equals sign, and so may the values of an option.
        name, _, value = text.partition("=") if self.item else text.rpartition("=")
        # The name of an output or an option may hold a dot, but that of a field or a back end does not.
        split = name.rsplit if _is(self.keys[-1], Record) else name.split
        names = split(".", len(self.keys) - 1)
        if not value or not all(names) or len(names) < len(self.keys):
            example = f", as in {self.declared.example}" if self.declared.example else ""
            raise InvalidSpecError(f"{self.flag} {text}: give {self.metavar}{example}.")
        return names, value

    def _leaves(self, value: Any, keys: tuple[Any, ...]) -> Iterator[tuple[FieldPath, Any]]:
        if not keys:
            yield (), value
            return
        if not isinstance(value, Mapping):
            raise InvalidSpecError(f"{self.keyword}: needs a dict by name, but has {value!r}.")
        spelled = _camel_case if _is(keys[0], Record) else str.lower if _is(keys[0], Choice) else str
        for name, item in value.items():
            yield from (((spelled(str(name)), *names), leaf) for names, leaf in self._leaves(item, keys[1:]))


def settings_of(record: type[Record]) -> tuple[Setting, ...]:
    """Returns the settings that a record declares at any depth. The fields of a record come before the record."""
    declared = ((*field, flag) for field in fields_of(record) for flag in field[2].metadata if isinstance(flag, Flag))
    return tuple(_setting(*each) for each in declared)


def fields_of(record: type[Record], parents: FieldPath = ()) -> Iterator[tuple[FieldPath, str, FieldInfo]]:
    """Yields the path, the Python name and the declaration of each field, at any depth."""
    for name, info in record.model_fields.items():
        path, kind = (*parents, info.alias or name), _plain(info.annotation)
        inside = path
        if get_origin(kind) in (list, dict):
            inside = (*path, "NAME") if get_origin(kind) is dict else (*parents, f"{path[-1]}[]")
            kind = _plain(get_args(kind)[-1])
        if _is(kind, Record):
            yield from fields_of(kind, inside)
        yield path, name, info


def _setting(path: FieldPath, name: str, info: FieldInfo, flag: Flag) -> Setting:
    kind, keys = _plain(info.annotation), []
    while get_origin(kind) is dict:
        key, kind = map(_plain, get_args(kind))
        keys.append(key)
    if _is(kind, Record) and flag.syntax == Flag.syntax:
        keys.append(kind)
    item = _plain(get_args(kind)[0]) if get_origin(kind) is list else None
    default = None if info.is_required() else info.default
    sets = not default if kind is bool and not keys else flag.sets
    keyword, description = flag.keyword or name, " ".join((info.description or flag.help).split())
    summary = (flag.help or description.split(". ")[0]).removesuffix(".")
    if sets is None and isinstance(default, str | int | float):
        summary += f" (default {default})"
    scalar = "|".join(kind) if _is(kind, Choice) else "NUMBER" if kind in (int, float) else "TEXT"
    return Setting(
        path=path,
        keyword=keyword,
        flag=flag.name or f"--{'no-' if sets is False else ''}{keyword.replace('_', '-')}",
        metavar=flag.metavar or ("" if sets is not None else "NAME=VALUE" if keys else "LIST" if item else scalar),
        help=f"{summary}.",
        description=description,
        default=default,
        declared=flag,
        keys=tuple(keys),
        item=item,
        sets=sets,
    )


def _plain(kind: Any) -> Any:
    """Returns a type without its constraints and its `| None`."""
    if get_origin(kind) is Annotated:
        return _plain(get_args(kind)[0])
    members = [member for member in get_args(kind) if member is not NoneType]
    return _plain(members[0]) if get_origin(kind) in (Union, UnionType) and len(members) == 1 else kind


def _is(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def _camel_case(name: str) -> str:
    return re.sub(r"[-_](\w)", lambda found: found[1].upper(), name)


def _read_range(text: str) -> tuple[int, ...]:
    sizes = text.split(":")
    if len(sizes) not in (1, 3) or not all(size.isdecimal() for size in sizes):
        raise ValueError("give one size, or MIN:OPT:MAX")
    return tuple(map(int, sizes)) * (3 // len(sizes))


def _write_range(sizes: Mapping[str, int]) -> str:
    return ("{opt}" if sizes["min"] == sizes["max"] else "{min}:{opt}:{max}").format_map(sizes)


def _convert_range(size: Any) -> Any:
    is_triple = isinstance(size, tuple | list) and len(size) == 3
    return dict(zip(("min", "opt", "max"), size, strict=True)) if is_triple else size


def _read_json(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        raise ValueError("give a number, true, false or a list like [1, 2]") from None


def _read_call(text: str) -> dict[str, Any]:
    dims = {name: value for name, _, value in (pair.strip().rpartition("=") for pair in text.split(","))}
    if not all([*dims, *dims.values()]):
        raise ValueError("give NAME=VALUE pairs, as in rows=8,sequence_length=256,share=0.2")
    return {name: dims.pop(name) for name in ("rows", "share") if name in dims} | {"dims": dims}


def _write_call(call: Mapping[str, Any]) -> str:
    fields = {"rows": call.get("rows"), **call["dims"], "share": call["share"]}
    return ",".join(f"{name}={value}" for name, value in fields.items() if value is not None)


RANGE_SYNTAX = Syntax(_read_range, _write_range, _convert_range)
JSON_SYNTAX = Syntax(_read_json, json.dumps)
CALL_SYNTAX = Syntax(_read_call, _write_call)
# As in a job file, true and false are not text.
OPTION_SYNTAX = Syntax(lambda text: {"true": "1", "false": "0"}.get(text.lower(), text))
