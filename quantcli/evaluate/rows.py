"""Matching the rows of outputs that a TopK or NonMaxSuppression has picked."""

from collections.abc import Sequence

import numpy as np

from quantcli.model.outputs import Outputs
from quantcli.numerics.arrays import Array

# The last rows of a list are near ties with the first ones that did not make it.
_AT_THE_EDGE = 0.1
_MOST_ROWS = 4096


def matched_rows(want: Outputs, got: Outputs, names: Sequence[str]) -> tuple[Outputs, Outputs]:
    """Both, with each of `names` as the rows that the two share, in one order."""
    names = [
        k
        for k in names
        if k in got and want[k].ndim == got[k].ndim > 0 and want[k].dtype.kind != "U"
    ]
    if not names:
        return want, got
    lead = max(names, key=lambda name: want[name].ndim)
    axes = (
        max(1, want[lead].ndim - 1)
        if len(names) == 1 or want[lead].ndim > 2
        else _shared_axes(want, names)
    )
    names = [
        k for k in names if all(x[k].shape[:axes] == x[lead].shape[:axes] for x in (want, got))
    ]
    if want[lead].shape[: axes - 1] != got[lead].shape[: axes - 1]:
        return want, got
    first, second = (_table(side, names, axes) for side in (want, got))
    if first.shape[2] != second.shape[2] or max(first.shape[1], second.shape[1]) > _MOST_ROWS:
        return want, got
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        return want, got
    pairs = [_pairs(*each) for each in zip(first, second, strict=True)]

    def taken(side: Outputs, which: int) -> Outputs:
        found = dict(side)
        for name in names:
            x = side[name].reshape(len(pairs), *side[name].shape[axes - 1 :])
            found[name] = np.concatenate(
                [rows[pair[which]] for rows, pair in zip(x, pairs, strict=True)]
            )
        return found

    return taken(want, 0), taken(got, 1)


def _shared_axes(outputs: Outputs, names: Sequence[str]) -> int:
    """[samples, rows] if all have that shape, as a TopK's values and ids do; else [rows]."""
    shapes = {outputs[name].shape for name in names}
    return 2 if len(shapes) == 1 and len(shapes.pop()) == 2 else 1


def _table(outputs: Outputs, names: Sequence[str], axes: int) -> Array:
    """[samples, rows, every value of a row]."""
    shapes = [outputs[name].shape for name in names]
    samples, rows = int(np.prod(shapes[0][: axes - 1])), shapes[0][axes - 1]
    widths = [int(np.prod(shape[axes:])) for shape in shapes]
    parts = [outputs[k].reshape(samples, rows, n) for k, n in zip(names, widths, strict=True)]
    return np.concatenate(parts, 2, dtype=np.float64)


def _pairs(want: Array, got: Array) -> tuple[Array, Array]:
    from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed
    from scipy.spatial.distance import cdist

    if not len(want) or not len(got):
        return np.zeros(0, int), np.zeros(0, int)
    spread = np.maximum(want.std(0), 1e-3 * np.abs(want).max(0)) + 1e-12
    distances = cdist(want / spread, got / spread)
    first, second = linear_sum_assignment(distances)
    nearest = np.argsort(distances[first, second], kind="stable")
    kept = np.sort(nearest[: len(first) - int(_AT_THE_EDGE * len(first))])
    return first[kept], second[kept]
