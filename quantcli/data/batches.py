"""A data set as a plan: which rows of which pieces make up each batch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import overload

import numpy as np

from quantcli.data.fit import Fitted
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch, Origin
from quantcli.system.errors import DataError

_MAX_ROWS = 32
_VALUES_IN_A_BATCH = 1 << 18
_VALUES_FOR_AN_ID = 256
"""An id costs the model as much as the row of features that it looks up."""


@dataclass(frozen=True)
class Part:
    """Some rows of one piece, in ascending order."""

    fitted: Fitted
    rows: Array

    @property
    def samples(self) -> int:
        return len(self.rows) * self.fitted.row_size


Group = tuple[Part, ...]


@dataclass(frozen=True, eq=False)
class Batches(Sequence[Batch]):
    """Reads a batch each time it is asked for one, and keeps none."""

    groups: Sequence[Group] = ()
    notes: tuple[str, ...] = ()
    divisible: bool = False
    """Whether the rows of a batch may be dealt out to other batches."""
    origin: Origin = "data"
    kin: Array | None = None
    """For each row if `divisible`, or else each batch: a number that like samples share."""
    remarks: tuple[str, ...] = ()

    @property
    def samples(self) -> int:
        return sum(map(samples_in, self.groups))

    @property
    def clips(self) -> Array | None:
        """For each batch, the recording that it is cut from, if the reader knows."""
        firsts = [(group[0].fitted.piece.clips, group[0].rows[0]) for group in self.groups]
        known = [clips[row] for clips, row in firsts if clips is not None]
        return np.array(known) if known else None

    def __add__(self, other: "Batches") -> "Batches":
        return replace(self, groups=[*self.groups, *other.groups], kin=None)

    def __len__(self) -> int:
        return len(self.groups)

    @overload
    def __getitem__(self, index: int) -> Batch: ...

    @overload
    def __getitem__(self, index: slice) -> "Batches": ...

    def __getitem__(self, index: int | slice) -> "Batch | Batches":
        if isinstance(index, slice):
            return replace(self, groups=self.groups[index], kin=None)
        return _read(self.groups[index])

    def __iter__(self) -> Iterator[Batch]:
        return map(_read, self.groups)


def samples_in(group: Group) -> int:
    return sum(part.samples for part in group)


def _read(group: Group) -> Batch:
    read = [part.fitted.read(part.rows) for part in group]
    first = group[0].fitted
    source = first.source(group[0].rows)
    sources = [
        x.fitted.source(row[None]) for x in group for row in x.rows if x.fitted.row_size == 1
    ]
    size, remedy = samples_in(group), first.piece.remedy
    lengths = [x.fitted.piece.seconds[x.rows] for x in group if x.fitted.piece.seconds is not None]
    seconds = float(np.concatenate(lengths).sum()) / size if lengths else None
    if len(group) == 1:
        return Batch(read[0][0], size, source, read[0][1], sources, remedy, seconds)
    feeds = {
        name: array if name in first.shared else np.concatenate([each[name] for each, _ in read])
        for name, array in read[0][0].items()
    }
    labels = [labels for _, labels in read if labels is not None]
    source += f" to {group[-1].fitted.source(group[-1].rows)}"
    joined = np.concatenate(labels) if labels else None
    return Batch(feeds, size, source, joined, sources, remedy, seconds)


def plan_batches(
    pieces: Sequence[Fitted], batch_size: int | str, cap: int | None, seed: int, notes: list[str]
) -> Batches:
    """Group the rows into batches that suit the model, keeping at most about `cap` samples."""
    rng = np.random.default_rng(seed)
    lone = len(pieces) == 1
    parts = [Part(fitted, np.arange(fitted.count)) for fitted in pieces if fitted.count]
    divisible = lone and pieces[0].kind == "rows" and batch_size != "stored"
    if divisible and parts and cap is not None and cap < parts[0].samples:
        # Drawn from all over the set, which may well be sorted by class.
        step = pieces[0].fixed_batch or 1
        rows = rng.permutation(parts[0].rows)[: max(cap // step, 1) * step]
        parts = [Part(pieces[0], np.sort(rows))]
    groups = list(_grouped(parts, batch_size, lone))
    groups = _completed(groups, notes)
    if cap is not None:
        groups = _capped(groups, cap, rng)
    divisible = divisible and pieces[0].fixed_batch is None
    return Batches(groups, tuple(dict.fromkeys(notes)), divisible)


def _grouped(parts: Iterable[Part], batch_size: int | str, lone: bool) -> Iterator[Group]:
    pending: Group = ()
    for part in parts:
        size, exact = _rows_in_a_batch(part.fitted, batch_size, lone)
        if pending and not (exact and _can_join(pending[0].fitted, part.fitted)):
            yield pending
            pending = ()
        rows = part.rows
        while len(rows):
            room = size - sum(len(held.rows) for held in pending)
            pending, rows = (*pending, Part(part.fitted, rows[:room])), rows[room:]
            if len(pending[-1].rows) == room or not exact:
                yield pending
                pending = ()
    if pending:
        yield pending


def _rows_in_a_batch(fitted: Fitted, batch_size: int | str, lone: bool) -> tuple[int, bool]:
    """The number, and whether it is worth joining files to reach it."""
    if fitted.fixed_batch is not None:
        if isinstance(batch_size, int) and batch_size != fitted.fixed_batch:
            raise DataError(
                f"data.batch_size is {batch_size}, but the model's batch is fixed at "
                f"{fitted.fixed_batch}. Remove the key."
            )
        return fitted.fixed_batch, True
    if fitted.kind in ("feed", "stack"):
        return 1, False
    if isinstance(batch_size, int):
        return batch_size, True
    if fitted.piece.ragged:
        return 1, False
    modest = max(1, min(_MAX_ROWS, _VALUES_IN_A_BATCH // _values_in_a_row(fitted)))
    # A file among others, or with inputs that have no batch axis, was probably saved as a batch.
    whole_set = lone and not fitted.shared
    tolerated = modest * (1 if whole_set else 8 if fitted.surely_batched else 32)
    as_stored = batch_size == "stored" and not fitted.piece.row_names
    return fitted.count if as_stored or fitted.count <= tolerated else modest, False


def _row_shapes(fitted: Fitted) -> dict[str, tuple[int, ...]]:
    names = [spec.name for spec in fitted.inputs] + ([fitted.label] if fitted.label else [])
    return {name: fitted.piece.shapes[name][fitted.kind == "rows" :] for name in names}


def _values_in_a_row(fitted: Fitted) -> int:
    shapes = _row_shapes(fitted)
    costs = [
        math.prod(shapes[spec.name]) * (_VALUES_FOR_AN_ID if spec.dtype.kind == "i" else 1)
        for spec in fitted.inputs
    ]
    return max([1, *costs])


def _can_join(a: Fitted, b: Fitted) -> bool:
    plain = not (a.shared or b.shared or a.piece.ragged or b.piece.ragged)
    return plain and _row_shapes(a) == _row_shapes(b)


def _completed(groups: list[Group], notes: list[str]) -> list[Group]:
    """Deal with the batches that are short of a model's fixed size."""
    full = [group for group in groups if group[0].fitted.fixed_batch in (None, samples_in(group))]
    if len(full) == len(groups):
        return groups
    size = next(filter(None, (group[0].fitted.fixed_batch for group in groups)))
    short = sum(map(samples_in, groups)) - sum(map(samples_in, full))
    if short < sum(map(samples_in, full)):
        notes.append(f"{short} samples were left out: they do not fill a batch of {size}.")
        return full
    notes.append(f"Samples were repeated to fill the model's fixed batch of {size}.")
    return [_filled(group, size) for group in groups]


def _filled(group: Group, size: int) -> Group:
    if len(group) == 1 and group[0].fitted.piece.row_names:
        return (Part(group[0].fitted, np.sort(np.resize(group[0].rows, size))),)
    singles = [Part(part.fitted, row[None]) for part in group for row in part.rows]
    return tuple(singles[index % len(singles)] for index in range(size))


def _capped(groups: list[Group], cap: int, rng: np.random.Generator) -> list[Group]:
    kept: dict[int, Group] = {}
    room = cap
    for index in rng.permutation(len(groups)):
        group, fitted = groups[index], groups[index][0].fitted
        if samples_in(group) > room:
            if room > 0 and fitted.surely_batched and not fitted.fixed_batch:
                group = (Part(fitted, group[0].rows[:room]),)
            elif kept:
                break
        kept[index] = group
        room -= samples_in(group)
    return [kept[index] for index in sorted(kept)]
