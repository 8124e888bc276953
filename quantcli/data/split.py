"""Parts of a data set. Like samples stay on one side."""

from dataclasses import replace

import numpy as np

from quantcli.data.batches import Batches, Part, samples_in
from quantcli.data.likeness import Sketches
from quantcli.data.stretches import with_longest_cut
from quantcli.numerics.arrays import Array
from quantcli.numerics.sets import connected


def without_copies(batches: Batches, sketches: Sketches) -> Batches:
    """Each sample once, as far as batches can be taken apart, and marked with its group."""
    copies = sketches.exact_copies()
    groups = with_longest_cut(sketches.groups(), sketches.stretches())
    new = copies == np.arange(len(copies))
    if (clips := batches.clips) is not None:  # a repeated frame is still part of its clip
        with_new = np.isin(clips, np.repeat(clips, sketches.counts)[new])
        firsts = np.cumsum([0, *sketches.counts[:-1]])
        kin = groups if batches.divisible else groups[firsts]
        return _taken(replace(batches, kin=kin), np.flatnonzero(with_new))
    groups = groups[copies]
    if batches.divisible and len(copies) == batches.samples:
        return _taken(replace(batches, kin=groups), np.flatnonzero(new))
    batch_of = np.repeat(np.arange(len(batches)), sketches.counts)
    links = zip(batch_of.tolist(), batch_of[groups].tolist(), strict=True)
    kin = np.zeros(len(batches), int)
    for members in connected(range(len(batches)), links):
        kin[list(members)] = members[0]
    return _taken(replace(batches, divisible=False, kin=kin), np.unique(batch_of[new]))


def split(batches: Batches, share: float, seed: int) -> tuple[Batches, Batches]:
    """`(rest, taken)`, with about `share` of the samples taken and at least one left.

    A set that came in one piece is split by sample, any other by batch; so nothing is taken from a
    lone batch that the model cannot run in parts, or from a lone short clip.
    """
    count = batches.samples if batches.divisible else len(batches)
    kin = np.arange(count) if batches.kin is None else batches.kin
    _, group, sizes = np.unique(kin, return_inverse=True, return_counts=True)
    wanted, chosen = max(round(count * share), 1) if share > 0 else 0, np.zeros(len(sizes), bool)
    for index in np.random.default_rng(seed).permutation(len(sizes))[:-1]:
        if wanted <= 0:
            break
        if sizes[index] <= max(2 * wanted, sizes.min()):
            chosen[index], wanted = True, wanted - sizes[index]
    rest, taken = (_taken(batches, np.flatnonzero(chosen[group] == side)) for side in (False, True))
    return rest, taken


def _taken(batches: Batches, indices: Array) -> Batches:
    kin = None if batches.kin is None else batches.kin[indices]
    if not (batches.divisible and batches.groups):
        return replace(batches, groups=[batches.groups[index] for index in indices], kin=kin)
    fitted, size = batches.groups[0][0].fitted, max(map(samples_in, batches.groups))
    rows = np.concatenate([part.rows for group in batches.groups for part in group])[indices]
    groups = [(Part(fitted, rows[start : start + size]),) for start in range(0, len(rows), size)]
    return replace(batches, groups=groups, kin=kin)
