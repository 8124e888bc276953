"""The calls of one model in a recording, each as a batch that is run as the program ran it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantcli.data.batches import Batches, plan_batches
from quantcli.data.fit import Fitted, fit
from quantcli.data.neighbours import stretch_length
from quantcli.data.piece import Piece, Rows, array_piece
from quantcli.numerics.arrays import Array
from quantcli.program.inside.spool import Stored, read_calls
from quantcli.program.manifest import Entry
from quantcli.runtime.samples import InputSpec
from quantcli.system.errors import DataError

_REMEDY = "The program may load it with options or operators of its own."


@dataclass(frozen=True)
class _Input:
    path: str
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __getitem__(self, rows: Rows) -> Array:
        values = np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=self.offset)
        return values.reshape(self.shape)


def recorded_batches(
    folder: Path, entry: Entry, inputs: Sequence[InputSpec], max_samples: int | None, seed: int
) -> Batches:
    """Calls that are too close to be independent share a clip."""
    path = folder / entry.calls_file
    try:
        _, calls = read_calls(str(path))
        if len(calls) != entry.kept:
            raise ValueError("it is cut short")
        pieces = [_piece(each) for each in calls]
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"{path} is missing or damaged. Record the program again.") from error
    places = np.array([(each.call.process, each.call.number) for each in calls])
    feeds = (piece.read(sorted(piece.shapes), ...) for piece in pieces)
    if (length := stretch_length(places, feeds)) > 1:
        _, clips = np.unique(places // (1, length), axis=0, return_inverse=True)
        pieces = [replace(x, clips=clip[None]) for x, clip in zip(pieces, clips, strict=True)]
    return plan_batches([_as_one_run(x, inputs) for x in pieces], "stored", max_samples, seed, [])


def _piece(stored: Stored) -> Piece:
    call, offset, columns = stored.call, stored.offset, {}
    for name, type_name, shape in call.inputs:
        if (dtype := np.dtype(type_name)).kind not in "biufSU" or min(shape, default=0) < 0:
            raise ValueError("it holds no plain array")
        columns[name] = _Input(stored.path, offset, dtype, tuple(shape))
        offset += math.prod(shape) * dtype.itemsize
    if offset != stored.offset + call.size:
        raise ValueError("its sizes do not add up")
    source = f"call {call.number + 1}" + (f" of process {call.process + 1}" if call.process else "")
    return replace(array_piece(source, columns), remedy=_REMEDY)


def _as_one_run(piece: Piece, inputs: Sequence[InputSpec]) -> Fitted:
    found = fit(piece, inputs, [])
    return Fitted(piece, found.inputs, "feed", row_size=max(found.samples, 1))
