"""The measure that needs no task: each sample's noise, against what varies from sample to sample.

A pooled SQNR is ruled by whatever is loudest: an offset that all samples share, a loud sample, or a
loud part of an output. Here each sample and each part has a ratio of its own, and no offset counts.
"""

from collections.abc import Sequence

import numpy as np

from quantcli.evaluate.parts import Part, parts_of
from quantcli.numerics.arrays import Array

# The centre and the parts are found on the first samples, up to so many samples or values.
_MOST_SAMPLES, _MOST_VALUES = 64, 1 << 23
# With fewer samples, each lies too near their median for that to be taken off.
_FEWEST_SAMPLES = 4
# A sample counts as having at least this share of the typical sample's signal. One that is merely
# near the centre is not quiet, and neither is a single number that happens to cross zero.
_NEAR_CENTRE, _QUIETEST = 0.1, 1e-4
_FEW_VALUES = 8
# What varies by less than this share of its power is constant, but for float32's rounding.
_CONSTANT = 1e-10


def is_enough(samples: Sequence[Array]) -> bool:
    """Whether a `Yardstick` needs no more of them."""
    is_large = sum(x.size for x in samples) >= _MOST_VALUES
    return len(samples) >= (_FEWEST_SAMPLES if is_large else _MOST_SAMPLES)


class Yardstick:
    """For one output. `samples` are the original's, each with a batch axis of 1."""

    def __init__(self, samples: Sequence[Array]) -> None:
        samples = [x for x in samples[:_MOST_SAMPLES] if x.ndim == samples[0].ndim]
        self._centre = _centre(samples) if len(samples) >= _FEWEST_SAMPLES else None
        self.parts = parts_of(samples) or parts_of([self._centred(x) for x in samples]) or [Part()]
        power, variation = np.concatenate([self._powers(x) for x in samples], 1)
        self._is_constant = variation.sum(0) <= _CONSTANT * power.sum(0)
        signals = np.minimum(power, variation + self._is_constant * power)
        self._typical = np.array([np.median(x[x > 0]) if x.any() else 0 for x in signals.T])
        self._quietest = np.array([_quietest(part, samples) for part in self.parts])

    def ratios(self, want: Array, got: Array) -> Array:
        """Noise over signal as [samples, parts]. It is 1 for an output of another size."""
        if got.shape != want.shape:
            return np.ones((len(want), len(self.parts)))
        power, variation = self._powers(want)
        variation = np.where(self._is_constant, power, variation)
        signal = np.minimum(
            np.maximum(power, self._quietest * self._typical),
            np.maximum(variation, _NEAR_CENTRE * self._typical),
        )
        noise = self._by_part(got - want)
        return np.asarray(np.divide(noise, signal, out=1.0 * (noise > 0), where=signal > 0))

    def _powers(self, x: Array) -> Array:
        """About zero, and about the centre."""
        return np.array([self._by_part(x), self._by_part(self._centred(x))])

    def _by_part(self, x: Array) -> Array:
        rows = (part.of(x).reshape(len(x), -1) for part in self.parts)
        return np.stack([np.einsum("sv,sv->s", each, each, dtype=np.float64) for each in rows], 1)

    def _centred(self, x: Array) -> Array:
        centre = self._centre
        if centre is None or centre.ndim != x.ndim:
            return x
        unlike = tuple(i for i in range(1, x.ndim) if centre.shape[i] != x.shape[i])
        return np.asarray(x - (centre.mean(unlike, keepdims=True) if unlike else centre))


def _centre(samples: Sequence[Array]) -> Array:
    """The median sample, averaged along any axis whose length varies."""
    axes = range(samples[0].ndim)
    varying = tuple(axis for axis in axes if len({x.shape[axis] for x in samples}) > 1)
    return np.asarray(np.median([x.mean(varying, keepdims=True) for x in samples], 0))


def _quietest(part: Part, samples: Sequence[Array]) -> float:
    own = [part.of(x) for x in samples]
    if max(x.size for x in own) >= _FEW_VALUES:
        return _QUIETEST
    crosses_zero = min(x.min() for x in own) <= 0 <= max(x.max() for x in own)
    return _NEAR_CENTRE if crosses_zero else _QUIETEST
