"""CSV and TSV files as spreadsheets save them."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantcli.system.errors import DataError
from quantcli.system.files import read_lines

MAX_TEXT_BYTES = 256 << 20
LABEL_HEADINGS = ("label", "labels", "label_id", "class", "class_id", "class_index", "target")

_DELIMITERS = "\t;,|"
_SAMPLE_LETTERS = 8192


@dataclass(frozen=True)
class Row:
    """A row that is not blank."""

    line: int
    cells: Sequence[str]

    def cell(self, column: int) -> str:
        """Empty past the row's end."""
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def names(self) -> list[str]:
        """The cells as headings, however they are written."""
        return [re.sub(r"[\s-]+", "_", cell.strip().casefold()) for cell in self.cells]

    def column(self, headings: Collection[str]) -> int | None:
        """Where this row has one of `headings`, the first being preferred."""
        names = self.names
        return next((names.index(heading) for heading in headings if heading in names), None)


def read_table(path: Path, headings: Collection[str]) -> Iterator[Row]:
    """The rows, split at the delimiter that sets one of `headings` apart, or else ends the file."""
    csv.field_size_limit(MAX_TEXT_BYTES)
    start, last, letters = [], "", 0
    for line in text_lines(path):
        if letters < _SAMPLE_LETTERS:
            start.append(line[:_SAMPLE_LETTERS].rstrip("\n"))
        last, letters = line.rstrip() or last, letters + len(line)
    splits = (
        (d, Row(0, cells))
        for line in start
        for d in _DELIMITERS
        for cells in csv.reader([line], delimiter=d, skipinitialspace=True)
    )
    headed = [(d, len(row.cells)) for d, row in splits if row.column(headings) is not None]
    # Under a lone heading, a cell may hold any punctuation.
    usual = "\t" if headed else next((d for d in _DELIMITERS if d in last), ",")
    delimiter = next((d for d, width in headed if width > 1), usual)
    with suppress(DataError):
        if headed and max(width for _, width in headed) == 1 and path.suffix.lower() == ".csv":
            deque(_rows(path, delimiter, csv.QUOTE_MINIMAL), maxlen=0)
            return _rows(path, delimiter, csv.QUOTE_MINIMAL)
    # In tab-separated text a quote is just a character, and a row is always one line.
    return _rows(path, delimiter, csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL)


def text_lines(path: Path) -> Iterator[str]:
    return read_lines(path, MAX_TEXT_BYTES, DataError)


def _rows(path: Path, delimiter: str, quoting: Any) -> Iterator[Row]:
    reader = csv.reader(
        text_lines(path), delimiter=delimiter, skipinitialspace=True, quoting=quoting, strict=True
    )
    line = 1
    try:
        for cells in reader:
            cells = [
                _unquoted(c.strip()) if quoting == csv.QUOTE_NONE else c.strip() for c in cells
            ]
            if any(cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}:{line}: not valid CSV ({error}). Check the quotes.") from error


def _unquoted(cell: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return quoted[1].replace('""', '"').strip() if quoted else cell
