"""Lines of text, or a table with a column of text, tokenized when they are asked for."""

import heapq
import itertools
import json
import random
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantcli.config.data import Data
from quantcli.data.labels import labels_in_order
from quantcli.data.piece import Piece, Reading, sample_list
from quantcli.data.table import LABEL_HEADINGS, MAX_TEXT_BYTES, class_number, read_table, text_lines
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import InputSpec
from quantcli.system.errors import DataError
from quantcli.system.files import read_text

TOKENIZER_FILE = "tokenizer.json"

_TRUNCATION: dict[str, Any] = {
    "max_length": 512,
    "strategy": "LongestFirst",
    "direction": "Right",
    "stride": 0,
}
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


@dataclass(frozen=True)
class _Line:
    place: str
    text: str | tuple[str, str]
    label: int | None = None


def tokenizer_path(root: Path, settings: Data) -> Path:
    return settings.text.tokenizer or (root if root.is_dir() else root.parent) / TOKENIZER_FILE


def read_texts(root: Path, files: Sequence[Path], reading: Reading) -> list[Piece]:
    kept, count = _drawn((line for file in files for line in _lines(file)), reading)
    lines = list(kept.values())
    inputs = [spec for spec in reading.inputs if not spec.optional]
    roles = {spec.name: _role(spec, len(inputs) == 1) for spec in inputs}
    lengths = [spec.shape[-1] for spec in inputs if spec.shape and roles[spec.name] == "ids"]
    fixed = next((length for length in lengths if isinstance(length, int)), None)
    tokenizer = _Tokenizer(tokenizer_path(root, reading.settings), reading.settings, fixed)
    if not lines:
        return []

    def read(rows: Array) -> dict[str, Array]:
        arrays = tokenizer.encode([lines[row] for row in rows])
        return {
            spec.name: arrays[role] if (role := roles[spec.name]) in arrays else _empty(spec, rows)
            for spec in inputs
        }

    labels: Array | None = np.array([line.label for line in lines if line.label is not None])
    if any(line.label is None for line in lines):
        labels = labels_in_order(root, count, reading)
        labels = None if labels is None else labels[list(kept)]
    shapes = {name: array.shape[1:] for name, array in read(np.arange(1)).items()}
    places = [line.place for line in lines]
    return [sample_list(str(root), places, shapes, read, labels, ragged=fixed is None)]


def _drawn(lines: Iterable[_Line], reading: Reading) -> tuple[dict[int, _Line], int]:
    """Up to `max_samples` lines by their place, drawn from all over; and how many there were."""
    places, rng = itertools.count(), random.Random(reading.seed)
    numbered: Iterable[tuple[_Line, int]] = zip(lines, places, strict=False)
    if reading.max_samples:
        numbered = heapq.nsmallest(reading.max_samples, numbered, key=lambda _: rng.random())
    return dict(sorted((place, line) for line, place in numbered)), next(places)


def _lines(path: Path) -> Iterator[_Line]:
    if path.suffix.lower() != ".txt":
        return _table_lines(path)
    lines = enumerate(text_lines(path), 1)
    return (_Line(f"{path}:{number}", text.strip()) for number, text in lines if text.strip())


def _table_lines(path: Path) -> Iterator[_Line]:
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
        number = None if label is None else class_number(path, row, label)
        yield (line := _Line(f"{path}:{row.line}", text, number))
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


def _empty(spec: InputSpec, rows: Array) -> Array:
    """A decoder's cache, before its first token."""
    dims = [dim if isinstance(dim, int) else 0 for dim in (spec.shape or ())[1:]]
    return np.zeros((len(rows), *dims), spec.dtype)


class _Tokenizer:
    """Settings are changed in the JSON, which versions 0 and 1 of the library have in common."""

    def __init__(self, path: Path, settings: Data, fixed: int | None) -> None:
        wanted = settings.text.max_length
        if fixed and wanted and wanted > fixed:
            raise DataError(
                f"data.text.max_length is {wanted}, but the model takes {fixed} tokens. Lower it."
            )
        library, content = _library(), _tokenizer_json(path)
        try:
            saved = json.loads(content)
            truncation = _TRUNCATION | (saved.get("truncation") or {})
            self._length = truncation["max_length"] = wanted or fixed or truncation["max_length"]
            loaded = library.from_str(
                json.dumps(saved | {"padding": None, "truncation": truncation})
            )
            self._compiled = hasattr(loaded, "compile")
            self._tokenizer = loaded.compile() if self._compiled else loaded
            pads = [(saved.get("padding") or {}).get("pad_id")]
        except Exception as error:  # the library raises bare Exceptions
            raise DataError(
                f"{path} is not a tokenizer ({error}). Use the {TOKENIZER_FILE} of the model."
            ) from error
        pads += [self._tokenizer.token_to_id(token) for token in ("[PAD]", "<pad>")]
        self._pad = next((pad for pad in pads if pad is not None), 0)
        self._fixed = fixed

    def encode(self, lines: Sequence[_Line]) -> dict[str, Array]:
        encoded = [self._encode(line) for line in lines]
        shape = (len(lines), self._fixed or max(len(each.ids) for each in encoded))
        ids = np.full(shape, self._pad, np.int64)
        mask, types = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for row, each in enumerate(encoded):
            used = slice(len(each.ids))
            ids[row, used], types[row, used], mask[row, used] = each.ids, each.type_ids, 1
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
        return {"ids": ids, "mask": mask, "types": types, "positions": positions}

    def _encode(self, line: _Line) -> Any:
        # macOS stores an accent apart from its letter, which most vocabularies do not.
        given = (line.text,) if isinstance(line.text, str) else line.text
        composed = tuple(unicodedata.normalize("NFC", text) for text in given)
        texts = (composed,) if self._compiled and len(composed) > 1 else composed
        try:
            encoding = self._tokenizer.encode(*texts)
        except Exception as error:
            raise DataError(f"{line.place}: the tokenizer fails ({error}). Check it.") from error
        if not 0 < len(encoding.ids) <= self._length:
            raise DataError(
                f"{line.place} gives {len(encoding.ids)} tokens, not 1 to {self._length}. "
                "Remove the line, or raise data.text.max_length."
            )
        return encoding


def _library() -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise DataError(
            "Text data needs tokenizers. Install quantcli with the extra: pip install '.[text]'."
        ) from error
    return Tokenizer


def _tokenizer_json(path: Path) -> str:
    if not path.is_file():
        raise DataError(
            f"Text needs a tokenizer, and {path} does not exist. Put the model's {TOKENIZER_FILE} "
            "beside the text, or name it as `data.text.tokenizer` in the config."
        )
    return read_text(path, MAX_TEXT_BYTES, DataError)
