"""Telling a mask from a signal. Every sum of signal and noise over outputs starts here.

A mask, such as -1e9 on the logits of padding, would drown the error of the values that matter.
"""

import numpy as np

from quantcli.numerics.arrays import Array

# Smaller constants, such as a saturated Sigmoid's 1 or a Relu6's 6, are results.
_LEAST_MASK = 16.0
# A mask stands at least this many times as far from zero as any other value.
_GAP = 4.0
# From here on a value is a mask whatever stands beside it, and float32 keeps nothing added to it.
_SURELY_A_MASK, _ROUNDING = 1e8, 1e-3
_LEVELS, _GLANCE = 3, 4096


def without_masks(want: Array, got: Array) -> tuple[Array, Array]:
    """Both with zeros where they hold the same mask, and without a mask that was added to them."""
    for _ in range(_LEVELS):
        peak = max(-float(np.fmin.reduce(want, None)), float(np.fmax.reduce(want, None)))
        found = _without_level(want, got, peak) if peak >= _LEAST_MASK else None
        if found is None:
            break
        want, got = found
    return want, got


def _without_level(want: Array, got: Array, peak: float) -> tuple[Array, Array] | None:
    if peak >= _SURELY_A_MASK:
        huge = (want <= -_SURELY_A_MASK) | (want >= _SURELY_A_MASK**2)
        if (same := huge & np.isclose(got, want, _ROUNDING, 0)).any():
            return np.where(same, 0, want), np.where(same, 0, got)
    glance = np.abs(want.flat[:: 1 + want.size // _GLANCE])
    if ((glance > peak / _GAP) & (glance < peak / 2)).any() or peak == np.inf:
        return None
    far = np.abs(want) >= peak / 2
    rest = float(np.fmax.reduce(np.abs(want), None, where=~far, initial=0))
    if not 0 < rest <= peak / _GAP:
        return None
    values = want[far]
    if (values == values[0]).all() and (same := far & (want == got)).any():
        return np.where(same, 0, want), np.where(same, 0, got)
    level = np.sign(values[0]) * 10 ** np.rint(np.log10(peak))  # added masks are round numbers
    if np.abs(values - level).max() > min(2 * rest, abs(level) / _GAP):
        return None
    return np.where(far, want - level, want), np.where(far, got - level, got)
