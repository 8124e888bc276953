"""How far the decoded table is from the original."""

from dataclasses import dataclass

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding.coding import Coding
from quantcli.quantize.embedding.record import ScalesRecord
from quantcli.quantize.embedding.survey import sample_ids
from quantcli.quantize.embedding.table import Table

_NEIGHBOURS, _QUERIES, _SEARCHED_ROWS, _SEARCHED_VALUES = 10, 128, 4096, 1 << 21
_MEDIAN_OF = 1 << 20


@dataclass
class Tally:
    threshold: float | None
    rows: int = 0
    signal: float = 0.0
    noise: float = 0.0
    clipped: int = 0
    worst_row: int = 0
    worst_cosine: float = 1.0

    def add(self, original: Array, decoded: Array) -> None:
        want, got = original.astype(np.float64), decoded.astype(np.float64)
        ww, wg, gg = np.vecdot(want, want), np.vecdot(want, got), np.vecdot(got, got)
        got -= want
        self.signal += float(ww.sum())
        self.noise += float(np.vecdot(got, got).sum())
        if self.threshold is not None:
            self.clipped += int(np.count_nonzero(np.abs(original) > self.threshold))
        lengths = np.sqrt(ww * gg)
        cosines = np.divide(wg, lengths, out=(ww == gg).astype(np.float64), where=lengths > 0)
        if cosines.min() < self.worst_cosine:
            self.worst_row = self.rows + int(cosines.argmin())
            self.worst_cosine = float(cosines.min())
        self.rows += len(original)


def scale_spread(coding: Coding, scales: Array | None) -> ScalesRecord | None:
    """The steps in use; None for a codec that has only a dictionary, or a table of zeros."""
    steps = coding.gain if scales is None else scales
    if steps is None or not steps.any():
        return None
    used = np.abs(steps[steps != 0])
    median = np.median(used[:: 1 + len(used) // _MEDIAN_OF].astype(np.float64))
    low, high = float(used.min()), float(used.max())
    return ScalesRecord(count=steps.size, min=low, median=float(median), max=high)


def neighbour_recall(table: Table, coding: Coding, seed: int) -> float | None:
    """The share of sampled rows' nearest neighbours that are still their nearest once decoded."""
    rows = table.rows(sample_ids(table, min(_SEARCHED_ROWS * table.width, _SEARCHED_VALUES), seed))
    rows = rows[rows.any(axis=1)]
    if table.flat or len(rows) <= 2 * _NEIGHBOURS:
        return None
    before, after = _similarities(rows), _similarities(coding.decode(coding.encode(rows)))
    found = np.argpartition(after, -_NEIGHBOURS, axis=1)[:, -_NEIGHBOURS:]
    # Judged by similarity and not by index, so that swapping two equal rows is no loss.
    needed = np.partition(before, -_NEIGHBOURS, axis=1)[:, -_NEIGHBOURS, None]
    return float(np.mean(np.take_along_axis(before, found, axis=1) >= needed))


def _similarities(rows: Array) -> Array:
    wide = rows.astype(np.float64)
    unit = wide / np.maximum(np.sqrt(np.vecdot(wide, wide)), np.finfo(np.float64).tiny)[:, None]
    queries = np.arange(0, len(rows), max(1, len(rows) // _QUERIES))
    cosines: Array = unit[queries] @ unit.T
    cosines[np.arange(len(queries)), queries] = -np.inf
    return cosines
