"""Clipping where rounding error and clipping error add up to the least."""

import numpy as np

from quantcli.numerics.arrays import Array, Span
from quantcli.quantize.observers.extremes import Observation

_FRACTIONS = np.geomspace(1, 1 / 128, 128)
# Rounding errors are independent and average out downstream. Clipping errors all point one way
# and fall on the values that carry most meaning, so each unit of them does more harm.
_CLIPPING_WEIGHT = 8.0
_HEADROOM = 4.0


def mse(seen: Observation) -> Span:
    return _best_span(seen, 1.0)


def cautious_mse(seen: Observation) -> Span:
    """The same, with clipping weighted above rounding. Wide grids leave room for new data."""
    if seen.bits > 8:
        return seen.histogram.low * _HEADROOM, seen.histogram.high * _HEADROOM
    return _best_span(seen, _CLIPPING_WEIGHT if seen.bits >= 8 else 1.0)


def _best_span(seen: Observation, clipping_weight: float) -> Span:
    histogram = seen.histogram
    if seen.bits > 8:  # the grid is finer than the histogram, and clipping has nothing to win
        return histogram.low, histogram.high
    values, counts = histogram.occupied()
    lows, highs = histogram.low * _FRACTIONS, histogram.high * _FRACTIONS
    below = _clipping_error(-values[::-1], counts[::-1], -lows)
    above = _clipping_error(values, counts, highs)
    lows, below = lows[:, None], below[:, None]
    mirrored = seen.symmetric and histogram.low < 0
    widths = 2 * np.maximum(highs, -lows) if mirrored else highs - lows
    steps = widths / ((1 << seen.bits) - 1)
    errors = _rounding_error(values, counts, steps) + clipping_weight * (below + above)
    low, high = np.unravel_index(np.argmin(errors), errors.shape)
    return float(lows[low, 0]), float(highs[high])


def _clipping_error(values: Array, counts: Array, limits: Array) -> Array:
    """The sum of (value - limit)^2 over the ascending `values` above each limit."""
    first = np.searchsorted(values, limits)
    n, s, ss = (np.append(np.cumsum((counts * values**k)[::-1])[::-1], 0)[first] for k in range(3))
    return np.asarray(ss - 2 * limits * s + limits**2 * n)


def _rounding_error(values: Array, counts: Array, steps: Array) -> Array:
    """step^2 / 12 a value, except that one which rounds to zero loses only itself."""
    order = np.argsort(np.abs(values))
    magnitudes, counts = np.abs(values)[order], counts[order]
    small = np.searchsorted(magnitudes, steps / 2)
    lost = np.append(0, np.cumsum(counts * magnitudes**2))[small]
    rest = counts.sum() - np.append(0, np.cumsum(counts))[small]
    return np.asarray(lost + rest * steps**2 / 12)
