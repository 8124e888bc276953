"""The one accumulator of signal and noise: for gates, choices, tuning and fusion's check."""

import numpy as np

from quantcli.evaluate.bootstrap import Sums
from quantcli.numerics.arithmetic import sqnr_db
from quantcli.numerics.arrays import Array
from quantcli.numerics.masks import without_masks

decibels = np.vectorize(sqnr_db, otypes=[float])


class Error:
    """How far one tensor is from its original, over any number of batches."""

    def __init__(self) -> None:
        # The power of the original, the candidate and their difference, for each sample.
        self.powers = Sums(3)
        self.largest = 0.0
        # How many values were compared, and how many of those that are not floats changed.
        self.size = self.changed = 0
        # Why the two cannot be compared.
        self.mismatch: str | None = None
        # The candidate has NaN or infinity where the original has not; the original has some.
        self.broken = self.not_finite = False

    def add(self, want: Array, got: Array, samples: int = 1) -> tuple[Array, Array, Array] | None:
        """Take in one batch. Returns both and their difference, without masks, if numeric."""
        if got.shape != want.shape:
            self.mismatch = f"its shape changed from {list(want.shape)} to {list(got.shape)}"
            return None
        if (got.dtype.kind == "U") != (want.dtype.kind == "U"):
            self.mismatch = f"its type changed from {want.dtype} to {got.dtype}"
            return None
        self.size += want.size
        if not (floats := want.dtype.kind == "f"):
            self.changed += int(np.count_nonzero(want != got))
        if want.dtype.kind == "U" or not want.size:
            return None
        work = np.result_type(want, got, np.float32)
        want, got = np.asarray(want, work), np.asarray(got, work)
        want, got = without_masks(want, got) if floats else (want, got)
        with np.errstate(all="ignore"):
            error = np.asarray(got - want)
        if not np.isfinite(largest := np.maximum(error.max(), -error.min())):
            self.broken |= bool((np.isfinite(want) & ~np.isfinite(got)).any())
            self.not_finite |= not np.isfinite(want).all()
            kept = np.isfinite(error)
            if not np.array_equal(want[~kept], got[~kept], equal_nan=True):
                self.mismatch = "it has NaN or infinity in other places"
            self.size -= int(np.count_nonzero(~kept))
            want, got, error = (np.where(kept, x, 0) for x in (want, got, error))
            largest = np.abs(error).max()
        self.largest = max(self.largest, float(largest))
        self.powers.add(powers((want, got, error), 0 if want.shape[:1] == (samples,) else None))
        return want, got, error

    @property
    def signal_and_noise(self) -> tuple[float, float]:
        signal, _, noise = self.powers.total
        return float(signal), float(noise)

    @property
    def sqnr_db(self) -> float:
        return sqnr_db(*self.signal_and_noise)


def powers(tensors: tuple[Array, Array, Array], axis: int | None) -> Array:
    """Rows of (signal, candidate, noise) power: one for each index along `axis`, or one in all."""
    columns = []
    for tensor in tensors:
        if axis is None:
            folded = tensor.reshape(1, 1, -1)
        else:
            folded = tensor.reshape(int(np.prod(tensor.shape[:axis])), tensor.shape[axis], -1)
        # einsum widens to float64 piece by piece, so no copy of a large output is made.
        columns.append(np.einsum("ijk,ijk->j", folded, folded, dtype=np.float64))
    return np.stack(columns, 1)


def cosine(signal: Array, candidate: Array, noise: Array) -> Array:
    """By the law of cosines. Equal tensors give 1, even zero ones; only one being zero gives 0."""
    lengths = 2 * np.sqrt(signal) * np.sqrt(candidate)
    with np.errstate(all="ignore"):
        value = np.where(lengths > 0, (signal + candidate - noise) / lengths, 0.0)
    return np.asarray(np.where(noise == 0, 1.0, np.clip(value, -1, 1)))
