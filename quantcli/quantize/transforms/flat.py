"""Putting each channel's most common value exactly on the grid.

Padding and flat backgrounds hold a channel at one value over a wide area. Its rounding error is
then the same everywhere and does not average out, which some networks cannot bear.
"""

from dataclasses import replace

import numpy as np

from quantcli.numerics.arithmetic import QParams
from quantcli.numerics.arrays import Array, Span
from quantcli.quantize.transforms.transform import Transform

# A row counts as flat if this share of all rows agree with it, to this part of their spread.
_FLAT_SHARE, _FLAT_WIDTH = 1 / 24, 1e-3
_FEWEST_ROWS = 48
# Scales may only grow, or they would clip; and by no more than this, or they would waste codes.
_MOST_GROWTH = 1.5


def flat_row(rows: Array) -> Array | None:
    """The row that flat areas repeat, if there is one."""
    if len(rows) < _FEWEST_ROWS:
        return None
    some = rows[:, :: max(1, rows.shape[1] // 256)]
    spread = some.std(0)
    weights = np.random.default_rng(0).normal(size=len(spread)) / np.where(spread, spread, np.inf)
    marks = some @ weights  # equal rows get equal marks, and others hardly ever
    order, run = np.argsort(marks), max(int(len(rows) * _FLAT_SHARE), 4)
    widths = marks[order[run:]] - marks[order[:-run]]
    start = int(widths.argmin())
    if not widths[start] < _FLAT_WIDTH * marks.std():
        return None
    return np.array(rows[order[start + run // 2]])


def moved_onto_grid(
    transform: Transform, peak: Array, qparams: QParams, clamp: Span
) -> tuple[Transform, Array]:
    """`transform`, with each channel's `peak` on a level; and the channels that moved."""
    step = transform.scale * np.float32(qparams.scale)
    steps = (peak - (0 if transform.shift is None else transform.shift)) / step
    inside = (steps * qparams.scale > qparams.low) & (steps * qparams.scale < qparams.high)
    moved = inside & (transform.gain > 0)
    if transform.shift is not None:
        offset = np.where(moved, (steps - np.rint(steps)) * step, 0)
        return replace(transform, shift=transform.shift + offset), moved
    growth = np.abs(steps) / np.maximum(np.floor(np.abs(steps)), 1)
    moved &= (growth > 1) & (growth <= _MOST_GROWTH)
    if any(0 < abs(limit) < np.inf for limit in clamp):  # a larger scale would widen the Clip
        moved &= transform.scale * growth <= 1
    return replace(transform, scale=transform.scale * np.where(moved, growth, 1)), moved
