"""Blocks, drawn for a terminal or a log."""

import errno
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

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
_SHORTEST_NAME, _SHORTEST_PROSE = 32, 24
# Of a name, in a table whose other columns cannot give way.
_SHORTEST_AT_NEED = 12
_PROMPT_LINES = 1
# The most rows of a table that can be cut short, and whether blank lines part the blocks.
_LAYOUTS = ((None, True), (4, True), (3, True), (3, False), (2, False), (1, False))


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
    """Results on stdout, then the warnings on stderr, and the verdict as the last line."""
    errors = console(stderr=True)
    with errors.capture() as warnings:
        _show_warnings(report, errors, quiet or not sys.stdout.isatty())
    pending = [warnings.get()]

    def warn() -> None:
        with suppress(OSError):
            print(*pending, end="", file=errors.file, flush=True)
        pending.clear()

    try:
        if not quiet:
            below = pending[0].count("\n") if errors.is_terminal else 0
            show_page(page_of(report), console(), verbose, below, warn)
    finally:
        warn()


def _show_warnings(report: Report, errors: Console, with_gates: bool) -> None:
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
    for gate in (gate for gate in report.gates if with_gates and not gate.passed):
        errors.print(visible(f"Gate failed: {gate.title}: {finding(gate)}"), soft_wrap=True)


def show_page(
    page: Page,
    target: Console,
    verbose: bool = False,
    below: int = 0,
    interject: Callable[[], None] = lambda: None,
) -> None:
    """The blocks, the `below` lines of `interject`, and the verdict: on a terminal, one screen."""
    verdict = list(_lines(page.verdict, target, verbose))
    if page.headline:
        facts, *others = page.blocks
        assert isinstance(facts, Facts)
        first = "Verdict", Cell(page.headline.text, tone=page.headline.tone)
        page = replace(page, blocks=[replace(facts, rows=[first, *facts.rows]), *others])
    if verbose or not target.is_terminal:
        show_blocks([*page.blocks, *page.details] if verbose else page.blocks, target, verbose)
        target.print()
    else:
        room = target.height - _PROMPT_LINES - below - len(verdict)
        target.print(Text("\n").join(_fitted(page.blocks, target, room)), soft_wrap=True)
    interject()
    target.print(Text("\n").join(verdict), style="bold", soft_wrap=True)


def show_blocks(blocks: Iterable[Block], target: Console, verbose: bool = False) -> None:
    """With `verbose`, no row is left out and no name is shortened."""
    if lines := _laid_out(blocks, target, verbose):
        target.print(Text("\n").join(lines), soft_wrap=True)


def _fitted(blocks: Sequence[Block], target: Console, room: int) -> list[Text]:
    """The fullest layout that fits, or else the tightest."""
    for most, spaced in _LAYOUTS:
        brief = (
            replace(block, brief=min(block.brief, most))
            if isinstance(block, Table) and block.brief and most
            else block
            for block in blocks
        )
        lines = [line for line in (*_laid_out(brief, target, False), Text()) if spaced or line]
        if _height(lines, target) <= room:
            break
    return lines


def _height(lines: Iterable[Text], target: Console) -> int:
    return sum(max(1, math.ceil(line.cell_len / target.width)) for line in lines)


def _laid_out(blocks: Iterable[Block], target: Console, verbose: bool) -> list[Text]:
    lines: list[Text] = []
    for block in blocks:
        own = list(_lines(block, target, verbose))
        lines += [Text(), *own] if lines and own and not isinstance(block, Note) else own
    return lines


def _lines(block: Block, target: Console, verbose: bool) -> Iterator[Text]:
    if isinstance(block, Note):
        yield from _hanging(Text(), Cell(visible(block.text), tone=block.tone), target)
    elif isinstance(block, Facts):
        rows = [row for row in block.rows if verbose or row[0] not in block.minor]
        labels = max((cell_len(visible(label)) for label, _ in rows), default=0)
        for label, value in rows:
            start = Text.assemble((_padded(visible(label), labels, False), "bold"), _GUTTER)
            yield from _hanging(start, as_cell(value), target)
    elif isinstance(block, Table) and block.rows and (verbose or block.brief != 0):
        yield from _table(block, target, verbose)


def _hanging(start: Text, cell: Cell, target: Console) -> Iterator[Text]:
    """`start`, then `cell`, which on a terminal wraps between words and under itself."""
    text, width = Text(cell.text, _STYLES[cell.tone]), max(1, target.width - start.cell_len)
    for line in text.wrap(target, width, overflow="fold") if target.is_terminal else [text]:
        line.rstrip()
        yield Text.assemble(start, line)
        start = Text(" " * start.cell_len)


def _table(table: Table, target: Console, verbose: bool) -> Iterator[Text]:
    shown, columns = (None, None) if verbose else (table.brief, table.brief_columns)
    header = [as_cell(column) for column in table.columns[:columns]]
    rows = [[as_cell(cell) for cell in row[:columns]] for row in table.rows[:shown]]
    widths = [
        max(cell_len(cell.text) for cell in cells) for cells in zip(header, *rows, strict=True)
    ]
    right = [is_numeric(table, column) for column in range(len(header))]
    if not verbose:
        widths = _narrowed(table, widths, rows, target.width)
    title = Text(visible(table.title))
    title.stylize("bold")
    if len(rows) < len(table.rows):
        title.append(f"  ({len(rows)} of {len(table.rows)}; -v lists all)", "dim")
    yield title
    heading = _row(header, widths, right)
    heading.stylize("dim")
    yield heading
    for row in rows:
        if len(widths) > 1 and cell_len((last := row[len(widths) - 1]).text) > widths[-1]:
            start = _row(row, widths[:-1], right)
            start.set_length(_width_of(widths[:-1]) + len(_GUTTER))
            yield from _hanging(start, last, target)
        else:
            yield _row(row, widths, right)


def _narrowed(
    table: Table, widths: list[int], rows: Sequence[Sequence[Cell]], room: int
) -> list[int]:
    """Names give way first, as far as they stay apart. Then a reason wraps, or columns go."""
    names = {as_cell(row[0]).text for row in table.rows}
    excess = max(_width_of(widths) - room, 0)
    has_prose = len(widths) > 1 and widths[-1] > _SHORTEST_PROSE
    shortest = _SHORTEST_NAME if has_prose or table.brief_columns else _SHORTEST_AT_NEED
    widths[0] = max(widths[0] - excess, min(widths[0], shortest))
    while any(_is_ambiguous(row[0].text, names, widths[0]) for row in rows):
        widths[0] += 1
    if has_prose:
        widths[-1] = max(widths[-1] - max(_width_of(widths) - room, 0), _SHORTEST_PROSE)
    while table.brief_columns and len(widths) > 2 and _width_of(widths) > room:
        widths.pop()
    return widths


def _width_of(widths: Sequence[int]) -> int:
    return sum(widths) + len(_GUTTER) * len(widths)


def _is_ambiguous(name: str, names: Iterable[str], width: int) -> bool:
    short = _shortened(name, width)
    end = short.removeprefix("...")
    return short != name and any(other != name and other.endswith(end) for other in names)


def _row(cells: Sequence[Cell], widths: Sequence[int], right: Sequence[bool]) -> Text:
    line = Text()
    for cell, width, to_right in zip(cells, widths, right, strict=False):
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
