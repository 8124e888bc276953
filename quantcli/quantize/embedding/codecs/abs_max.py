"""`abs_max`: one scale for the whole table, as in PaddleSlim."""

import math
from collections.abc import Iterator

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding.coding import Coding
from quantcli.quantize.embedding.survey import Survey

_PERCENTILE = 99.99
# With fewer non-zero values than this, the percentile would cut into the values, not their tail.
_SPARSE = 0.01


def fit(table: Survey) -> Iterator[Coding]:
    """q = round(127 w / S), where S is the largest magnitude left after clipping; 7 at 4 bits."""
    threshold = table.threshold
    if threshold is None and table.peak >= 1:
        threshold = _percentile(table)
    top = (1 << (table.bits - 1)) - 1
    largest = float(np.float32(min(table.peak, threshold or table.peak))) or 1.0

    def quantize(blocks: Array) -> tuple[Array, None]:
        return np.rint(blocks.astype(np.float64) * top / largest).astype(np.int8), None

    gain = np.array(largest / top, np.float32)
    yield Coding("abs_max", table.bits, table.width, table.width, quantize, threshold, gain=gain)


def _percentile(table: Survey) -> float | None:
    """numpy's percentile of |W|, from a stream of which only the largest values are kept."""
    rank = (table.size - 1) * _PERCENTILE / 100
    count = table.size - math.floor(rank)
    largest, floor, filled = np.zeros(count, np.float32), np.float32(0), 0
    for rows in table.chunks():
        filled += int(np.count_nonzero(rows))
        magnitudes = np.abs(rows)
        if (above := magnitudes[magnitudes > floor]).size:
            largest = np.partition(np.concatenate([largest, above]), -count)[-count:]
            floor = largest[0]
    if filled < _SPARSE * table.size:
        return None
    return float(np.interp(rank % 1, range(count), np.sort(largest))) or None
