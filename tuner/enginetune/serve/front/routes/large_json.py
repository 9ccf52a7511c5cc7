"""Reads and writes JSON of any size in bounded memory, and lets other requests go on meanwhile.

As Python objects, numbers take up to 20 times the room of their text, and a parser holds the GIL until it is done.
"""

import asyncio
import math
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pydantic_core import from_json, to_json

from enginetune.model.prepared import Array
from enginetune.serve.errors import Failure, RequestError
from enginetune.serve.front.memory import Hold
from enginetune.serve.front.tensors import DTYPES, Tensor, check_count, converted, not_numbers

_BYTES_OF_A_STEP, _VALUES_OF_A_STEP = 2**16, 2**14
_BYTES_OF_A_SEARCH = 2**20
_MOST_VALUES, _BYTES_OF_A_VALUE = 2**20 + 2**16, 64
_MOST_ARRAYS = 4096
# Within a string a quote has a backslash before it, so this finds only keys.
_DATA = re.compile(rb'(?<!\\)"data"\s{0,99}:\s{0,99}(?=\[)')
_AFTER_NUMBERS = re.compile(rb'["{}]')
_MISPLACED_BRACKET = re.compile(rb"[^\[,\s]\s*\[|\]\s*[^\],\s]")
_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))
_BRACKETS_AS_SPACES = bytes.maketrans(b"[]", b"  ")


def charge(text: bytes, hold: Hold) -> None:
    """Accounts for the objects that parsing will make of some JSON."""
    values = text.count(b",") + text.count(b"[") + text.count(b":")
    if values > _MOST_VALUES:
        raise RequestError(f"The JSON has over {_MOST_VALUES} values or commas. Split the request.", Failure.TOO_LARGE)
    # One letter beyond the first 65,536 makes every letter of its string take 4 bytes.
    hold.grow(values * _BYTES_OF_A_VALUE + len(text) * (1 if text.isascii() and b"\\u" not in text else 4))


async def set_numbers_aside(text: bytes) -> tuple[bytes, dict[str, memoryview]]:
    """Replaces the lists of numbers under `data` in a long text by strings. Also returns the lists by those."""
    if len(text) <= _BYTES_OF_A_STEP:
        return text, {}
    kept: list[bytes | memoryview] = []
    lists: dict[str, memoryview] = {}
    view, done, place = memoryview(text), 0, 0
    for _ in range(_MOST_ARRAYS):
        if not (key := await _search(_DATA, text, place)) or not (
            after := await _search(_AFTER_NUMBERS, text, key.end())
        ):
            break
        start, place = key.end(), after.start()
        # A list of strings or objects is left to the parser. It shows by what follows the last bracket.
        end = text.rfind(b"]", start, place) + 1
        if end and text.count(b"[", start, end) == text.count(b"]", start, end):
            lists[name := secrets.token_hex()] = view[start:end]
            kept += view[done:start], to_json(name)
            done = end
    return (b"".join([*kept, view[done:]]), lists) if lists else (text, {})


async def _search(pattern: re.Pattern[bytes], text: bytes, start: int) -> re.Match[bytes] | None:
    for place in range(start, len(text), _BYTES_OF_A_SEARCH):
        if found := pattern.search(text, place, place + _BYTES_OF_A_SEARCH + 256):
            return found
        await asyncio.sleep(0)
    return None


async def parse_numbers(text: memoryview, tensor: Tensor, hold: Hold) -> Array | list[Any]:
    """Returns the values of a flat or nested list as a flat array of the tensor's datatype."""
    if tensor.datatype not in DTYPES:
        return []  # The datatype is refused later, when the right one is known.
    if len(text) <= _BYTES_OF_A_STEP and not bytes(text).strip(b"[], \t\r\n"):
        return list(_parsed(bytes(text), tensor))
    check_count(tensor, shape := await _shape_of(text, tensor, hold))
    dtype, count = DTYPES[tensor.datatype], math.prod(shape)
    hold.grow(count * dtype.itemsize)
    array, filled, rest = np.empty(count, dtype), 0, b""
    for start in range(0, len(text), _BYTES_OF_A_STEP):
        part = rest + bytes(text[start : start + _BYTES_OF_A_STEP])
        if start + _BYTES_OF_A_STEP < len(text):
            part, _, rest = part.rpartition(b",")
            if len(rest := rest.lstrip()) > 4 * _BYTES_OF_A_STEP:
                raise not_numbers(tensor)
        if len(shape) > 1 and _MISPLACED_BRACKET.search(part):
            raise not_numbers(tensor)
        listed = _parsed(b"[%b]" % part.translate(_BRACKETS_AS_SPACES), tensor)
        values = converted(tensor, np.array(listed, object))
        array[filled : (filled := filled + len(values))] = values
        await asyncio.sleep(0)
    if filled != count:
        raise not_numbers(tensor)
    return array


def _parsed(text: bytes, tensor: Tensor) -> Any:
    try:
        return from_json(text)
    except ValueError:
        raise not_numbers(tensor) from None


async def _shape_of(text: memoryview, tensor: Tensor, hold: Hold) -> tuple[int, ...]:
    """Returns the shape of nested lists from their brackets and commas alone."""
    punctuation, held = bytearray(), hold.size
    for start in range(0, len(text), _BYTES_OF_A_SEARCH):
        marks = bytes(text[start : start + _BYTES_OF_A_SEARCH]).translate(None, _ALL_BUT_PUNCTUATION)
        hold.grow(3 * len(marks))  # They are compared with those of a regular list, which is built in two steps.
        punctuation += marks
        await asyncio.sleep(0)
    hold.shrink(hold.size - held)
    depth = len(head := punctuation[:64]) - len(head.lstrip(b"["))
    shape, inner = [], b""
    for level in range(1, depth + 1):
        length = punctuation.find(b"]" * level) + level - (depth - level)  # That of the first list at this level.
        shape.append(count := max((length - 1) // (len(inner) + 1), 1))
        inner = b"[%b%b]" % ((inner + b",") * (count - 1), inner)
    if inner != punctuation:
        raise not_numbers(tensor)
    return tuple(reversed(shape))


async def write_list(rows: Array, listed: Callable[[Any], Sequence[Any]], hold: Hold) -> list[bytes]:
    """Returns the pieces of a JSON list. `listed` gives the elements for some rows, and gets all of them in order."""
    step, pieces = max(_VALUES_OF_A_STEP * len(rows) // max(rows.size, 1), 1), [b"["]
    for start in range(0, len(rows), step):
        if start:
            pieces.append(b",")
            await asyncio.sleep(0)
        pieces.append(to_json(listed(rows[start : start + step]), inf_nan_mode="constants")[1:-1])
        hold.grow(len(pieces[-1]), "The answer as JSON")
    return [*pieces, b"]"]
