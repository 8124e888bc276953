"""Which samples are copies of each other, or frames of one clip.

Such samples prove little more than one of them does, so they count as a group and stay on one side
of every split. Each sample is reduced to a short sketch, in which distances are about those
of the inputs.
"""

import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from quantcli.data.stretches import independent_in, stretches_in
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch

_WIDTH = 128
# Beyond this many samples only exact copies are found, since all pairs are compared.
_MOST_COMPARED = 8192
# With fewer values, different samples come close by chance.
_FEWEST_VALUES = 16
# Squared distances, relative to that of a usual pair: of a near copy, of the median step from one
# frame to the next, and of a step that ends a clip. Neighbours in Fashion-MNIST are at about 0.15.
_NEAR, _FRAME, _CUT = 0.01, 0.3, 0.6
# Samples that differ by less than this share of their own spread are all one.
_STEADY = 0.02


class Sketches:
    """Takes in batches, and tells each sample's group.

    `clips` has each batch's recording, if known. Otherwise any `states` alone show the clips.
    """

    def __init__(
        self, batches: Iterable[Batch] = (), states: Sequence[str] = (), clips: Array | None = None
    ) -> None:
        self._states, self._clips, self._hashes, self.blank = states, clips, list[int](), 0
        self._stretches: list[float] = []
        self._copies: Array | None = None
        self._kinds: list[int] = []
        self._sketches: list[Array] = []
        self._memories: list[Array] = []
        # How many of the sketched samples each batch has: 1 if its samples cannot be told apart.
        self.counts: list[int] = []
        for batch in batches:
            self.add(batch)

    def add(self, batch: Batch) -> None:
        feeds = sorted(batch.feeds.items())
        rows = {k: x for k, x in feeds if x.shape[:1] == (batch.size,) and batch.size > 1}
        count = batch.size if rows else 1
        rows = {k: x.reshape(count, -1) for k, x in (rows or dict(feeds)).items() if x.size}
        self.counts.append(count)
        self._copies = None
        self._stretches += stretches_in(batch, count).tolist()
        shapes = zlib.crc32(repr([(name, x.shape[1]) for name, x in rows.items()]).encode())
        numbers = {name: _numbers(x) for name, x in rows.items()}
        for index in range(count):
            self._hashes.append(hash((shapes, *(zlib.crc32(x[index]) for x in numbers.values()))))
        floats = [
            x for name, x in rows.items() if x.dtype.kind in "fu" and name not in self._states
        ]
        if floats and sum(x.shape[1] for x in floats) >= _FEWEST_VALUES:
            self.blank += int(np.all([x.min(1) == x.max(1) for x in floats], 0).sum())
        if len(self._kinds) < _MOST_COMPARED:
            enough = sum(x.shape[1] for x in rows.values()) >= _FEWEST_VALUES
            self._kinds += [shapes if enough else -1] * count
            self._sketches.append(_sketch(list(numbers.values()), count))
            self._memories.append(
                _sketch([x for k, x in numbers.items() if k in self._states], count)
            )

    def __len__(self) -> int:
        return len(self._hashes)

    def copies(self) -> Array:
        """For each sample, the first that it is a copy of, or itself."""
        if self._copies is None:
            self._copies = self._find_copies()
        return self._copies

    def _find_copies(self) -> Array:
        _, first, which = np.unique(self._hashes, return_index=True, return_inverse=True)
        leader, kinds = first[which], np.array(self._kinds)
        sketches = np.concatenate(self._sketches)
        for kind in set(self._kinds) - {-1}:
            own = np.flatnonzero((kinds == kind) & (leader[: len(kinds)] == np.arange(len(kinds))))
            leader[own] = own[_near_copies(sketches[own])]
        return np.asarray(leader[leader])

    def groups(self) -> Array:
        """The same, with the frames of each clip joined too."""
        if self._clips is not None:
            clips = np.repeat(self._clips, self.counts)
            _, first, which = np.unique(clips, return_index=True, return_inverse=True)
            return np.asarray(first[which])
        leader = self.copies()
        kept = np.flatnonzero(leader[: len(self._kinds)] == np.arange(len(self._kinds)))
        if len(kept) < 8 or set(self._kinds) != {self._kinds[0]} or self._kinds[0] == -1:
            return leader
        x = _standardised(np.concatenate(self._memories if self._states else self._sketches)[kept])
        steps = np.square(np.diff(x, axis=0)).sum(1) / _usual(x)
        if np.median(steps) < _FRAME:
            starts = np.r_[True, steps > _CUT]
            clip = np.arange(len(leader))
            clip[kept] = kept[starts][np.cumsum(starts) - 1]
            return np.asarray(clip[leader])
        return leader

    def stretches(self) -> Array:
        """What each sample adds to its group's length. A copy adds nothing."""
        return np.where(self.copies() == np.arange(len(self)), self._stretches, 0)

    def independent(self, by_length: bool = True) -> int:
        """Without `by_length`, for a model with one answer to a sample, none counts for several."""
        stretches = self.stretches()
        new = stretches > 0
        counted = stretches if by_length else np.minimum(stretches, 1)
        return independent_in(self.groups()[new], counted[new])

    def is_single(self) -> bool:
        """Whether all are copies of one short sample."""
        return len(np.unique(self.copies())) == 1 and self.independent() == 1

    def seen_in(self, other: "Sketches") -> float:
        """The share of these samples that are copies of some of the `other`'s."""
        both, first = Sketches(), len(other._kinds)
        both._hashes = other._hashes[:first] + self._hashes[: len(self._kinds)]
        both._kinds, both._sketches = other._kinds + self._kinds, other._sketches + self._sketches
        near = float((both.copies()[first:] < first).mean())
        return max(near, float(np.isin(self._hashes, other._hashes).mean()))


