"""GitHub-flavoured Markdown, for a pull request or a job summary."""

import html
import re
from collections.abc import Iterator, Sequence

from quantcli.reports.blocks import Block, Cell, Facts, Note, Table, as_cell, is_numeric, visible
from quantcli.reports.document import Page

# A comment on GitHub holds 65,536 characters.
_MOST_ROWS = 40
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
        *(f"> {_MARKS[note.tone]}{escaped(note.text)}" for note in page.warnings),
    ]
    for block in page.blocks:
        parts += _paragraphs(block)
    return "\n\n".join(parts) + "\n"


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
        shown = block.rows[: block.brief]
        if shown:
            yield f"### {escaped(block.title)}"
            yield _table(block, shown, block.brief_columns)
        if len(shown) < len(block.rows):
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
