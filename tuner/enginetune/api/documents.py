"""Reads YAML or JSON, however it was saved, into the values that kubectl would send for it."""

import json
import re
from collections.abc import Iterable
from typing import Any

import yaml

MAX_DEPTH = 32
MAX_VALUES = 200_000

_TAG = "tag:yaml.org,2002:"
_PLAIN_KINDS = {"map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value", "merge"}
_TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH} levels, or an anchor refers to itself"


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads 1e-2 as a number, as kubectl does and PyYAML does not."""


_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,3}$"), list("-+.0123456789")
)


def parse_documents(content: bytes) -> list[Any]:
    """Returns every document of a file. Raises ValueError with the line and the cause."""
    text = decode(content)
    try:
        if text.lstrip().startswith(("{", "[")) and _is_json(text):
            # JSON is YAML, but for tabs between its tokens; inside its strings they are always escaped.
            text = text.replace("\t", " ")
        reader = _Reader()
        return [reader.value(node, 0) for node in yaml.compose_all(text, _Loader)]
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        advice = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if (place := text.find("\N{NO-BREAK SPACE}")) >= 0:
            advice += f"; replace the no-break space in line {len(text[: place + 1].splitlines())} with a plain one"
        raise ValueError(f"{line}{error.problem}{advice}") from None
    except yaml.YAMLError:
        raise ValueError("it holds control characters, so it is not YAML or JSON text") from None


def decode(content: bytes) -> str:
    try:
        # Files joined with `cat` have a byte order mark at the start of each part.
        return content.decode(json.detect_encoding(content)).replace("\ufeff", "")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 or UTF-16 text; save the file as UTF-8") from None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


class _Reader:
    """Expands anchors within limits, since a few hundred bytes of them can stand for billions of values."""

    def __init__(self) -> None:
        self._scalars = _Loader("")
        self._count = 0

    def value(self, node: yaml.Node, depth: int) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise ValueError(f"it expands to more than the limit of {MAX_VALUES} values")
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if node.tag.removeprefix(_TAG) not in _PLAIN_KINDS:
            raise ValueError(f"line {node.start_mark.line + 1}: the tag {node.tag} is not supported; remove it")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node.value, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        return self._scalar(node)

    def _mapping(self, pairs: Iterable[tuple[yaml.Node, yaml.Node]], depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, node in pairs:
            line, value = key.start_mark.line + 1, self.value(node, depth)
            if key.tag == f"{_TAG}merge":
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise ValueError(f"line {line}: << merges only mappings")
                    merged = source | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"line {line}: a key must be plain text; is a template's {{{{ }}}} left unfilled?")
            elif key.value in own:
                raise ValueError(f"line {line}: the key {key.value!r} appears twice; keep one")
            else:
                own[key.value] = value
        return merged | own

    def _scalar(self, node: yaml.Node) -> Any:
        kind, line = node.tag.removeprefix(_TAG), node.start_mark.line + 1
        # Dates and numbers in base 60, such as 1:30, stay text in kubectl.
        if kind not in ("int", "float", "bool", "null") or ":" in node.value:
            return node.value
        try:
            value = self._scalars.construct_object(node)
        except (ValueError, LookupError):
            raise ValueError(f"line {line}: {node.value[:40]!r} is not a valid {kind}") from None
        # On its way into a cluster, 1.0 becomes 1.
        return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
