"""Which samples are copies of each other, or frames of one clip.

Such samples prove little more than one of them does, so they count as a group and stay on one side
of every split. Each sample is reduced to a short sketch, in which distances are about those
of the inputs. Only an exact copy is ever left out of the data.
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import cycle

import numpy as np

from quantcli.data.stretches import independent_in, stretches_in
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch

_WIDTH = 128
# So many of each sample's values are kept as they are.
_PROBES = 256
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
        # Near copies share this hash of their ids, since ids are either equal or unlike.
        self._ids: list[int] = []
        self._sketches: list[Array] = []
        self._probes: list[Array] = []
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
        shared = {name: x.reshape(1, -1) for name, x in feeds if name not in rows and x.size}
        self._hashes += _hashes(rows | shared, count)
        floats = [
            x for name, x in rows.items() if x.dtype.kind in "fu" and name not in self._states
        ]
        if floats and sum(x.shape[1] for x in floats) >= _FEWEST_VALUES:
            self.blank += int(np.all([x.min(1) == x.max(1) for x in floats], 0).sum())
        if room := min(_MOST_COMPARED - len(self._kinds), count):
            self._add_sketches({name: x[:room] for name, x in rows.items()}, room)

    def _add_sketches(self, rows: dict[str, Array], count: int) -> None:
        shapes = zlib.crc32(repr([(name, x.shape[1]) for name, x in rows.items()]).encode())
        enough = sum(x.shape[1] for x in rows.values()) >= _FEWEST_VALUES
        self._kinds += [shapes if enough else -1] * count
        self._ids += _hashes({k: x for k, x in rows.items() if x.dtype.kind in "iO"}, count)
        numbers = {name: _numbers(x) for name, x in rows.items()}
        values = _joined(list(numbers.values()), count)
        self._sketches.append(_sketch(values))
        self._probes.append(_probes(values))
        states = [x for name, x in numbers.items() if name in self._states]
        self._memories.append(_sketch(_joined(states, count)))

    def __len__(self) -> int:
        return len(self._hashes)

    def exact_copies(self) -> Array:
        """For each sample, the first that is equal to it, which may be itself."""
        _, first, which = np.unique(self._hashes, return_index=True, return_inverse=True)
        return np.asarray(first[which])

    def copies(self) -> Array:
        """The same, with near copies too."""
        if self._copies is None:
            self._copies = self._find_copies()
        return self._copies

    def _find_copies(self) -> Array:
        leader = self.exact_copies()
        sketches, probes = np.concatenate(self._sketches), np.concatenate(self._probes)
        alike = defaultdict[tuple[int, int], list[int]](list)
        for index, (kind, ids) in enumerate(zip(self._kinds, self._ids, strict=True)):
            if kind != -1 and leader[index] == index:
                alike[kind, ids].append(index)
        for own in (np.array(each) for each in alike.values() if len(each) > 1):
            leader[own] = own[0] if _is_steady(probes[own]) else own[_near_copies(sketches[own])]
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
        both._ids, both._probes = other._ids + self._ids, other._probes + self._probes
        near = float((both.copies()[first:] < first).mean())
        return max(near, float(np.isin(self._hashes, other._hashes).mean()))


def _hashes(rows: Mapping[str, Array], count: int) -> list[int]:
    """Of each sample. An input with one row is shared by all of them."""
    digests = [hashlib.sha256() for _ in range(count)]
    for name, x in sorted(rows.items()):
        header = f"{name} {x.shape[1]} ".encode(errors="replace")
        each = [hashlib.sha256(_content(row)).digest() for row in x]
        for digest, own in zip(digests, cycle(each)):
            digest.update(header + own)
    return [int.from_bytes(digest.digest()[:8], signed=True) for digest in digests]


def _content(row: Array) -> bytes:
    return ascii(row.tolist()).encode() if row.dtype.hasobject else row.tobytes()


def _numbers(x: Array) -> Array:
    """Ids and text become arbitrary numbers, since close ids are no more alike than others."""
    if x.dtype.kind == "O":
        x = np.vectorize(lambda text: zlib.crc32(str(text).encode(errors="replace")))(x)
    if x.dtype.kind == "i":
        x = (x.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)) / 2**24
    with np.errstate(over="ignore"):
        return np.array(x, np.float32, order="C", copy=None)


def _joined(parts: list[Array], count: int) -> Array:
    return np.concatenate([np.zeros((count, 0), np.float32), *parts], 1).clip(-1e9, 1e9)


def _probes(x: Array) -> Array:
    """Values from all over each sample, and zeros where it has too few."""
    taken = x[:, :: max(-(-x.shape[1] // _PROBES), 1) | 1]  # an odd step visits every column
    return np.pad(taken, ((0, 0), (0, _PROBES - taken.shape[1])))


def _sketch(x: Array) -> Array:
    """A count sketch (Charikar et al. 2002): values are added up in buckets, with random signs."""
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % _WIDTH))).reshape(len(x), -1, _WIDTH)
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


def _is_steady(probes: Array) -> bool:
    """Whether all are one sample with a little noise. Padding, which never varies, has no say."""
    varying = probes[:, probes.min(0) < probes.max(0)]
    if varying.shape[1] < _FEWEST_VALUES:
        return False
    mean = varying.mean(0)
    own_spread = np.median(np.abs(mean - np.median(mean)))
    return bool(np.quantile(varying.std(0), 0.75) < _STEADY * own_spread)


def _near_copies(sketches: Array) -> Array:
    leader, mean = np.arange(len(sketches)), sketches.mean(0)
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
