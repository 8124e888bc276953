"""What sets a call apart from others: a few coarse features of its inputs and outputs.

They only have to differ for a call that is out of the ordinary, such as the one in a thousand in
which a detector fires. They are worked out for every call, so they have to be quick.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from .spool import FEATURES

# Further inputs and outputs are mostly caches.
MOST_TENSORS = 4
# The features: the inputs' size, and for each tensor its peak or its classes.
_SIZE, _INPUT_PEAKS, _OUTPUT_PEAKS, _OUTPUT_CLASSES = (n * MOST_TENSORS for n in range(4))
# Of a larger tensor, only so many values are looked at.
_INPUT_VALUES, _OUTPUT_VALUES = 1 << 12, 1 << 22
# Scores under about a thousandth are all alike.
_LEAST_OCTAVE = -10
_MOST_ROWS, _MOST_CLASSES = 64, 4096


def traits_of(inputs: Iterable[Any], size: int, outputs: Sequence[Any]) -> list[int]:
    """Each is its value times `FEATURES`, plus its feature."""
    traits = [size.bit_length() * FEATURES + _SIZE]
    for index, x in zip(range(MOST_TENSORS), inputs):
        if x.size and x.dtype.kind in "biuf":
            traits.append(_octave(_peak(x, _INPUT_VALUES)) * FEATURES + _INPUT_PEAKS + index)
    for index, x in zip(range(MOST_TENSORS), outputs):
        if x is not None and x.size and x.dtype.kind in "biuf":
            peak = _peak(x, _OUTPUT_VALUES)
            traits.append(_octave(peak) * FEATURES + _OUTPUT_PEAKS + index)
            for found in _classes(x, peak):
                traits.append(found * FEATURES + _OUTPUT_CLASSES + index)
    return traits


def _peak(x: Any, most: int) -> float:
    if x.size > most:
        x = x.ravel()[:: x.size // most | 1]  # an odd step visits every column
    return float(x.item(x.argmax()))  # which starts sooner than `max`


def _octave(value: float) -> int:
    """Negative for a negative value, and 0 for one near zero."""
    octave = max(math.frexp(value)[1] - _LEAST_OCTAVE, 0) if value else 0
    return -octave if value < 0 else octave


def _classes(x: Any, peak: float) -> list[int]:
    """The ids that an output holds, or the best class of each row. A sure class counts apart."""
    if x.dtype.kind != "f":
        ids = x.ravel().tolist() if x.size <= _MOST_ROWS else []
        return sorted({int(each) % _MOST_CLASSES for each in ids})
    if x.ndim == 0 or not 1 < x.shape[-1] <= _MOST_CLASSES or x.size > _MOST_ROWS * x.shape[-1]:
        return []
    return sorted({2 * best + (peak > 0.5) for best in x.argmax(-1).ravel().tolist()})
