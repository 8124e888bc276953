"""Summaries of a stream of tensors, whose size does not depend on the length of the stream."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from quantcli.numerics.arithmetic import QParams
from quantcli.numerics.arrays import Array

BINS = 8192
FOLDS = 4
_BULK_VALUES, _TAIL_RANK = 4096, 4
# A tensor is searched for its tail in columns of this height, whose extremes are quick to find.
_COLUMN = 32
_SMALLEST_REACH = 2.0**-100


class Statistic:
    """Anything that the collector accumulates. The cache keeps it as named arrays."""

    def arrays(self) -> dict[str, Array]:
        return {name: np.asarray(value) for name, value in vars(self).items()}

    def restore(self, arrays: dict[str, Array]) -> None:
        vars(self).update({name: x if x.ndim else x.item() for name, x in arrays.items()})


@dataclass
class Histogram(Statistic):
    """Counts of the non-zero values in equal bins over [-reach, reach].

    `reach` is a power of two, so that widening it merges whole bins and loses no count.
    """

    counts: Array = field(default_factory=lambda: np.zeros(BINS))
    reach: float = _SMALLEST_REACH
    low: float = 0.0
    high: float = 0.0
    size: int = 0
    peak_sum: float = 0.0
    samples: int = 0
    batches: int = 0
    finite: bool = True

    def add(self, x: Array, within: tuple[float, float] = (-math.inf, math.inf)) -> None:
        """Count one batch, whose samples lie along axis 0, clipped to `within`."""
        if x.size == 0:
            return
        samples = len(x) if x.ndim > 1 else 1
        whole = x.size <= 2 * _BULK_VALUES
        columns = x.reshape(samples, 1 if whole else _divisor(x.size // samples), -1)
        lows, highs = (columns[:, 0],) * 2 if whole else (columns.min(1), columns.max(1))
        least, most = (np.clip(ends, *within) for ends in (lows.min(1), highs.max(1)))
        low, high = float(least.min()), float(most.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            self.finite = False
            return
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.peak_sum += float(np.maximum(most, -least).sum(dtype=np.float64))
        self.samples += samples
        self.batches += 1
        self.size += x.size
        self._widen(max(-low, high))
        flat = columns.reshape(-1)
        if whole:
            self._count(flat.clip(low, high), 1.0)
            return
        # The tail decides where to clip, so it is counted in full; a sample serves for the rest.
        # A prime stride visits every channel.
        stride = _next_prime(flat.size // _BULK_VALUES, flat.size)
        bulk = flat[self.samples % stride :: stride].clip(low, high)
        magnitudes = np.abs(bulk)
        edge = np.partition(magnitudes, -_TAIL_RANK)[-_TAIL_RANK]
        outside = (highs > (edge if high > edge else np.inf)) | (
            lows < (-edge if low < -edge else -np.inf)
        )
        sample, column = np.divmod(np.flatnonzero(outside), outside.shape[1])
        tail = columns[sample, :, column].clip(low, high)
        tail, bulk = tail[np.abs(tail) > edge], bulk[magnitudes <= edge]
        self._count(tail, 1.0)
        self._count(bulk, (flat.size - len(tail)) / len(bulk))

    def _count(self, values: Array, weight: float) -> None:
        bins = (values * np.float32(BINS / 2 / self.reach) + np.float32(BINS / 2)).astype(np.intp)
        np.add.at(self.counts, np.minimum(bins, BINS - 1, out=bins), weight)
        zeros = len(values) - np.count_nonzero(values)
        # Rounding may leave a trace of the zeros, or take a little too much.
        left = self.counts[BINS // 2] - zeros * weight
        self.counts[BINS // 2] = left if left > 1e-3 else 0

    def _widen(self, magnitude: float) -> None:
        if magnitude <= self.reach:
            return
        reach = 2.0 ** math.ceil(math.log2(magnitude))
        merged = self.counts.reshape(-1, int(min(reach / self.reach, BINS // 2))).sum(1)
        self.counts = np.pad(merged, (BINS - len(merged)) // 2)
        self.reach = reach

    @property
    def width(self) -> float:
        return 2 * self.reach / BINS

    def occupied(self) -> tuple[Array, Array]:
        """The centre and count of each bin that is not empty."""
        bins = np.flatnonzero(self.counts)
        centres = (bins + 0.5) * self.width - self.reach
        return np.clip(centres, self.low, self.high), self.counts[bins]

    def errors(self, qparams: QParams) -> tuple[float, float, float]:
        """Signal power, noise power and the share of values clipped, on `grid`."""
        values, counts = self.occupied()
        excess = values - np.clip(values, qparams.low, qparams.high)
        clipped = np.abs(excess) > qparams.scale / 2
        noise = np.where(clipped, excess**2, np.minimum(qparams.scale**2 / 12, values**2))
        share = float(counts[clipped].sum() / max(self.size, 1))
        return float(counts @ values**2), float(counts @ noise), share


@dataclass
class Limits(Statistic):
    """The least and the most of the finite values, and how many values there were."""

    low: float = math.inf
    high: float = -math.inf
    size: int = 0
    batches: int = 0

    def add(self, x: Array) -> None:
        self.size += x.size
        self.batches += 1
        finite = np.isfinite(x)
        self.low = float(x.min(initial=self.low, where=finite))
        self.high = float(x.max(initial=self.high, where=finite))


def _divisor(size: int) -> int:
    return next(n for n in range(_COLUMN, 0, -1) if size % n == 0)


@lru_cache(maxsize=4096)
def _next_prime(start: int, coprime_to: int) -> int:
    n = max(start, 2)
    while coprime_to % n == 0 or any(n % d == 0 for d in range(2, math.isqrt(n) + 1)):
        n += 1
    return n


@dataclass
class ChannelStatistics(Statistic):
    """Each channel's extremes and first two moments, and a few of its values.

    Extremes are kept apart for a few folds of the data, which shows how well they generalise.
    """

    lows: Array = field(default_factory=lambda: np.zeros((FOLDS, 0), np.float32))
    highs: Array = field(default_factory=lambda: np.zeros((FOLDS, 0), np.float32))
    total: Array = field(default_factory=lambda: np.zeros(0))
    squares: Array = field(default_factory=lambda: np.zeros(0))
    sample: Array = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    count: int = 0
    batches: int = 0
    # How many axes follow the channel axis.
    inner_axes: int = 0

    def add(self, x: Array, axis: int, keep: int, rng: np.random.Generator, fold: int) -> None:
        """Take in a batch with channels along `axis`, and `keep` more values of each channel."""
        if x.size == 0:
            return
        channels, self.inner_axes = x.shape[axis], x.ndim - 1 - axis % x.ndim
        x = x.reshape(-1, channels, math.prod(x.shape[axis % x.ndim + 1 :]))
        if self.batches == 0:
            self.lows = np.full((FOLDS, channels), np.inf, np.float32)
            self.highs = -self.lows
            self.total, self.squares = np.zeros(channels), np.zeros(channels)
            self.sample = np.zeros((0, channels), np.float32)
        count = x.size // channels
        np.minimum(self.lows[fold], x.min((0, 2)), out=self.lows[fold])
        np.maximum(self.highs[fold], x.max((0, 2)), out=self.highs[fold])
        self.total += np.einsum("ncp->c", x)
        self.squares += np.einsum("ncp,ncp->c", x, x)
        if keep > 0:
            outer, inner = np.divmod(rng.integers(count, size=min(keep, count)), x.shape[2])
            self.sample = np.concatenate([self.sample, x[outer, :, inner]])
        self.count += count
        self.batches += 1

    @property
    def folds(self) -> Array:
        """Which of them have seen anything."""
        return np.flatnonzero(self.lows[:, 0] < np.inf)

    @property
    def is_usable(self) -> bool:
        return self.count > 0 and bool(np.isfinite(self.squares).all())

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self.squares / self.count - (self.total / self.count) ** 2, 0))
