"""What sets a call apart from others: a few coarse features of its inputs and outputs.

They only have to differ for a call that is out of the ordinary, such as the one in a thousand in
which a detector fires. They are worked out for every call, so they have to be quick.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

# Further inputs and outputs are mostly caches.
MOST_TENSORS = 4
_INPUT_PEAKS, _OUTPUT_PEAKS, _OUTPUT_CLASSES = (
    [f"{kind}{index}" for index in range(MOST_TENSORS)] for kind in ("in", "out", "class")
)
# Of a larger tensor, only so many values are looked at.
_INPUT_VALUES, _OUTPUT_VALUES = 1 << 12, 1 << 22
# Scores under about a thousandth are all alike.
_LEAST_OCTAVE = -10
_MOST_ROWS, _MOST_CLASSES = 64, 4096


def traits_of(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[tuple[str, int]]:
    traits = [("size", sum([x.size for x in inputs]).bit_length())]
    for feature, x in zip(_INPUT_PEAKS, inputs):
        if x.size and x.dtype.kind in "biuf":
            traits.append((feature, _octave(_peak(x, _INPUT_VALUES))))
    for feature, classes, x in zip(_OUTPUT_PEAKS, _OUTPUT_CLASSES, outputs):
        if x is not None and x.size and x.dtype.kind in "biuf":
            peak = _peak(x, _OUTPUT_VALUES)
            traits.append((feature, _octave(peak)))
            for found in _classes(x, peak):
                traits.append((classes, found))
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
