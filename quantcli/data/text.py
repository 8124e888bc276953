"""Lines of text, or a table with a column of text, tokenized when they are asked for."""

import heapq
import itertools
import random
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from quantcli.data.classes import Classes
from quantcli.data.labels import labels_in_order
from quantcli.data.lines import lines_of
from quantcli.data.piece import Piece, Reading, sample_list
from quantcli.data.tokenizer import Line, Tokenizer, tokenizer_path
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import InputSpec
from quantcli.runtime.states import empty_cache
from quantcli.system.errors import DataError

# What stands for the inputs of a decoder that is fed step by step.
DECODER_TEXT = (InputSpec("input_ids", np.dtype(np.int64), ("batch", "decoder_tokens")),)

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
    every = (line for file in files for line in lines_of(file, classes, reading.remarks))
    kept, count = _drawn(every, reading)
    lines = list(kept.values())
    inputs = [spec for spec in reading.inputs if not spec.optional]
    roles = {spec.name: _role(spec, len(inputs) == 1) for spec in inputs}
    lengths = [spec.shape[-1] for spec in inputs if spec.shape and roles[spec.name] == "ids"]
    fixed = next((length for length in lengths if isinstance(length, int)), None)
    path = tokenizer_path(root, reading.settings, reading.companions)
    continues = "cache" in roles.values() or reading.inputs == DECODER_TEXT
    tokenizer = Tokenizer(path, reading.settings, fixed)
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

    labels = None if continues else _labels(root, kept, count, reading)
    shapes = {name: array.shape[1:] for name, array in read(np.arange(1)).items()}
    places = [line.place for line in lines]
    return [sample_list(str(root), places, shapes, read, labels, ragged=fixed is None)]


def _labels(root: Path, lines: dict[int, Line], count: int, reading: Reading) -> Array | None:
    """The lines' own, or else those of a table with a row for each of all `count` lines."""
    missing = [line for line in lines.values() if line.label is None]
    if len(missing) == len(lines):
        labels = labels_in_order(root, count, reading)
        return None if labels is None else labels[list(lines)]
    if missing:
        reading.notes.append(
            f"Accuracy leaves out {len(missing):,} of the {len(lines):,} lines, which have no "
            f"label. The first is {missing[0].place}."
        )
    return np.array([-1 if line.label is None else line.label for line in lines.values()])


def _drawn(lines: Iterable[Line], reading: Reading) -> tuple[dict[int, Line], int]:
    """Up to `max_samples` lines by their place, drawn from all over; and how many there were."""
    places, rng = itertools.count(), random.Random(reading.seed)
    numbered: Iterable[tuple[Line, int]] = zip(lines, places, strict=False)
    if reading.max_samples:
        numbered = heapq.nsmallest(reading.max_samples, numbered, key=lambda _: rng.random())
    return dict(sorted((place, line) for line, place in numbered)), next(places)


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
