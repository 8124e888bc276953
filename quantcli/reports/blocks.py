"""The format-neutral pieces of a report. Every string in them is plain text."""

import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from quantcli.evaluate.record import ChangedSample

Tone = Literal["plain", "good", "warn", "bad"]


@dataclass(frozen=True)
class Cell:
    """Text with a colour. One with a `value` is aligned right and sorted by it."""

    text: str
    value: float | None = None
    tone: Tone = "plain"


@dataclass(frozen=True)
class Note:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Facts:
    """A brief report leaves out the rows whose labels are `minor`."""

    rows: Sequence[tuple[str, str | Cell]]
    minor: Collection[str] = ()


@dataclass(frozen=True)
class Table:
    """Rows, the most important first: a brief report shows `brief` of them, and the first
    `brief_columns` of each (None: all).

    The first column holds names, and is the one that a narrow terminal shortens.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    brief: int | None = None
    brief_columns: int | None = None


@dataclass(frozen=True)
class Profile:
    """SQNR in dB for each named layer, in graph order. Only HTML draws it."""

    title: str
    points: Sequence[tuple[str, float]]


@dataclass(frozen=True)
class Histogram:
    """Counts in equal bins over `span`, and the range that was `chosen` for them."""

    name: str
    caption: str
    counts: Sequence[int]
    span: tuple[float, float]
    chosen: tuple[float, float]


@dataclass(frozen=True)
class Histograms:
    """A gallery. Only HTML draws it."""

    title: str
    items: Sequence[Histogram]


@dataclass(frozen=True)
class Comparisons:
    """Samples, with both models' answers side by side. Only HTML draws it."""

    title: str
    items: Sequence["ChangedSample"]


Block = Note | Facts | Table | Profile | Histograms | Comparisons


def number(value: float | None, form: str = ".4g", tone: Tone = "plain") -> Cell:
    """`value` in a format such as `.1f` or `.2%`; a dash where it is missing."""
    return Cell("-") if value is None else Cell(format(value, form), value, tone)


def share(value: float | None) -> Cell:
    """A percentage that reads as zero only if it is."""
    return Cell("<0.01%", value) if value and value < 1e-4 else number(value, ".2%")


def size(count: int) -> Cell:
    """A number of bytes, in decimal units."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return Cell(f"{count / factor:.{2 if count < 10 * factor else 1}f} {unit}", count)
    return Cell(f"{count} B", count)


def counted(count: int, noun: str) -> str:
    """`1 layer`, `2 layers`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_cell(cell: str | Cell) -> Cell:
    """Either kind of cell, with text that is safe to show."""
    if isinstance(cell, str):
        return Cell(visible(cell))
    return Cell(visible(cell.text), cell.value, cell.tone)


def is_numeric(table: Table, column: int) -> bool:
    cells = (row[column] for row in table.rows)
    return any(isinstance(cell, Cell) and cell.value is not None for cell in cells)


def visible(text: str) -> str:
    """`text` with control, direction and line-break characters spelled out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text
    )
