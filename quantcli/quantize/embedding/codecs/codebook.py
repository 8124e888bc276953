"""`codebook`: levels learned from the table by Lloyd's algorithm, under row or block scales."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding.codecs import block, scaled
from quantcli.quantize.embedding.coding import Coding
from quantcli.quantize.embedding.survey import Survey

# Levels span the range of an int8. At 4 bits they are whole numbers, so that a tied head can
# multiply by them on an integer kernel.
_TOP = 128
_FRACTIONS = {4: 1, 8: 16}
_ROUNDS, _LLOYD_STEPS = 4, 30


@dataclass(frozen=True, eq=False)
class _Learned:
    """Ascending levels that are multiples of 1 / `fractions`.

    The borders between them then lie on a grid, and a table look-up replaces the search.
    """

    values: Array
    fractions: int
    top: float = _TOP

    @property
    def cell_centres(self) -> Array:
        return (np.arange(4 * _TOP * self.fractions) + 0.5) / (2 * self.fractions) - _TOP

    @cached_property
    def nearest(self) -> Array:
        """The index of the level that each cell of the grid is closest to."""
        return np.searchsorted((self.values[1:] + self.values[:-1]) / 2, self.cell_centres)

    def cells(self, x: Array) -> Array:
        position: Array = (x + _TOP) * (2 * self.fractions)
        return position.clip(0, 4 * _TOP * self.fractions - 1, out=position).astype(np.intp)

    def snap(self, x: Array) -> Array:
        return np.asarray(self.values[self.nearest].take(self.cells(x)))

    def codes(self, x: Array) -> Array:
        return np.asarray(self.nearest.astype(np.int8).take(self.cells(x)))


def fit(table: Survey) -> Iterator[Coding]:
    """At 4 bits, under the smallest blocks that keep to the budget, unless a head needs rows."""
    whole_rows = table.block_size is None and (table.integer_head or table.bits == 8)
    unlearned = np.zeros(1 << table.bits, np.float32)
    for standardised in scaled.column_choices(table):
        options = [
            replace(scaled.evenly("codebook", table, size, standardised), levels=unlearned)
            for size in ([table.width] if whole_rows else block.sizes(table))
        ]
        coding = next((c for c in options if scaled.within_budget(c, table)), options[-1])
        levels = _learn(coding, table)
        yield scaled.with_levels(replace(coding, levels=levels.values), levels, table)


def _learn(coding: Coding, table: Survey) -> _Learned:
    """Alternate between the best scales for the levels and the best levels for the scales."""
    blocks, _ = coding.split(table.sample)
    count, fractions = 1 << coding.bits, _FRACTIONS[coding.bits]
    even = np.linspace(-1, 1, count, endpoint=False)
    # Lloyd's algorithm moves levels slowly, so they start out denser near zero.
    levels = _rounded(_TOP * (0.72 * even + 0.28 * even**3), fractions)
    tries = scaled.stretches(coding) if table.thorough else ()
    for _ in range(_ROUNDS):
        scales = scaled.best_scales(blocks, levels, tries)
        x = scaled.divided(blocks, scales)
        weights = np.repeat(np.square(scales, dtype=np.float64), x.shape[1])
        cells, length = levels.cells(x).ravel(), len(levels.nearest)
        mass = np.bincount(cells, weights, length)
        moment = np.bincount(cells, weights * x.ravel(), length)
        for _ in range(_LLOYD_STEPS):
            levels = _centroids(levels, mass, moment)
    return levels


def _centroids(levels: _Learned, mass: Array, moment: Array) -> _Learned:
    count = len(levels.values)
    mass, moment = (np.bincount(levels.nearest, sums, count) for sums in (mass, moment))
    values = np.divide(moment, mass, out=levels.values.astype(np.float64), where=mass > 0)
    values[count // 2] = 0  # zeros stay exact
    return _rounded(values, levels.fractions)


def _rounded(values: Array, fractions: int) -> _Learned:
    on_qparams = np.clip(np.rint(values * fractions) / fractions, -_TOP, _TOP - 1)
    return _Learned(on_qparams.astype(np.float32), fractions)
