"""`log`: a sign and a magnitude from a geometric dictionary, as in PaddleSlim."""

from collections.abc import Iterator

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding.coding import Coding
from quantcli.quantize.embedding.survey import Survey

# The 8 magnitudes of a 4-bit code would span a single octave at the 8-bit spacing.
_STEPS_PER_OCTAVE = {8: 8, 4: 1}
_LOWEST_EXPONENT, _EXPONENTS = -150, 280  # of float32


def fit(table: Survey) -> Iterator[Coding]:
    """The code is the index i of the nearest magnitude, or i - 128 for a negative value."""
    half = 1 << (table.bits - 1)
    dictionary = _dictionary(table, half)
    borders = (dictionary[1:].astype(np.float64) + dictionary[:-1]) / 2

    def quantize(blocks: Array) -> tuple[Array, None]:
        nearest = np.searchsorted(borders, np.abs(blocks))
        return (nearest - half * (blocks < 0)).astype(np.int8), None

    magnitudes = np.pad(dictionary, (0, half - len(dictionary)))
    levels = np.concatenate([magnitudes, -magnitudes])
    width = table.width
    yield Coding("log", table.bits, width, width, quantize, table.threshold, levels=levels)


def _dictionary(table: Survey, length: int) -> Array:
    """2 ^ e for the largest distinct e = round(8 log2 |w|) / 8; the first is 0 if some w is."""
    steps = _STEPS_PER_OCTAVE[table.bits]
    seen, filled = np.zeros(_EXPONENTS * steps, bool), 0
    for rows in table.chunks():
        magnitudes = np.abs(rows[rows != 0], dtype=np.float64)
        seen[np.rint(steps * np.log2(magnitudes)).astype(np.intp) - steps * _LOWEST_EXPONENT] = True
        filled += len(magnitudes)
    entries = np.exp2(np.flatnonzero(seen) / steps + _LOWEST_EXPONENT)[-length:]
    if filled < table.size:
        entries = np.concatenate([[0.0], entries[1 - length :]])
    return np.minimum(entries, np.finfo(np.float32).max).astype(np.float32)
