"""The transform that a noise model expects to do best, out of those that a method allows."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantcli.numerics.arithmetic import QParams
from quantcli.numerics.arrays import UNBOUNDED, Array, Span
from quantcli.numerics.statistics import FOLDS, ChannelStatistics, Histogram
from quantcli.quantize.plan.plan import LayerPlan, Quantizer
from quantcli.quantize.transforms.flat import flat_row, moved_onto_grid
from quantcli.quantize.transforms.noise import QuantizerNoise, Reader
from quantcli.quantize.transforms.regions import Region
from quantcli.quantize.transforms.transform import Transform

_STRENGTHS = (0.35, 0.5, 0.65, 0.8, 1.0)
# A channel that barely fired may do so on new data, so ranges are floored at a quantile.
_FLOORS = (0.1, 0.5, 0.9)
# A transform may cost a node at run time, so it has to cut the expected noise by these factors.
_SCALE_PRICE, _SHIFT_PRICE, _OUTLIER_PRICE = 1.1, 1.15, 1.3
_WIDEST_RATIO = 4096
# A tensor that needs no other transform gets one if this share of its channels has a peak to move.
_WORTH_A_NODE = 0.1


@dataclass(frozen=True, eq=False)
class Proposal:
    """A transform and the span that suits it. With no span, the transform does nothing."""

    transform: Transform
    span: Span | None
    statistics: ChannelStatistics
    region: Region
    # The region's expected noise, times the price of the transform.
    cost: float
    methods: tuple[str, ...]

    def histogram(self, quantizer: Quantizer) -> Histogram:
        """The transformed values, as far as the channels' samples and extremes show them."""
        seen, histogram = self.statistics, Histogram()
        rows = np.vstack([seen.sample, seen.lows.min(0), seen.highs.max(0)]).clip(*quantizer.useful)
        histogram.add(self.transform.apply(rows.reshape(*rows.shape, *(1,) * seen.inner_axes)))
        return histogram

    def final(self, quantizer: Quantizer, qparams: QParams) -> Transform | None:
        """The transform, if one is needed, with the value of flat areas exactly on the grid."""
        transform, moved = self.transform, np.zeros(1, bool)
        alone = len(self.region.channels) == 1
        if alone and (flat := flat_row(self.statistics.sample)) is not None:
            transform, moved = moved_onto_grid(transform, flat, qparams, quantizer.clamp)
        return transform if self.span is not None or moved.mean() >= _WORTH_A_NODE else None


def propose(
    region: Region,
    seen: Mapping[Quantizer, ChannelStatistics],
    layers: Mapping[Quantizer, list[LayerPlan]],
    symmetric: bool,
    outlier_counts: Sequence[int],
    methods: tuple[str, ...],
) -> dict[Quantizer, Proposal]:
    """The best scales and shifts, with each of these numbers of channels taken out."""
    readers = {x: [Reader.of(planned) for planned in layers[x]] for x in region.channels}
    first, folds = next(iter(readers)), min(FOLDS, *(seen[x].batches for x in readers))
    found = []
    for shifted in (False, True)[: 1 + (len(readers) == 1 and _can_shift(first, layers[first]))]:
        members = [
            QuantizerNoise(x, seen[x], readers[x], folds, shifted, symmetric) for x in readers
        ]
        for price, scale in _scales(region, members, outlier_counts):
            best = [member.best(scale[:, region.channels[member.quantizer]]) for member in members]
            noises, spans = zip(*best, strict=True)
            found.append((price * _SHIFT_PRICE**shifted * sum(noises), scale[0], members, spans))
    cost, scale, members, spans = min(found, key=lambda candidate: candidate[0])
    idle = scale is found[0][1]
    return {
        member.quantizer: Proposal(
            _transform(member, scale[region.channels[member.quantizer]]),
            None if idle else span,
            member.seen,
            region,
            cost,
            methods,
        )
        for member, span in zip(members, spans, strict=True)
    }


def _can_shift(quantizer: Quantizer, readers: list[LayerPlan]) -> bool:
    """Zero has to stay zero under a Relu, and where a Conv pads with it."""
    windows = (planned.layer.window for planned in readers)
    return quantizer.clamp == UNBOUNDED and not any(w and w.is_padded for w in windows)


def _transform(member: QuantizerNoise, scale: Array) -> Transform:
    shift = member.centre[0].astype(np.float32)
    return Transform(
        np.where(scale > 0, scale, 1).astype(np.float32),
        shift if shift.any() else None,
        np.flatnonzero(scale == 0),
        member.seen.inner_axes,
    )


def _scales(
    region: Region, members: list[QuantizerNoise], counts: Sequence[int]
) -> list[tuple[float, Array]]:
    """Each with its price. The first leaves the scales alone, and an outlier's scale is 0."""
    reach = np.zeros((len(members[0].reach), region.size))
    for member in members:
        own = member.reach
        np.maximum.at(reach.T, region.channels[member.quantizer], own.T / (own[0].max() or 1))
    found = [(1.0, np.ones_like(reach))]
    if not reach[0].any():
        return found
    floors = np.maximum(np.quantile(reach[0, reach[0] > 0], _FLOORS), 1 / _WIDEST_RATIO)
    loudest = np.argsort(-reach, kind="stable")
    for count, floor, strength in itertools.product(counts, floors, _STRENGTHS):
        scale = np.maximum(reach, floor) ** strength
        np.put_along_axis(scale, loudest[:, :count], 0, axis=1)
        found.append((_SCALE_PRICE * _OUTLIER_PRICE ** (count > 0) * 1.01**count, scale))
    return found
