"""Sums over samples, with confidence intervals, in memory that does not grow with the data."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from quantcli.evaluate.record import Interval
from quantcli.numerics.arrays import Array

# Beyond this many samples, several share a slot. Resampling equal random groups of samples
# estimates the same variance as resampling the samples.
_SLOTS = 512
_RESAMPLES = 1000


class Sums:
    """A few running totals, kept apart for each sample."""

    def __init__(self, width: int) -> None:
        self._slots = np.zeros((_SLOTS, width))
        self._count = 0
        self.least = np.full(width, np.inf)

    def add(self, rows: Array) -> None:
        """Add one row for each independent sample."""
        np.add.at(self._slots, (self._count + np.arange(len(rows))) % _SLOTS, rows)
        self._count += len(rows)
        self.least = np.minimum(self.least, rows.astype(float).min(0, initial=np.inf))

    @property
    def total(self) -> Array:
        return np.asarray(self._slots.sum(0))

    def interval(self, statistic: Callable[..., Array], seed: int) -> Interval | None:
        """The 95% percentile interval (Efron) of a function of the totals."""
        used = min(self._count, _SLOTS)
        if used < 2:
            return None
        with np.errstate(all="ignore"):
            values = statistic(*(_draws(used, seed) @ self._slots[:used]).T)
        values = values[np.isfinite(values)]
        if not values.size:
            return None
        low, high = np.percentile(values, [2.5, 97.5])
        return float(low), float(high)


def widened(interval: Interval, value: float, copies: float) -> Interval:
    """The interval for samples of which each stands for `copies` that are not independent."""
    factor = max(copies, 1) ** 0.5
    return value + factor * (interval[0] - value), value + factor * (interval[1] - value)


@lru_cache(maxsize=2)
def _draws(count: int, seed: int) -> Array:
    """How often each slot is drawn, in each resample."""
    chances = np.full(count, 1 / count)
    return np.random.default_rng(seed).multinomial(count, chances, _RESAMPLES).astype(float)
