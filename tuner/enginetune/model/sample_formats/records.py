"""Reads samples that are lines of a file: plain text, JSON Lines or CSV. Only those that are used are kept."""

import io
import json
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from enginetune.api.errors import InvalidSamplesError
from enginetune.api.messages import spec_field
from enginetune.api.signature import TensorSpec
from enginetune.api.validation import suggestion
from enginetune.model.inputs.samples import MOST_SAMPLES
from enginetune.model.prepared import Arrays
from enginetune.model.sample_formats.delimited import StrayQuoteError, broken, delimited_rows
from enginetune.model.sample_formats.spool import check_size

T = TypeVar("T")

SUFFIXES = (".txt", ".jsonl", ".ndjson", ".csv", ".tsv")
LABEL_NAMES = ("label", "labels", "target", "class")
_PAIRS = (
    *(("text", "text_pair"), ("text1", "text2"), ("text_a", "text_b"), ("sentence1", "sentence2")),
    *(("question1", "question2"), ("premise", "hypothesis"), ("question", "context"), ("question", "sentence")),
    *(("query", "passage"), ("query", "document"), ("query", "text")),
)
_SINGLES = ("text", "sentence", "review", "content", "prompt", "query", "question")
_USUAL_NAMES = {*LABEL_NAMES, *_SINGLES, *(first for first, _ in _PAIRS)}
_IDENTIFIER = re.compile(r"(.*[ _])?(id|idx|index)|", re.IGNORECASE)

Rows = dict[int, dict[str, object]]
"""Each record, by the number of its first line."""


@dataclass(frozen=True)
class Table:
    """The records of a file."""

    shown: str
    rows: Rows

    @property
    def columns(self) -> list[str]:
        return list(next(iter(self.rows.values())))

    def column(self, name: str) -> list[object]:
        for line, row in self.rows.items():
            if row.get(name) in (None, ""):
                raise broken(self.shown, line, f"has no {name}")
        return [row[name] for row in self.rows.values()]

    def text_columns(self, asked: Sequence[str], labels: str | None) -> list[str]:
        """Returns the columns that hold text: one for texts, and two for pairs."""
        for name in (name for name in asked if name not in self.columns):
            raise InvalidSamplesError(
                spec_field("inputs.samples.columns")
                + f": {self.shown} has no {name!r}; {suggestion(name, self.columns)}"
            )
        worded = [name for name in self.columns if name != labels and self._has_words(name)]
        spelled = {name.lower(): name for name in worded}
        usual = (names for names in (*_PAIRS, *((name,) for name in _SINGLES)) if set(names) <= spelled.keys())
        if chosen := list(asked) or [spelled[name] for name in next(usual, ())] or (worded if len(worded) == 1 else []):
            return chosen
        raise InvalidSamplesError(
            f"It is not clear where {self.shown} has its text. Its first line names "
            f"{', '.join(map(repr, self.columns[:12]))}. Name one of them, or two for pairs, in "
            + spec_field("inputs.samples.columns")
            + ". Numbers go under the names of the model's inputs."
        )

    def arrays(self, inputs: Sequence[TensorSpec]) -> list[Arrays]:
        """Converts records that hold the model's inputs themselves, with or without their axis of rows."""
        calls: list[Arrays] = [{} for _ in self.rows]
        for spec in (spec for spec in inputs if spec.name in self.columns):
            for call, line, value in zip(calls, self.rows, self.column(spec.name), strict=True):
                try:
                    array = np.array(json.loads(value) if isinstance(value, str) else value)
                    array.astype(float)
                except (TypeError, ValueError):
                    raise broken(self.shown, line, f"has no array of numbers as its {spec.name}") from None
                call[spec.name] = array[(None,) * (len(spec.shape) - array.ndim)]
        return calls

    def _has_words(self, name: str) -> bool:
        values = (row.get(name) for row in self.rows.values())
        return not _IDENTIFIER.fullmatch(name) and any(isinstance(v, str) and re.search(r"[^\W\d]", v) for v in values)


