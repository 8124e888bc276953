"""Clipping where the quantized distribution stays closest to the real one (Migacz 2017)."""

import numpy as np

from quantcli.numerics.arrays import Array, Span
from quantcli.quantize.observers.extremes import Observation

_CANDIDATES = 128


def entropy(seen: Observation) -> Span:
    """The limit on magnitudes with the least KL divergence."""
    histogram = seen.histogram
    half = len(histogram.counts) // 2
    magnitudes = np.trim_zeros(histogram.counts[half:] + histogram.counts[half - 1 :: -1], "b")
    levels = 1 << (seen.bits - (histogram.low < 0 < histogram.high))
    # With fewer than two bins to a level, quantizing would look free and clipping always win.
    if len(magnitudes) <= 2 * levels:
        return histogram.low, histogram.high
    ends = np.unique(np.linspace(2 * levels, len(magnitudes), _CANDIDATES).astype(int))[::-1]
    best = min(ends, key=lambda end: _divergence(magnitudes, end, levels))
    limit = float(best * histogram.width)
    return max(histogram.low, -limit), min(histogram.high, limit)


def _divergence(magnitudes: Array, end: int, levels: int) -> float:
    """KL(P || Q): P has the tail piled on its last bin; Q is flat within each level."""
    kept = magnitudes[:end]
    p = kept.copy()
    p[-1] += magnitudes[end:].sum()
    level, used = np.arange(end) * levels // end, p > 0
    spread = np.bincount(level, kept) / np.maximum(np.bincount(level, used), 1)
    p, q = p[used] / p.sum(), np.maximum(spread[level][used] / p.sum(), 1e-12)
    return float(p @ np.log(p / q))
