"""The transform that a noise model expects to do best, out of those that a method allows."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantcli.numerics.arithmetic import QParams
from quantcli.numerics.arrays import UNBOUNDED, Array, Span
from quantcli.numerics.statistics import FOLDS, ChannelStatistics, Histogram
from quantcli.quantize.cost import Costs
from quantcli.quantize.plan.plan import LayerPlan, Quantizer
from quantcli.quantize.transforms.flat import flat_row, moved_onto_grid
from quantcli.quantize.transforms.noise import QuantizerNoise, Reader
from quantcli.quantize.transforms.regions import Region
from quantcli.quantize.transforms.transform import Transform

_STRENGTHS = (0.35, 0.5, 0.65, 0.8, 1.0)
# A channel that barely fired may do so on new data, so ranges are floored at a quantile.
_FLOORS = (0.1, 0.5, 0.9)
# The noise model is rough, so a transform has to cut the expected noise by these factors.
_SCALE_DOUBT, _SHIFT_DOUBT, _OUTLIER_DOUBT = 1.03, 1.03, 1.02
# Added nodes that take as long as an average layer have to remove this much noise over signal. A
# higher price gives faster and less accurate models; `make bench` shows both.
_PRICE_OF_TIME = 3e-5
# Where any channel may fire, the gain that calibration shows is so many times less sure.
_RANKED = 25
# A bypass also costs the runtime the fusions that follow the layer, such as BiasGelu.
_BYPASS = 3
_WIDEST_RATIO = 4096
# A tensor that needs no other transform gets a free one, if this share of its channels are flat.
_FLAT_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Proposal:
    """A transform and the span that suits it. With no span, the transform does nothing."""

    transform: Transform
    span: Span | None
    statistics: ChannelStatistics
    region: Region
    # The region's expected noise, and the price of the nodes that it adds.
    cost: float
    methods: tuple[str, ...]
    # The span that the noise model chose, with or without a transform.
    reach: Span
    # The transformed values, if a pass over the data has been spent on them.
    observed: Histogram | None = None

    def histogram(self, quantizer: Quantizer) -> Histogram:
        """The transformed values, as far as the channels' samples and extremes show them."""
        if self.observed is not None:
            return self.observed
        seen, histogram = self.statistics, Histogram()
        rows = np.vstack([seen.sample, seen.lows.min(0), seen.highs.max(0)]).clip(*quantizer.useful)
        histogram.add(self.transform.apply(rows.reshape(*rows.shape, *(1,) * seen.inner_axes)))
        return histogram

    def final(self, quantizer: Quantizer, qparams: QParams) -> Transform | None:
        """The transform, if one is needed, with the value of flat areas exactly on the grid."""
        transform, moved = self.transform, np.zeros(1, bool)
        alone = (
            len(self.region.channels) == 1 and quantizer.is_static and not transform.rotated_rank
        )
        if alone and (flat := flat_row(self.statistics.sample)) is not None:
            transform, moved = moved_onto_grid(transform, flat, qparams, quantizer.clamp)
        free = moved.mean() >= _FLAT_SHARE and not quantizer.nodes_to_scale
        return transform if self.span is not None or free else None


def propose(
    region: Region,
    seen: Mapping[Quantizer, ChannelStatistics],
    layers: Mapping[Quantizer, list[LayerPlan]],
    symmetric: bool,
    outlier_counts: Sequence[int],
    methods: tuple[str, ...],
    costs: Costs,
) -> dict[Quantizer, Proposal]:
    """The best scales and shifts, with each of these numbers of channels taken out."""
    readers = {x: [Reader.of(planned) for planned in layers[x]] for x in region.channels}
    first, folds = next(iter(readers)), min(FOLDS, *(len(seen[x].folds) for x in readers))
    folds = folds if first.is_static else 1  # a dynamic scale clips nothing
    found: list[tuple[float, Array, list[QuantizerNoise], tuple[Span, ...]]] = []
    for shifted in (False, True)[: 1 + (len(readers) == 1 and _can_shift(first, layers[first]))]:
        members = [
            QuantizerNoise(x, seen[x], readers[x], folds, shifted, symmetric) for x in readers
        ]
        for doubt, count, scale in _scales(region, members, outlier_counts):
            best = [member.best(scale[:, region.channels[member.quantizer]]) for member in members]
            noises, spans = zip(*best, strict=True)
            time = sum(_time(x, layers[x], shifted, count, costs) for x in readers) if found else 0
            price = price_of(time, costs) * (_RANKED if first.demand.ranked else 1)
            found.append(
                (doubt * _SHIFT_DOUBT**shifted * sum(noises) + price, scale, members, spans)
            )
    cost, scale, members, spans = min(found, key=lambda candidate: candidate[0])
    idle = scale is found[0][1]
    return {
        member.quantizer: Proposal(
            _transform(member, scale[0, region.channels[member.quantizer]]),
            None if idle else span,
            member.seen,
            region,
            cost,
            methods,
            span,
        )
        for member, span in zip(members, spans, strict=True)
    }


def price_of(time: float, costs: Costs) -> float:
    """The noise over signal that added nodes have to remove."""
    return _PRICE_OF_TIME * time / costs.average_layer * costs.usage.node_price


def _time(
    quantizer: Quantizer, readers: list[LayerPlan], shifted: bool, outliers: int, costs: Costs
) -> float:
    if not outliers:
        count = quantizer.nodes_to_shift if shifted else quantizer.nodes_to_scale
        return costs.of_passes(quantizer, count)
    bypasses = _BYPASS * sum(costs.of_bypass(planned, outliers) for planned in readers)
    return costs.of_passes(quantizer, 1 + shifted) + bypasses  # the bypass reads the original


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
) -> list[tuple[float, int, Array]]:
    """Each with its doubt and its count of outliers, whose scale is 0. The first scales nothing."""
    reach = np.zeros((len(members[0].reach), region.size))
    for member in members:
        own = member.reach
        np.maximum.at(reach.T, region.channels[member.quantizer], own.T / (own[0].max() or 1))
    found = [(1.0, 0, np.ones_like(reach))]
    if not reach[0].any():
        return found
    floors = np.maximum(np.quantile(reach[0, reach[0] > 0], _FLOORS), 1 / _WIDEST_RATIO)
    loudest = np.argsort(-reach, kind="stable")
    for count, floor, strength in itertools.product(counts, floors, _STRENGTHS):
        scale = np.maximum(reach, floor) ** strength
        np.put_along_axis(scale, loudest[:, :count], 0, axis=1)
        found.append((_SCALE_DOUBT * _OUTLIER_DOUBT ** (count > 0), count, scale))
    return found
