"""GitHub-flavoured Markdown, for a pull request or a job summary."""

import html
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

from quantcli.reports.blocks import Block, Cell, Facts, Note, Table, as_cell, is_numeric, visible
from quantcli.reports.document import Page
from quantcli.system.seals import BLANK

# A comment on GitHub holds 65,536 characters.
_MOST_BYTES, _MOST_ROWS = 60_000, 40
_MARKS = {"good": "✅ ", "warn": "⚠️ ", "bad": "❌ ", "plain": ""}
_FIGURE = re.compile(r"[-+\d.,%e> ]*")
# An underscore inside a word is not emphasis, and escaping it makes the source hard to read.
_SPECIAL = re.compile(r"[\\`*\[\]|~#!$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )")
# Mentions, references, emoji and bare addresses are found after escapes are removed.
_LINKABLE = re.compile(r"[@#](?=\w)|:(?=//|\w+:)|(?<=www)\.", re.IGNORECASE)


def render(page: Page) -> str:
    """The verdict first; long tables folded."""
    parts = [
        f"## {escaped(page.title)}",
        f"{_MARKS[page.verdict.tone]}**{escaped(page.verdict.text).strip()}**",
    ]
    warnings = [f"> {_MARKS[note.tone]}{escaped(note.text)}" for note in page.warnings]
    parts += _within(warnings, _MOST_BYTES // 3)
    blocks = ("\n\n".join(_paragraphs(block)) for block in page.blocks)
    parts += _within(list(filter(None, blocks)), _MOST_BYTES - len("".join(parts).encode()))
    return "\n\n".join([*parts, f"<!-- {BLANK} -->"]) + "\n"


def _within(parts: list[str], room: int) -> list[str]:
    """As many of the first `parts` as fit, and a line about the others."""
    sizes = accumulate(len(part.encode()) + 2 for part in parts)
    kept = [part for part, size in zip(parts, sizes, strict=True) if size <= room]
    left = len(parts) - len(kept)
    if not left:
        return kept
    return [*kept, f"_{left} more left out for length; the JSON has them all._"]


def escaped(text: str) -> str:
    """`text` as Markdown that shows exactly it, and links to nothing."""
    text = _SPECIAL.sub(r"\\\g<0>", html.escape(visible(text), quote=False))
    return _LINKABLE.sub("\\g<0>\N{ZERO WIDTH SPACE}", text)


def _paragraphs(block: Block) -> Iterator[str]:
    if isinstance(block, Note):
        yield escaped(block.text)
    elif isinstance(block, Facts):
        yield "\n".join(f"- **{escaped(k)}:** {escaped(as_cell(v).text)}" for k, v in block.rows)
    elif isinstance(block, Table) and block.rows:
        shown = block.rows[: block.brief][:_MOST_ROWS]
        if shown:
            yield f"### {escaped(block.title)}"
            yield _table(block, shown, block.brief_columns)
        if len(shown) == _MOST_ROWS < len(block.rows):
            yield f"_{len(shown)} of {len(block.rows):,} rows; the JSON has them all._"
        elif len(shown) < len(block.rows):
            rows = block.rows[:_MOST_ROWS]
            count = (
                f"{len(rows)} of {len(block.rows)}" if len(rows) < len(block.rows) else len(rows)
            )
            yield f"<details><summary>{html.escape(visible(block.title))} ({count})</summary>"
            yield _table(block, rows, block.brief_columns)
            yield "</details>"


def _table(table: Table, rows: Sequence[Sequence[str | Cell]], width: int | None) -> str:
    columns = table.columns[:width]
    rule = ["---:" if is_numeric(table, index) else ":---" for index in range(len(columns))]
    lines = [map(_cell, columns), rule, *(map(_cell, row[:width]) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(given: str | Cell) -> str:
    cell = as_cell(given)
    text = cell.text if _FIGURE.fullmatch(cell.text) else escaped(cell.text)
    return f"**{text.strip()}**" if cell.tone == "bad" and text.strip() else text
