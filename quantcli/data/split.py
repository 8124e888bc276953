"""Parts of a data set, none of which reads anything."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import overload

import numpy as np

from quantcli.core.samples import Array, Batch
from quantcli.data.batches import Batches, Part, samples_in


def select(batches: Sequence[Batch], indices: Iterable[int]) -> Sequence[Batch]:
    """The batches at `indices`, in that order."""
    if isinstance(batches, Batches):
        return replace(batches, groups=[batches.groups[index] for index in indices])
    return _Selection(batches, list(indices))


def split(
    batches: Sequence[Batch], share: float, seed: int
) -> tuple[Sequence[Batch], Sequence[Batch]]:
    """`(rest, taken)`, with about `share` of the samples taken and at least one left.

    A set that came in one piece is split by sample, any other by batch; so nothing is taken from a
    lone batch that the model cannot run in parts.
    """
    rng = np.random.default_rng(seed)
    if isinstance(batches, Batches) and batches.divisible and batches.groups:
        rows = np.concatenate([part.rows for group in batches.groups for part in group])
        rest, taken = _deal(len(rows), share, rng)
        return _regrouped(batches, rows[rest]), _regrouped(batches, rows[taken])
    rest, taken = _deal(len(batches), share, rng)
    return select(batches, rest.tolist()), select(batches, taken.tolist())


def joined(first: Sequence[Batch], second: Sequence[Batch]) -> Sequence[Batch]:
    """Two parts of one data set, as one."""
    if isinstance(first, Batches) and isinstance(second, Batches):
        return replace(first, groups=[*first.groups, *second.groups])
    return [*first, *second]


def count_samples(batches: Sequence[Batch]) -> int:
    """The number of samples, without reading what `open_data` opened."""
    if isinstance(batches, Batches):
        return sum(map(samples_in, batches.groups))
    return sum(batch.size for batch in batches)


def _deal(count: int, share: float, rng: np.random.Generator) -> tuple[Array, Array]:
    taken = min(max(round(count * share), 1), max(count - 1, 0)) if share > 0 else 0
    order = rng.permutation(count)
    return np.sort(order[taken:]), np.sort(order[:taken])


def _regrouped(batches: Batches, rows: Array) -> Batches:
    fitted, size = batches.groups[0][0].fitted, max(map(samples_in, batches.groups))
    rows = np.sort(rows)
    groups = [(Part(fitted, rows[start : start + size]),) for start in range(0, len(rows), size)]
    return replace(batches, groups=groups)


class _Selection(Sequence[Batch]):
    def __init__(self, batches: Sequence[Batch], indices: list[int]) -> None:
        self._batches, self._indices = batches, indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Batch: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Batch]: ...

    def __getitem__(self, index: int | slice) -> Batch | Sequence[Batch]:
        if isinstance(index, slice):
            return _Selection(self._batches, self._indices[index])
        return self._batches[self._indices[index]]
