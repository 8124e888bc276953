"""The noise that a quantizer is expected to cause, for a given scale on each of its channels.

It has three parts: rounding the activation, rounding the readers' weights, and clipping values
that calibration did not see. The last is measured by leaving out one fold of the data at a time.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantcli.graph.activations import RANKED_HEADROOM, Demand
from quantcli.numerics.arrays import Array
from quantcli.numerics.statistics import ChannelStatistics
from quantcli.quantize.plan.plan import LayerPlan, Quantizer

# How far the grid may reach beyond the extremes that were seen.
_MARGINS = np.array([1.0, 1.1, 1.2, 1.35, 1.5, 1.75, 2.0])
# Only a channel's one largest excess is known, and clipping does more harm than rounding.
_CLIPPING_WEIGHT = 6.0
# Error-compensated rounding leaves about this much of the weights' rounding noise.
_ROUNDING_RESIDUE = 0.4
# Of a constant channel, a shift would leave only float32's own noise to spread over the grid.
_LEAST_REACH = 1e-3
_COLUMNS = 64
# A class may rise by so many times its own spread; a much quieter channel is in other units.
_RISE = 4


@dataclass(frozen=True)
class Reader:
    """What matters of a layer's weight, for each input channel."""

    # [G, channels in a group, some columns]: the largest magnitude over the taps.
    peaks: Array
    energy: Array
    # Rounding noise for each unit of (column peak)^2 x input variance.
    coarseness: float

    @classmethod
    def of(cls, planned: LayerPlan) -> "Reader":
        layer, matrix = planned.layer, planned.layer.matrix()
        groups, _, width = matrix.shape
        some = matrix[:, :, :: max(1, width // _COLUMNS)]
        peaks = np.abs(some).reshape(groups, -1, layer.taps, some.shape[2]).max(2)
        energy = np.einsum("gkn,gkn->gk", matrix, matrix).reshape(-1, layer.taps).sum(1)
        levels = planned.weights.type.high * (0.8 if planned.weights.pair_bound else 1)
        coarseness = _ROUNDING_RESIDUE * layer.taps * width / some.shape[2] / levels**2 / 12
        return cls(peaks, energy.astype(np.float64), coarseness)

    def weight_noise(self, scale: Array, variance: Array) -> float:
        groups = len(self.peaks)
        column_peaks = (self.peaks * scale.reshape(groups, -1, 1).astype(np.float32)).max(1)
        inputs = (variance / np.where(scale > 0, scale, np.inf) ** 2).reshape(groups, -1).sum(1)
        return self.coarseness * float(np.square(column_peaks, dtype=np.float64).sum(1) @ inputs)


def _as_demanded(lows: Array, highs: Array, demand: Demand) -> tuple[Array, Array]:
    if demand.ranked:
        highs = np.maximum(
            highs, np.minimum(highs + _RISE * (highs - lows), highs.max(1, keepdims=True))
        )
    if any(demand.needed):
        return np.minimum(lows, demand.needed[0]), np.maximum(highs, demand.needed[1])
    return lows, highs


class QuantizerNoise:
    """Arrays are [views, channels]: view 0 is all the data, view k + 1 all but fold k."""

    def __init__(
        self,
        quantizer: Quantizer,
        seen: ChannelStatistics,
        readers: list[Reader],
        folds: int,
        shifted: bool,
        symmetric: bool,
    ) -> None:
        self.quantizer, self.seen, self._readers, self._symmetric = (
            quantizer,
            seen,
            readers,
            symmetric,
        )
        lows, highs = (np.clip(x[seen.folds], *quantizer.useful) for x in (seen.lows, seen.highs))
        lows, highs = _as_demanded(lows, highs, quantizer.demand)
        views = [np.arange(len(lows)) != k for k in range(-1, folds if folds > 1 else 0)]
        low = np.stack([lows[view].min(0) for view in views], dtype=float)
        high = np.stack([highs[view].max(0) for view in views], dtype=float)
        self.centre = (low + high) / 2 if shifted else np.zeros_like(low)
        least = _LEAST_REACH * np.abs(self.centre)
        self._low, self._high = (
            np.minimum(low - self.centre, -least),
            np.maximum(high - self.centre, least),
        )
        self._left_out = [x[: len(views) - 1] - self.centre[1:] for x in (lows, highs)]
        self._variance = seen.variance + 1e-30
        self._signals = [self._signal(reader.energy) for reader in readers]

    @property
    def reach(self) -> Array:
        return np.asarray(np.maximum(self._high, -self._low))

    @cached_property
    def importance(self) -> Array:
        """How much noise in each channel adds to the readers' noise over signal."""
        energies = [reader.energy for reader in self._readers] or [np.ones_like(self._variance)]
        return np.asarray(sum(x / self._signal(x) for x in energies))

    @cached_property
    def _deviations(self) -> Array:
        return np.asarray(np.square(self.seen.sample - np.median(self.seen.sample, 0)))

    def _signal(self, energy: Array) -> float:
        """A reader's output power on an ordinary row. A few huge ones would hide all noise."""
        pooled = float(self._variance @ energy) + 1e-60
        rows = self._deviations @ energy
        return float(
            np.clip(np.quantile(rows, 0.75) if len(rows) else pooled, pooled / 100, pooled)
        )

    def best(self, scale: Array) -> tuple[float, tuple[float, float]]:
        """The least noise over signal, and the span that gives it. A scale of 0 is an outlier."""
        divisor = np.where(scale > 0, scale, np.inf)
        low = (self._low / divisor).min(1, initial=0, keepdims=True)
        high = (self._high / divisor).max(1, initial=0, keepdims=True)
        if self._symmetric and low[0] < 0:
            high = np.maximum(high, -low)
            low = -high
        margins = _MARGINS if len(scale) > 1 else np.array([1.35])
        margins = margins[margins >= (RANKED_HEADROOM if self.quantizer.demand.ranked else 1)]
        step = (high[0] - low[0]) * margins / ((1 << self.quantizer.format.bits) - 1)
        noise = step**2 / 12 * (scale[0] ** 2 @ self.importance)
        if len(scale) > 1:
            above = self._left_out[1] - margins[:, None, None] * (high * scale)[1:]
            below = margins[:, None, None] * (low * scale)[1:] - self._left_out[0]
            excess = np.maximum(np.maximum(above, below), 0) ** 2 * (scale[1:] > 0)
            noise += _CLIPPING_WEIGHT * excess.sum(1) @ self.importance / self.seen.count
        margin, least = margins[noise.argmin()], float(noise.min() + self.weight_noise(scale[0]))
        return least, (float(low[0, 0] * margin), float(high[0, 0] * margin))

    def weight_noise(self, scale: Array) -> float:
        return sum(
            reader.weight_noise(scale, self._variance) / signal
            for reader, signal in zip(self._readers, self._signals, strict=True)
        )