def _numbers(x: Array) -> Array:
    """Ids and text become arbitrary numbers, since close ids are no more alike than others."""
    if x.dtype.kind == "O":
        x = np.vectorize(lambda text: zlib.crc32(str(text).encode(errors="replace")))(x)
    if x.dtype.kind == "i":
        x = (x.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)) / 2**24
    with np.errstate(over="ignore"):
        return np.array(x, np.float32, order="C", copy=None)


def _sketch(parts: list[Array], count: int) -> Array:
    """A count sketch (Charikar et al. 2002): values are added up in buckets, with random signs."""
    x = np.concatenate([np.zeros((count, 0), np.float32), *parts], 1).clip(-1e9, 1e9)
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % _WIDTH))).reshape(count, -1, _WIDTH)
    return np.asarray(np.einsum("nkw,kw->nw", padded, _signs(padded.shape[1])))


@lru_cache(maxsize=8)
def _signs(height: int) -> Array:
    signs = np.random.default_rng(0).integers(0, 2, (height, _WIDTH), np.int8) * 2 - 1
    signs[:1] = 1
    return np.asarray(signs, np.float32)


def _standardised(x: Array) -> Array:
    """So that one loud feature does not make all that agree on it look alike."""
    spread = x.std(0, dtype=np.float64)
    floor = np.median(spread[spread > 0]) if spread.any() else 1
    return np.asarray((x - x.mean(0, dtype=np.float64)) / np.maximum(spread, floor), np.float32)


def _usual(x: Array) -> float:
    """The median squared distance of two samples."""
    first, second = np.random.default_rng(0).integers(len(x), size=(2, 512))
    distances = np.square(x[first] - x[second]).sum(1)[first != second]
    return float(np.median(distances)) or 1.0


def _near_copies(sketches: Array) -> Array:
    leader = np.arange(len(sketches))
    if len(sketches) < 2:
        return leader
    mean, used = sketches.mean(0), sketches.any(0)
    own_spread = np.median(np.abs(mean - np.median(mean[used]))[used]) if used.any() else 0
    if not used.any() or np.quantile(sketches.std(0)[used], 0.75) < _STEADY * own_spread:
        return leader * 0
    x = _standardised(sketches)
    # Quiet samples are close to each other without being alike.
    spread = np.square(x).sum(1)
    own = np.square(sketches).sum(1) * (spread.sum() / max(np.square(sketches - mean).sum(), 1e-30))
    limits = _NEAR * np.minimum(_usual(x), 2 * own)
    for start in range(0, len(x), 512):
        stop = start + 512
        distances = spread[start:stop, None] + spread[:stop] - 2 * x[start:stop] @ x[:stop].T
        close = np.tril(distances < limits[start:stop, None], start - 1)
        for row in np.flatnonzero(close.any(1)):
            leaders = np.flatnonzero(close[row] & (leader[:stop] == np.arange(close.shape[1])))
            leader[start + row] = leaders[0] if len(leaders) else start + row
    return leader
