"""The samples in a file of text: its lines, its JSON objects, or the rows of its table."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from quantcli.data.classes import Classes
from quantcli.data.table import LABEL_HEADINGS, read_table, text_lines
from quantcli.data.tokenizer import Chat, Line
from quantcli.system.errors import DataError

JSON_LINES = (".jsonl", ".ndjson")

_TEXT_HEADINGS = ("text", "sentence", "sentence1")
_PAIR_HEADINGS = (
    *((first, second) for first in _TEXT_HEADINGS for second in ("text_pair", "sentence2")),
    *(("query", second) for second in ("passage", "document", "text")),
    ("question", "context"),
    ("premise", "hypothesis"),
)
_HEADINGS = (*_TEXT_HEADINGS, "query", "question", "premise")


def lines_of(path: Path, classes: Classes, remarks: list[str]) -> Iterator[Line]:
    """`remarks` is told of any pairs and chats."""
    if path.suffix.lower() in JSON_LINES:
        return _json_lines(path, classes, remarks)
    if path.suffix.lower() != ".txt":
        return _table_lines(path, classes, remarks)
    lines = enumerate(text_lines(path), 1)
    return (Line(f"{path}:{number}", text.strip()) for number, text in lines if text.strip())


def _text_headings(present: Collection[str], remarks: list[str]) -> tuple[str, ...]:
    """Those of a pair, or that of a single text, or none."""
    for first, second in _PAIR_HEADINGS:
        if first in present and second in present:
            _remark(f"Each `{first}` is fed with its `{second}`, as a pair.", remarks)
            return first, second
    return next(((name,) for name in (*_TEXT_HEADINGS, "query") if name in present), ())


def _remark(text: str, remarks: list[str]) -> None:
    if text not in remarks:
        remarks.append(text)


def _json_lines(path: Path, classes: Classes, remarks: list[str]) -> Iterator[Line]:
    for number, content in enumerate(text_lines(path), 1):
        if not content.strip():
            continue
        place = f"{path}:{number}"
        try:
            record = json.loads(content, strict=False)
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", "it is too deep or too long")
            raise DataError(
                f"{place}: not valid JSON ({why}). Give one object on each line."
            ) from error
        given = record if isinstance(record, dict) else {"text": record}
        fields = {key.casefold(): value for key, value in given.items() if value is not None}
        label = next((fields[key] for key in LABEL_HEADINGS if key in fields), None)
        label = int(label) if isinstance(label, bool) else label
        yield Line(
            place,
            _chat(fields, place, remarks)
            if "messages" in fields
            else _text(fields, place, remarks),
            None if label is None else classes.number(str(label), path, number),
        )


def _text(fields: dict[str, Any], place: str, remarks: list[str]) -> str | tuple[str, str]:
    texts = [fields[key] for key in _text_headings(fields, remarks)]
    if not (texts and all(isinstance(text, str) for text in texts) and texts[0].strip()):
        raise DataError(
            f'{place}: there is no text. Give lines such as {{"text": "a sentence"}}, or with '
            "`query` and `passage`, or with `messages`."
        )
    first, *second = (text.strip() for text in texts)
    return (first, second[0]) if second else first


def _chat(fields: dict[str, Any], place: str, remarks: list[str]) -> Chat:
    messages = fields["messages"]
    is_list = isinstance(messages, list) and bool(messages)
    if not (is_list and all(isinstance(each, dict) and "role" in each for each in messages)):
        raise DataError(
            f"{place}: `messages` is no list of turns. "
            'Give one such as [{"role": "user", "content": "Hello"}].'
        )
    _remark("Lines with `messages` go through the tokenizer's chat template.", remarks)
    return Chat(messages, fields.get("tools"))


def _table_lines(path: Path, classes: Classes, remarks: list[str]) -> Iterator[Line]:
    rows = read_table(path, _HEADINGS)
    for header in rows:
        if headings := _text_headings(header.names, remarks):
            break
    else:
        raise DataError(
            f"{path} has no column headed `text`. Head one so, or two `query` and `passage`; "
            "numbers go in a .npy or .npz file."
        )
    columns = [header.names.index(heading) for heading in headings]
    label, line = header.column(LABEL_HEADINGS), None
    for row in (row for row in rows if row.cells != header.cells):
        if any(row.cells[len(header.cells) :]):
            raise DataError(f"{path}:{row.line}: more cells than headings. Put the text in quotes.")
        first, *second = map(row.cell, columns)
        if not first:
            raise DataError(f"{path}:{row.line}: the text is empty. Fill it in, or remove the row.")
        number = None if label is None else classes.number(row.cell(label), path, row.line)
        yield (line := Line(f"{path}:{row.line}", (first, second[0]) if second else first, number))
    if line is None or (label is None and len(columns) == 1):
        return
    if first.casefold() == "total" and not any(second):
        raise DataError(f"{line.place}: this looks like a row of totals. Remove it.")
