"""One pass over a table, for what every codec needs to know before it encodes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding.table import Table
from quantcli.quantize.settings import NodeSettings
from quantcli.system.errors import ModelError
from quantcli.system.progress import step

_SAMPLE_VALUES, _FEWEST_ROWS = 1 << 18, 8


@dataclass(frozen=True, eq=False)
class Survey:
    """A table and what is asked of it. Statistics are of the values after clipping."""

    height: int
    width: int
    flat: bool
    tied: bool
    integer_head: bool
    bits: int
    threshold: float | None
    block_size: int | None
    thorough: bool
    size: int
    peak: float
    """The largest magnitude."""
    quietest: float
    """The smallest of the rows' largest magnitudes, zero rows aside."""
    mean: Array
    spread: Array
    """Each column's mean and standard deviation."""
    sample: Array
    """Some rows, unclipped."""
    chunks: Callable[[], Iterator[Array]]
    """All the rows again, clipped, for a codec that needs a pass of its own."""


def survey(table: Table, settings: NodeSettings) -> Survey:
    """Read `table` once. NaN and infinity are errors."""
    peak, quietest, seen = 0.0, np.inf, 0
    sums = np.zeros((2, table.width))
    with step(f"Reading {table.name}", table.height) as advance:
        for rows in table.chunks():
            peaks = np.abs(rows).max(axis=1)
            _refuse_non_finite(table, peaks, seen)
            peak = max(peak, float(peaks.max()))
            quietest = min(quietest, float(peaks.min(where=peaks > 0, initial=np.inf)))
            wide = _clip(rows, settings.threshold).astype(np.float64)
            sums += wide.sum(axis=0), np.einsum("rc,rc->c", wide, wide)
            seen += len(rows)
            advance(len(rows))
    mean, power = sums / table.height
    peak = min(peak, settings.threshold or peak)
    return Survey(
        height=table.height,
        width=table.width,
        flat=table.flat,
        tied=bool(table.tied),
        integer_head=table.integer_head,
        bits=settings.scheme.weight_bits,
        threshold=settings.threshold,
        block_size=settings.block_size,
        thorough=settings.thorough,
        size=table.size,
        peak=peak,
        quietest=min(quietest, peak),
        mean=mean,
        spread=np.sqrt(np.maximum(power - mean**2, 0)),
        sample=table.rows(sample_ids(table, _SAMPLE_VALUES, settings.seed)),
        chunks=lambda: (_clip(rows, settings.threshold) for rows in table.chunks()),
    )


def sample_ids(table: Table, values: int, seed: int = 0) -> Array:
    """Different rows that hold about `values` in all, ascending."""
    count = max(_FEWEST_ROWS, values // table.width)
    rng = np.random.default_rng(seed)
    return np.sort(rng.choice(table.height, min(count, table.height), replace=False))


def _clip(rows: Array, threshold: float | None) -> Array:
    return rows if threshold is None else np.clip(rows, -threshold, threshold)


def _refuse_non_finite(table: Table, peaks: Array, first: int) -> None:
    if (bad := np.flatnonzero(~np.isfinite(peaks))).size:
        row = first + int(bad[0])
        place = f"near position {row * table.width}" if table.flat else f"in row {row}"
        raise ModelError(
            f"Table {table.name!r} holds NaN or infinity {place}. Repair the weights, or list "
            "the table under `exclude` if it is meant to."
        )
