"""Lines of text, or a table with a column of text, tokenized when they are asked for."""

import heapq
import itertools
import json
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from quantcli.data.classes import Classes
from quantcli.data.labels import labels_in_order
from quantcli.data.piece import Piece, Reading, sample_list
from quantcli.data.table import LABEL_HEADINGS, read_table, text_lines
from quantcli.data.tokenizer import Line, Tokenizer, tokenizer_path
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import InputSpec
from quantcli.runtime.states import empty_cache
from quantcli.system.errors import DataError

JSON_LINES = (".jsonl", ".ndjson")
# What stands for the inputs of a decoder that is fed step by step.
DECODER_TEXT = (InputSpec("input_ids", np.dtype(np.int64), ("batch", "decoder_tokens")),)

_TEXT_HEADINGS = ("text", "sentence", "sentence1")
_PAIR_HEADINGS = ("text_pair", "sentence2")
# The first word that an input's name contains decides what it is fed.
_ROLES = {
    "past": "cache",
    "mask": "mask",
    "type": "types",
    "segment": "types",
    "position": "positions",
    "ids": "ids",
    "token": "ids",
}


def read_texts(root: Path, files: Sequence[Path], reading: Reading) -> list[Piece]:
    classes = Classes(reading)
    kept, count = _drawn((line for file in files for line in _lines(file, classes)), reading)
    lines = list(kept.values())
    inputs = [spec for spec in reading.inputs if not spec.optional]
    roles = {spec.name: _role(spec, len(inputs) == 1) for spec in inputs}
    lengths = [spec.shape[-1] for spec in inputs if spec.shape and roles[spec.name] == "ids"]
    fixed = next((length for length in lengths if isinstance(length, int)), None)
    path = tokenizer_path(root, reading.settings, reading.companions)
    continues = "cache" in roles.values() or reading.inputs == DECODER_TEXT
    tokenizer = Tokenizer(path, reading.settings, fixed, truncates=not continues)
    if continues:
        lines = [window for line in lines for window in tokenizer.windows(line)]
    reading.remarks.append(f"Text is tokenized by {path}, and padded on the {tokenizer.side}.")
    if not lines:
        return []

    heads = reading.companions.head_size if continues else None

    def read(rows: Array) -> dict[str, Array]:
        arrays = tokenizer.encode([lines[row] for row in rows])
        return {
            spec.name: arrays[role]
            if (role := roles[spec.name]) in arrays
            else empty_cache(spec, len(rows), heads)
            for spec in inputs
        }

    labels: Array | None = np.array([line.label for line in lines if line.label is not None])
    if continues:
        labels = None
    elif any(line.label is None for line in lines):
        labels = labels_in_order(root, count, reading)
        labels = None if labels is None else labels[list(kept)]
    shapes = {name: array.shape[1:] for name, array in read(np.arange(1)).items()}
    places = [line.place for line in lines]
    return [sample_list(str(root), places, shapes, read, labels, ragged=fixed is None)]


def _drawn(lines: Iterable[Line], reading: Reading) -> tuple[dict[int, Line], int]:
    """Up to `max_samples` lines by their place, drawn from all over; and how many there were."""
    places, rng = itertools.count(), random.Random(reading.seed)
    numbered: Iterable[tuple[Line, int]] = zip(lines, places, strict=False)
    if reading.max_samples:
        numbered = heapq.nsmallest(reading.max_samples, numbered, key=lambda _: rng.random())
    return dict(sorted((place, line) for line, place in numbered)), next(places)


def _lines(path: Path, classes: Classes) -> Iterator[Line]:
    if path.suffix.lower() in JSON_LINES:
        return _json_lines(path, classes)
    if path.suffix.lower() != ".txt":
        return _table_lines(path, classes)
    lines = enumerate(text_lines(path), 1)
    return (Line(f"{path}:{number}", text.strip()) for number, text in lines if text.strip())


def _json_lines(path: Path, classes: Classes) -> Iterator[Line]:
    for number, content in enumerate(text_lines(path), 1):
        if not content.strip():
            continue
        try:
            record = json.loads(content, strict=False)
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", "it is too deep or too long")
            raise DataError(
                f"{path}:{number}: not valid JSON ({why}). Give one object on each line."
            ) from error
        fields = record if isinstance(record, dict) else {"text": record}
        fields = {key.casefold(): value for key, value in fields.items()}
        text, pair, label = (
            next((fields[key] for key in keys if fields.get(key) is not None), None)
            for keys in (_TEXT_HEADINGS, _PAIR_HEADINGS, LABEL_HEADINGS)
        )
        if not (isinstance(text, str) and text.strip() and isinstance(pair, str | None)):
            raise DataError(
                f'{path}:{number}: there is no text. Give lines such as {{"text": "a sentence"}}.'
            )
        label = int(label) if isinstance(label, bool) else label
        yield Line(
            f"{path}:{number}",
            text.strip() if pair is None else (text.strip(), pair.strip()),
            None if label is None else classes.number(str(label), path, number),
        )


def _table_lines(path: Path, classes: Classes) -> Iterator[Line]:
    rows = read_table(path, _TEXT_HEADINGS)
    for header in rows:
        if (column := header.column(_TEXT_HEADINGS)) is not None:
            break
    else:
        raise DataError(
            f"{path} has no column headed `text`. Head one so; numbers go in a .npy or .npz file."
        )
    pair, label, line = header.column(_PAIR_HEADINGS), header.column(LABEL_HEADINGS), None
    for row in (row for row in rows if row.cells != header.cells):
        if any(row.cells[len(header.cells) :]):
            raise DataError(f"{path}:{row.line}: more cells than headings. Put the text in quotes.")
        if not row.cell(column):
            raise DataError(f"{path}:{row.line}: the text is empty. Fill it in, or remove the row.")
        text = row.cell(column) if pair is None else (row.cell(column), row.cell(pair))
        number = None if label is None else classes.number(row.cell(label), path, row.line)
        yield (line := Line(f"{path}:{row.line}", text, number))
    if line and str(line.text).casefold() == "total" and label is not None:
        raise DataError(f"{line.place}: this looks like a row of totals. Remove it.")


def _role(spec: InputSpec, sole: bool) -> str:
    role = next((role for word, role in _ROLES.items() if word in spec.name.lower()), None)
    if sole and spec.dtype.kind in "iu":
        return "ids"
    if role is None or (role == "cache" and not spec.shape):
        raise DataError(
            f"Text cannot feed the input {spec.name!r}: it gives only ids, masks, token types, "
            "positions and empty caches. Use .npz files or file.py:function."
        )
    return role
