"""CSV and TSV files as spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantcli.system.errors import DataError
from quantcli.system.files import read_text

MAX_TEXT_BYTES = 256 << 20
LABEL_HEADINGS = ("label", "labels", "label_id", "class", "class_id", "class_index", "target")

_DELIMITERS = "\t;,|"
_SAMPLE_LINES = 200


@dataclass(frozen=True)
class Row:
    """A row that is not blank."""

    line: int
    cells: Sequence[str]

    def cell(self, column: int) -> str:
        """Empty past the row's end."""
        return self.cells[column] if column < len(self.cells) else ""

    def column(self, headings: Collection[str]) -> int | None:
        """Where this row has one of `headings`, the first being preferred."""
        names = [re.sub(r"[\s-]+", "_", cell.casefold()) for cell in self.cells]
        return next((names.index(heading) for heading in headings if heading in names), None)


def read_table(path: Path, headings: Collection[str]) -> list[Row]:
    """The rows, split at the delimiter that shows one of `headings` or gives the evenest rows."""
    text = read_text(path, MAX_TEXT_BYTES, DataError)
    sample = text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    delimiter = max(_DELIMITERS, key=lambda candidate: _score(sample, candidate, headings))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        skipinitialspace=True,
        # In tab-separated text a quote is just a character, and a row is always one line.
        quoting=csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL,
        strict=True,
    )
    rows, line = [], 1
    try:
        for cells in reader:
            cells = [_unquoted(c.strip()) if delimiter == "\t" else c.strip() for c in cells]
            if any(cells):
                rows.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}:{line}: not valid CSV ({error}). Check the quotes.") from error
    return rows


def class_number(path: Path, row: Row, column: int) -> int:
    cell = row.cell(column)
    # As numpy.savetxt and pandas write one too, but not 1.000, which may be a thousand.
    if re.fullmatch(r"[-+]?\d{1,9}([.,](\d{1,2}|\d{4,20}))?|\d([.,]\d{1,20})?[eE]\+?0?\d", cell):
        number = float(cell.replace(",", "."))
        if number.is_integer():
            return int(number)
    raise DataError(
        f"{path}:{row.line}: the label {cell[:60]!r} is not a class number. "
        "Give the index of the model's output for that class, in plain digits."
    )


def _score(lines: list[str], delimiter: str, headings: Collection[str]) -> tuple[int, int]:
    rows = [Row(0, [cell.strip(' "') for cell in line.split(delimiter)]) for line in lines]
    headed = [len(row.cells) for row in rows if row.column(headings) is not None]
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    if headed and max(headed) == 1:  # one column, whose cells may hold any punctuation
        return 1, int(delimiter == "\t")
    return 2 * bool(headed), max(widths.values(), default=0)


def _unquoted(cell: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return quoted[1].replace('""', '"').strip() if quoted else cell
