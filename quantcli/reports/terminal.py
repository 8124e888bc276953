"""Blocks, drawn for a terminal or a log."""

import errno
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.panel import Panel
from rich.text import Text

from quantcli.api.report import Report
from quantcli.reports.blocks import Block, Cell, Facts, Note, Table, as_cell, is_numeric, visible
from quantcli.reports.document import Page, page_of
from quantcli.reports.views.gates import finding

_STYLES = {"plain": "", "good": "green", "warn": "yellow", "bad": "red"}
_GUTTER = "  "
_LOG_WIDTH = 100
_SHORTEST_NAME = 20


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which here means a failed gate."""
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")


def console(stderr: bool = False) -> Console:
    """A console that takes text literally, and is plain where it is not a terminal."""
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    watched = stream.isatty()
    return _Console(
        file=stream,
        force_terminal=watched,
        width=None if watched else _LOG_WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
    )


def show_report(report: Report, verbose: bool = False, quiet: bool = False) -> None:
    """Results on stdout; then the warnings, where they are seen last, on stderr."""
    page, errors = page_of(report), console(stderr=True)
    try:
        if not quiet:
            show_page(page, console(), verbose)
    finally:
        for warning in report.warnings:
            if warning not in report.alerts:
                label = Text("Warning: ", "bold yellow")
                errors.print(label + visible(warning), soft_wrap=not errors.is_terminal)
        for alert in report.alerts:
            if errors.is_terminal:
                text = Text(visible(alert), "bold")
                errors.print(Panel(text, title="WARNING", title_align="left", border_style="red"))
            else:
                errors.print(f"WARNING: {visible(alert)}", soft_wrap=True)
        if quiet or not sys.stdout.isatty():
            for gate in (gate for gate in report.gates if not gate.passed):
                errors.print(visible(f"Gate failed: {gate.title}: {finding(gate)}"), soft_wrap=True)


def show_page(page: Page, target: Console, verbose: bool = False) -> None:
    """The blocks, then the verdict."""
    show_blocks([*page.blocks, *page.details] if verbose else page.blocks, target, verbose)
    target.print()
    verdict = Text(visible(page.verdict.text), f"bold {_STYLES[page.verdict.tone]}")
    target.print(verdict, soft_wrap=True)


def show_blocks(blocks: Iterable[Block], target: Console, verbose: bool = False) -> None:
    """With `verbose`, no row is left out and no name is shortened."""
    first = True
    for block in blocks:
        if not (lines := list(_lines(block, target.width, verbose))):
            continue
        if not (first or isinstance(block, Note)):
            target.print()
        first = False
        wrapped = isinstance(block, Note) and target.is_terminal
        target.print(Text("\n").join(lines), soft_wrap=not wrapped)


def _lines(block: Block, width: int, verbose: bool) -> Iterator[Text]:
    if isinstance(block, Note):
        yield Text(visible(block.text), _STYLES[block.tone])
    elif isinstance(block, Facts):
        labels = max((cell_len(visible(label)) for label, _ in block.rows), default=0)
        for label, given in block.rows:
            name, value = _padded(visible(label), labels, False), as_cell(given)
            yield Text.assemble((name, "bold"), _GUTTER, (value.text, _STYLES[value.tone]))
    elif isinstance(block, Table) and block.rows and (verbose or block.brief != 0):
        yield from _table(block, width, verbose)


def _table(table: Table, width: int, verbose: bool) -> Iterator[Text]:
    shown, columns = (None, None) if verbose else (table.brief, table.brief_columns)
    header = [as_cell(column) for column in table.columns[:columns]]
    rows = [[as_cell(cell) for cell in row[:columns]] for row in table.rows[:shown]]
    widths = [
        max(cell_len(cell.text) for cell in cells) for cells in zip(header, *rows, strict=True)
    ]
    right = [is_numeric(table, column) for column in range(len(header))]
    if not verbose:
        excess = sum(widths) + len(_GUTTER) * len(widths) - width
        widths[0] -= max(0, min(excess, widths[0] - _SHORTEST_NAME))
    title = Text(visible(table.title))
    title.stylize("bold")
    if len(rows) < len(table.rows):
        title.append(f"  ({len(rows)} of {len(table.rows)}; -v lists all)", "dim")
    yield title
    heading = _row(header, widths, right)
    heading.stylize("dim")
    yield heading
    yield from (_row(row, widths, right) for row in rows)


def _row(cells: Sequence[Cell], widths: Sequence[int], right: Sequence[bool]) -> Text:
    line = Text()
    for cell, width, to_right in zip(cells, widths, right, strict=True):
        line.append(_GUTTER)
        line.append(_padded(_shortened(cell.text, width), width, to_right), _STYLES[cell.tone])
    line.rstrip()
    return line


def _shortened(text: str, width: int) -> str:
    """Names differ at their ends, so it is the start that goes."""
    if cell_len(text) <= width:
        return text
    text = text[-width:]
    while cell_len(text) > width - 3:
        text = text[1:]
    return f"...{text}"


def _padded(text: str, width: int, to_right: bool) -> str:
    room = " " * (width - cell_len(text))
    return room + text if to_right else text + room
