"""Labels that are kept apart from the samples: in a CSV, or as the names of sub-folders."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantcli.data.classes import Classes
from quantcli.data.piece import Reading
from quantcli.data.table import LABEL_HEADINGS, Row, read_table
from quantcli.numerics.arrays import Array
from quantcli.system.errors import DataError

LABELS_FILE = "labels.csv"
_MOST_COLUMNS = 32


def labels_of_files(
    root: Path, files: Sequence[Path], reading: Reading, class_folders: bool = True
) -> Array | None:
    """One class for each file, if the CSV names the files or they lie in class folders."""
    table = reading.settings.labels
    if table is None and root.is_dir():
        table = next((p for p in sorted(root.iterdir()) if p.name.lower() == LABELS_FILE), None)
    if table is None:
        return _from_folders(root, files, reading) if class_folders else None
    rows = _rows(table)
    names = [_names(root, file) for file in files]
    # The column of file names is the one that names the most files, whatever its heading.
    columns = range(min(max(len(row.cells) for row in rows), _MOST_COLUMNS))
    by_column = ((_rows_naming(names, rows, column, root), column) for column in columns)
    found, column = max(by_column, key=lambda each: sum(map(bool, each[0])))
    if not any(found):
        reading.notes.append(f"{table} names no file of {root}, which therefore has no labels.")
        return None
    used = [row for each in found for row in each]
    header = [row for row in rows if row.line < min(x.line for x in used) and row.cell(column)]
    return _from_rows(
        table, files, found, _label_column(table, header, used, {column}), Classes(reading)
    )


def labels_in_order(source: Path, count: int, reading: Reading) -> Array | None:
    """The labels of a set in one file, from a CSV with a row for each of its samples."""
    table = reading.settings.labels
    if table is None:
        return None
    rows = _rows(table)
    header = next(
        (rows[: i + 1] for i, x in enumerate(rows) if x.column(LABEL_HEADINGS) is not None), []
    )
    rows = rows[len(header) :]
    column = _label_column(table, header, rows, set())
    if len(rows) != count:
        note = f"{table} has {len(rows)} labels for the {count} samples of {source}: not used."
        reading.notes.append(note)
        return None
    classes = Classes(reading)
    return np.array([classes.number(row.cell(column), table, row.line) for row in rows], np.int64)


def _rows(table: Path) -> list[Row]:
    rows = list(read_table(table, LABEL_HEADINGS))
    if not rows or rows[-1].column(LABEL_HEADINGS) is not None:
        raise DataError(f"{table} holds no labels. Give a row for each sample, or remove it.")
    return rows


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold().replace("\\", "/").removeprefix("./")


def _names(root: Path, file: Path) -> list[str]:
    """What a CSV might call the file, the most exact first."""
    parts = _plain(str(file.absolute())).split("/")
    return [*("/".join(parts[start:]) for start in range(len(parts))), _plain(file.stem)]


def _rows_naming(
    names: list[list[str]], rows: list[Row], column: int, root: Path
) -> list[list[Row]]:
    folder = f"/{_plain(root.absolute().name)}/"
    by_name = defaultdict(list)
    for row in rows:
        name = _plain(row.cell(column))
        by_name[name].append(row)
        if folder in name:  # a path from another machine
            by_name[name[name.rindex(folder) + 1 :]].append(row)
    return [next((by_name[name] for name in each if name in by_name), []) for each in names]


def _label_column(table: Path, header: list[Row], body: list[Row], taken: set[int]) -> int:
    """The one with a heading, or else the only one that is left."""
    headed = [column for row in header if (column := row.column(LABEL_HEADINGS)) is not None]
    left = {index for row in body for index, cell in enumerate(row.cells) if cell} - taken
    if not headed and len(left) != 1:
        raise DataError(f"{table}: cannot tell which column holds the classes. Head it `label`.")
    return headed[-1] if headed else left.pop()


def _from_rows(
    table: Path, files: Sequence[Path], found: list[list[Row]], column: int, classes: Classes
) -> Array:
    labels, owners = [], dict[int, Path]()
    for file, rows in zip(files, found, strict=True):
        if not rows:
            raise DataError(f"{table} has no row for {file}. Add one, or remove the file.")
        if len(numbers := {classes.number(row.cell(column), table, row.line) for row in rows}) > 1:
            lines = ", ".join(str(row.line) for row in rows)
            raise DataError(f"{table}: lines {lines} give {file.name} different labels. Keep one.")
        if (other := owners.setdefault(rows[0].line, file)) != file:
            raise DataError(
                f"{table}:{rows[0].line}: this could be {other} or {file}. Give the whole path."
            )
        labels.append(numbers.pop())
    return np.array(labels, np.int64)


def _from_folders(root: Path, files: Sequence[Path], reading: Reading) -> Array | None:
    paths = [file.relative_to(root).parts for file in files]
    if any(len(parts) < 2 for parts in paths):
        return None
    folders = [parts[0] for parts in paths]
    if all(name.isdecimal() and len(name) < 10 for name in folders):
        return np.array([int(name) for name in folders], np.int64)
    known = Classes(reading)
    if None not in (named := [known.named(name) for name in folders]):
        return np.array(named, np.int64)
    # torchvision's ImageFolder and Keras number classes like this, empty folders included.
    classes = sorted(p.name for p in root.iterdir() if p.is_dir() and p.name[0] not in "._")
    classes = sorted({*classes, *folders})
    if len(classes) < 2:
        return None
    reading.notes.append(
        f"The {len(classes)} sub-folders of {root} were taken as classes, numbered in alphabetical "
        f"order from {classes[0]!r} = 0. If the model's order differs, name them by number."
    )
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[name] for name in folders], np.int64)
