"""Reads samples that are lines of a file: plain text, JSON Lines or CSV."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginetune.api.errors import InvalidSamplesError
from enginetune.api.messages import spec_field
from enginetune.api.signature import TensorSpec
from enginetune.api.validation import suggestion
from enginetune.model.prepared import Arrays
from enginetune.model.sample_formats.arrays import check_size, evenly

SUFFIXES = (".txt", ".jsonl", ".ndjson", ".csv", ".tsv")
LABEL_NAMES = ("label", "labels", "target", "class")
_PAIRS = (
    *(("text", "text_pair"), ("text1", "text2"), ("text_a", "text_b"), ("sentence1", "sentence2")),
    *(("question1", "question2"), ("premise", "hypothesis"), ("question", "context"), ("question", "sentence")),
    *(("query", "passage"), ("query", "document"), ("query", "text")),
)
_SINGLES = ("text", "sentence", "review", "content", "prompt", "query", "question")
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 10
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
                raise _broken(self.shown, line, f"has no {name}")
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
                    raise _broken(self.shown, line, f"has no array of numbers as its {spec.name}") from None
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
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 or UTF-16 text; save the file as UTF-8") from None


def read_records(file: Path, suffix: str, shown: str) -> Table:
    check_size(file.stat().st_size, shown)
    try:
        text = decode(file.read_bytes())
    except ValueError as error:
        raise InvalidSamplesError(f"Cannot read the samples {shown}: {error}.") from None
    lines = io.StringIO(text, newline=None)  # Any line ending becomes \n, also inside a quoted field.
    read = _texts if suffix == ".txt" else _csv if suffix in (".csv", ".tsv") else _json_lines
    if not (rows := list(read(list(lines), shown))):
        raise InvalidSamplesError(f"{shown} holds no samples. Give one on each line, below a header if it is CSV.")
    return Table(shown, dict(evenly(rows)))


def _texts(lines: list[str], _: str) -> Iterator[tuple[int, dict[str, object]]]:
    """Yields a record for each line. If every line has a tab, the records are pairs."""
    texts = {number: line.strip() for number, line in enumerate(lines, 1) if line.strip()}
    is_pairs = all(text.count("\t") == 1 for text in texts.values())
    for number, text in texts.items():
        yield number, dict(zip(_PAIRS[0], text.split("\t") if is_pairs else [text], strict=False))


def _json_lines(lines: list[str], shown: str) -> Iterator[tuple[int, dict[str, object]]]:
    for number, line in ((number, line) for number, line in enumerate(lines, 1) if line.strip()):
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise _broken(shown, number, f"is not JSON ({error.msg})") from None
        if not isinstance(record, dict | str):
            raise _broken(shown, number, 'is neither text nor an object such as {"text": "..."}')
        yield number, record if isinstance(record, dict) else {"text": record}


def _csv(lines: list[str], shown: str) -> Iterator[tuple[int, dict[str, object]]]:
    """Yields the records of a CSV file.

    The separator is read from the header alone, as the commas in prose would outnumber any other.
    """
    # A spreadsheet may have a title above it.
    start = next((i for i, line in enumerate(lines[:_MOST_TITLE_LINES]) if _names_a_usual_column(line)), 0)
    lines = ["\n"] * start + lines[start:]
    separator = max(_SEPARATORS, key=next((line for line in lines if line.strip()), "").count)
    # Tab-separated corpora quote nothing, and their texts may well begin with a quotation mark.
    reader = csv.reader(lines, delimiter=separator, strict=separator != "\t", skipinitialspace=True)
    header: list[str] = []
    try:
        while (number := reader.line_num + 1) and (fields := next(reader, None)) is not None:
            cells = [field.strip() for field in fields]
            if any(cells[len(header) :]) and header:
                raise _broken(shown, number, f"has more fields than the header's {len(header)}; quote the text")
            if any(cells) and header:
                yield (
                    number,
                    {name: cell for name, cell in zip(header, cells + [""] * len(header), strict=False) if name},
                )
            elif any(cells):
                header = cells
    except csv.Error as error:
        raise _broken(shown, number, f"is not valid CSV ({error})") from None


def _names_a_usual_column(line: str) -> bool:
    cells = {cell.strip('" \n').lower() for cell in re.split(f"[{_SEPARATORS}]", line)}
    return bool(cells & {*LABEL_NAMES, *_SINGLES, *(first for first, _ in _PAIRS)})


def _broken(shown: str, line: int, problem: str) -> InvalidSamplesError:
    return InvalidSamplesError(f"Line {line} of {shown} {problem}. Correct or remove it.")
