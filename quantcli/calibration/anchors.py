"""Putting each channel's most common value exactly on the grid.

Padding and flat backgrounds hold a channel at one value over a wide area. Its rounding error is
then the same everywhere and does not average out, which some networks cannot bear.
"""

from dataclasses import replace

import numpy as np

from quantcli.calibration.equalisation import Equalised
from quantcli.calibration.transform import Transform
from quantcli.core.arithmetic import Grid
from quantcli.core.samples import Array

# A peak is this share of a channel's values, within this part of one step of the grid.
PEAK_SHARE, PEAK_WIDTH = 1 / 8, 1 / 2
_FEWEST_VALUES = 32
# Scales may only grow, or they would clip; and by no more than this, or they would waste codes.
MOST_GROWTH = 1.5
# A site that needs no other transform gets one if this share of its channels has a peak to move.
_WORTH_A_NODE = 0.1


def anchored(equalised: Equalised, grid: Grid) -> Transform | None:
    """The site's final transform, if it needs one."""
    transform, sample = equalised.transform, equalised.statistics.sample
    moved = np.zeros(len(transform.scale), bool)
    if equalised.alone and len(sample) >= _FEWEST_VALUES:
        transform, moved = _moved(transform, *_peaks(sample), grid)
    return transform if equalised.span is not None or moved.mean() >= _WORTH_A_NODE else None


def _peaks(sample: Array) -> tuple[Array, Array]:
    """The middle and the width of each channel's densest run of values."""
    ordered, run = np.sort(sample, axis=0), int(len(sample) * PEAK_SHARE)
    widths = ordered[run:] - ordered[:-run]
    start, channels = widths.argmin(0), np.arange(sample.shape[1])
    return ordered[start + run // 2, channels], widths[start, channels]


def _moved(transform: Transform, peak: Array, width: Array, grid: Grid) -> tuple[Transform, Array]:
    step = transform.scale * np.float32(grid.scale)
    steps = (peak - (0 if transform.shift is None else transform.shift)) / step
    inside = (steps * grid.scale > grid.low) & (steps * grid.scale < grid.high)
    moved = inside & (width < PEAK_WIDTH * step) & (transform.gain > 0)
    if transform.shift is not None:
        offset = np.where(moved, (steps - np.rint(steps)) * step, 0)
        return replace(transform, shift=transform.shift + offset), moved
    growth = np.abs(steps) / np.maximum(np.floor(np.abs(steps)), 1)
    moved &= (growth > 1) & (growth <= MOST_GROWTH)
    return replace(transform, scale=transform.scale * np.where(moved, growth, 1)), moved
