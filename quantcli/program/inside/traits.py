"""What sets a call apart from others: a few coarse features of its inputs and outputs.

They only have to differ for a call that is out of the ordinary, such as the one in a thousand in
which a detector fires. They are worked out for every call, so they have to be quick.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

# Further inputs and outputs are mostly caches.
_MOST_TENSORS = 4
# Of a larger tensor, only so many values are looked at.
_INPUT_VALUES, _OUTPUT_VALUES = 1 << 12, 1 << 20
# Scores under about a thousandth are all alike.
_LEAST_OCTAVE = -10
_MOST_ROWS, _MOST_CLASSES = 64, 4096


def traits_of(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[tuple[str, int]]:
    traits = [("size", sum(x.size for x in inputs).bit_length())]
    for index, x in enumerate(inputs[:_MOST_TENSORS]):
        if _has_numbers(x):
            traits.append((f"in{index}", _octave(_peak(x, _INPUT_VALUES))))
    for index, x in enumerate(outputs[:_MOST_TENSORS]):
        if _has_numbers(x):
            peak = _peak(x, _OUTPUT_VALUES)
            traits.append((f"out{index}", _octave(peak)))
            traits += [(f"class{index}", found) for found in _classes(x, peak)]
    return traits


def _has_numbers(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.size > 0 and x.dtype.kind in "biuf"


def _peak(x: Any, most: int) -> float:
    if x.size == 1:
        return float(x.item())
    if x.size > most:
        x = x.flat[:: x.size // most | 1]  # an odd step visits every column
    return float(x.max())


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
