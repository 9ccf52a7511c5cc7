"""Reads the rows of a CSV or TSV file, one at a time."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator

from enginetune.api.errors import InvalidSamplesError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_MOST_TITLE_LINES = 10
_LONGEST_FIELD = 2**24
_ROWS_TO_LEARN_FROM = 200
_QUOTED = re.compile(r'"[^"]*"')


class StrayQuoteError(InvalidSamplesError):
    """A quotation mark in a file with tabs quotes nothing. Many corpora have such files, which never quote."""


def broken(shown: str, line: int, problem: str) -> InvalidSamplesError:
    return InvalidSamplesError(f"Line {line} of {shown} {problem}. Correct or remove it.")


def delimited_rows(
    lines: Iterator[str], shown: str, usual_names: Collection[str], *, quoted: bool = True
) -> Iterator[tuple[int, tuple[list[str], list[str]]]]:
    """Yields the number of each row's first line, with the header and the row's fields."""
    head = list(itertools.islice(lines, _MOST_TITLE_LINES))
    start = _header_line(head, usual_names)
    separator = _separator(next((line for line in head[start:] if line.strip()), ""), shown, usual_names)
    own_lines: list[str] = []
    csv.field_size_limit(_LONGEST_FIELD)
    reader = csv.reader(
        _noted(itertools.chain(head[start:], lines), own_lines),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
        skipinitialspace=True,
    )
    header: list[str] = []
    seen: set[tuple[int, str]] = set()
    number = start + 1
    try:
        for fields in reader:
            if header and quoted and (len(own_lines) > 1 or len(fields) < len(header)):
                _refuse_swallowed_rows(own_lines, separator, len(header), seen)
            cells = [field.strip() for field in fields]
            if not header:
                header = _checked_header(cells, shown, number) if any(cells) else []
            elif any(cells[len(header) :]):
                raise broken(shown, number, f"has more fields than the header's {len(header)}; quote the text")
            elif any(cells) and cells != header:  # Files that were joined repeat their header.
                if number < _ROWS_TO_LEARN_FROM:
                    seen.update(enumerate(cells))
                yield number, (header, cells)
            number = start + reader.line_num + 1
            own_lines.clear()
    except csv.Error as error:
        refusal = broken(shown, number, f"is not valid CSV ({error}); check its quotation marks")
        raise StrayQuoteError(str(refusal)) if quoted and separator == "\t" else refusal from None


def _noted(lines: Iterable[str], notes: list[str]) -> Iterator[str]:
    for line in lines:
        notes.append(line)
        yield line


def _cells(line: str) -> list[str]:
    return [cell for part in re.split(f"[{_SEPARATORS}]", line) if (cell := part.strip('" \n').lower())]


def _header_line(head: list[str], usual_names: Collection[str]) -> int:
    """Returns the index of the header. A spreadsheet may have a title above it."""
    for index, line in enumerate(head):
        if named := [cell for cell in _cells(line) if cell in usual_names]:
            # Below a full header with other names, such a word is only a value, as is the class `question`.
            above = [each for each in head[:index] if each.strip()][:1]
            is_value = len(named) == 1 and any(len(_cells(each)) == len(_cells(line)) > 1 for each in above)
            return 0 if is_value else index
    return 0


def _separator(header: str, shown: str, usual_names: Collection[str]) -> str:
    """Reads the separator from the header alone, as the commas in prose would outnumber any other."""
    bare = _QUOTED.sub("", header)
    if (separator := max(_SEPARATORS, key=bare.count)) in bare:
        return separator
    if shown.lower().endswith(".tsv"):
        return "\t"
    return _NO_SEPARATOR if header.strip('" \n').lower() in usual_names else ","


def _checked_header(names: list[str], shown: str, number: int) -> list[str]:
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise broken(shown, number, f"is taken for the header, and has {twice[0]!r} twice")
    return names


def _refuse_swallowed_rows(lines: list[str], separator: str, width: int, seen: Collection[tuple[int, str]]) -> None:
    """Raises if the lines of one record are whole rows, which a quotation mark has joined by accident.

    The lines of a text may well have as many commas as a row. So there, some column must also hold what labels do.
    """
    rows = [line.strip("\n").split(separator) for line in lines if line.strip()]
    if width == 1 or not rows or any(len(row) != width for row in rows):
        return
    columns = enumerate(zip(*rows, strict=True))
    has_labels = any(all(c.strip().isdecimal() or (i, c.strip()) in seen for c in column) for i, column in columns)
    if separator == "\t" or (has_labels and len(rows) > 1):
        raise csv.Error("a quoted text takes in whole rows")