def decode(content: bytes) -> str:
    """Returns the text of a file in UTF-8 or UTF-16. Raises a ValueError that names the line of any other byte."""
    try:
        # Files joined with `cat` have a byte order mark at the start of each part.
        return content.decode(json.detect_encoding(content)).replace("\ufeff", "")
    except UnicodeDecodeError as error:
        raise ValueError(_not_text(error, 0)) from None


def _not_text(error: UnicodeDecodeError, lines_before: int) -> str:
    line = lines_before + error.object.count(b"\n", 0, error.start) + 1
    return f"line {line} is not UTF-8 or UTF-16 text; save the file as UTF-8"


def read_records(file: Path, suffix: str, shown: str) -> Table:
    check_size(file.stat().st_size, shown)
    read = _texts if suffix == ".txt" else _delimited if suffix in (".csv", ".tsv") else _json_lines
    if not (rows := read(file, shown)):
        raise InvalidSamplesError(f"{shown} holds no samples. Give one on each line, below a header if it is CSV.")
    return Table(shown, rows)


def _lines(file: Path, shown: str) -> Iterator[str]:
    """Yields the lines of a file in UTF-8 or UTF-16. Any line ending becomes \\n, also inside a quoted field."""
    count, is_fenced = 0, False
    with file.open("rb") as stream, io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4])) as text:
        try:
            for line in text:
                count += 1
                # A table that was copied from a chat or a README may still be in its fence.
                is_fence = line.startswith("```") and (count == 1 or is_fenced) and len(line.split()) == 1
                is_fenced |= is_fence
                yield "\n" if is_fence else line.replace("\ufeff", "")
        except UnicodeDecodeError as error:
            raise InvalidSamplesError(f"Cannot read the samples {shown}: {_not_text(error, count)}.") from None


def _drawn(items: Iterable[tuple[int, T]]) -> dict[int, T]:
    """Draws as many items as are used, from all over a stream, which may be sorted by class or take classes in turn."""
    draw, kept = random.Random(0).random, list[tuple[int, T]]()
    for count, item in enumerate(items, 1):
        if count <= MOST_SAMPLES:
            kept.append(item)
        elif (place := int(draw() * count)) < MOST_SAMPLES:
            kept[place] = item
    return dict(sorted(kept, key=lambda item: item[0]))


def _filled_lines(file: Path, shown: str) -> dict[int, str]:
    return _drawn((number, text) for number, line in enumerate(_lines(file, shown), 1) if (text := line.strip()))


def _texts(file: Path, shown: str) -> Rows:
    """Returns a record for each line. If every line has a tab, the records are pairs."""
    texts = _filled_lines(file, shown)
    is_pairs = all(text.count("\t") == 1 for text in texts.values())
    return {
        number: dict(zip(_PAIRS[0], text.split("\t") if is_pairs else [text], strict=False))
        for number, text in texts.items()
    }


def _json_lines(file: Path, shown: str) -> Rows:
    rows: Rows = {}
    for number, line in _filled_lines(file, shown).items():
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise broken(shown, number, f"is not JSON ({error.msg}), and each line must be one whole record") from None
        if not isinstance(record, dict | str):
            raise broken(shown, number, 'is neither text nor an object such as {"text": "..."}')
        rows[number] = record if isinstance(record, dict) else {"text": record}
    return rows


def _delimited(file: Path, shown: str) -> Rows:
    try:
        rows = _drawn(delimited_rows(_lines(file, shown), shown, _USUAL_NAMES))
    except StrayQuoteError:
        rows = _drawn(delimited_rows(_lines(file, shown), shown, _USUAL_NAMES, quoted=False))
    return {
        number: {name: cell for name, cell in zip(header, cells + [""] * len(header), strict=False) if name}
        for number, (header, cells) in rows.items()
    }
