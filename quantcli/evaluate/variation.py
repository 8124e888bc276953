"""Whether an output of the original changes from sample to sample at all."""

import numpy as np

from quantcli.numerics.arrays import Array

# A runtime's rounding differs by this much from one row of a batch to the next.
_ROUNDING = 1e-6


class Variation:
    def __init__(self) -> None:
        self._first: Array | None = None
        self._samples, self._varies = 0, False

    @property
    def is_constant(self) -> bool:
        return self._samples > 1 and not self._varies

    def add(self, output: Array, size: int) -> None:
        if self._varies:
            return
        for sample in output if output.shape[:1] == (size,) else [output]:
            self._samples += 1
            if self._first is None:
                self._first = np.array(sample)
            elif not _is_same(self._first, np.asarray(sample)):
                self._first, self._varies = None, True
                return


def _is_same(first: Array, other: Array) -> bool:
    if first.shape != other.shape:
        return False
    if first.dtype.kind != "f":
        return bool(np.array_equal(first, other))
    return bool(np.allclose(first, other, _ROUNDING, 0, equal_nan=True))
