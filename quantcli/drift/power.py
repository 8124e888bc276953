"""SQNR and cosine, both from three sums: the power of the reference, candidate and error."""

import numpy as np

from quantcli.core.arithmetic import sqnr_db
from quantcli.core.samples import Array

decibels = np.vectorize(sqnr_db, otypes=[float])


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
