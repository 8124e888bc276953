"""Rescaling the inputs of 4-bit layers, as in AWQ (Lin et al. 2023).

The weights of a block share a step, which the largest of them sets. Multiplying input k's weights
by s_k, and dividing the input by it, makes the step finer for that input and coarser for its
neighbours. With h_k the input's power and e_k its weights', s_k = (h_k / e_k) ^ (1/4) would be best
if a step followed the block's mean square. It follows the extremes, so weaker powers are tried too.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.numerics.statistics import ChannelStatistics
from quantcli.quantize.cost import Costs
from quantcli.quantize.methods.method import Transforming
from quantcli.quantize.plan.plan import LayerPlan, Plan, Quantizer
from quantcli.quantize.statistics.collect import Collector
from quantcli.quantize.statistics.requests import Channels
from quantcli.quantize.transforms.proposal import Proposal
from quantcli.quantize.transforms.regions import Region
from quantcli.quantize.transforms.transform import Transform

_POWERS = (0.0, 0.08, 0.14, 0.2, 0.25)
_WIDEST_RATIO = 8.0
# The expected noise has to fall by these factors: where the scales fold away, and where they
# need a Mul of their own.
_DOUBTS = (1.02, 1.1)
_BLOCK, _COLUMNS = 32, 128


class ChannelScales(Transforming):
    def statistics(self, plan: Plan) -> Iterable[Channels]:
        return _requests(plan).values()

    def transform(
        self, plan: Plan, collector: Collector, costs: Costs, earlier: Mapping[Quantizer, Proposal]
    ) -> dict[Quantizer, Proposal]:
        layers, found = plan.readers(), {}
        for quantizer, request in _requests(plan).items():
            key = quantizer, *(planned.layer.name for planned in layers[quantizer])
            if key not in self.known:
                self.known[key] = self._proposal(quantizer, collector[request], layers[quantizer])
            if self.known[key] is not None:
                found[quantizer] = self.known[key]
        return found

    def _proposal(
        self, quantizer: Quantizer, seen: ChannelStatistics, readers: list[LayerPlan]
    ) -> Proposal | None:
        if not (seen.is_usable and seen.squares.any()):
            return None
        power = seen.variance + 0.01 * np.median(seen.squares) / seen.count + 1e-30
        matrices = (planned.layer.matrix()[0] for planned in readers)
        some = [x[:, :: max(x.shape[1] // _COLUMNS, 1)].astype(float) for x in matrices]
        weights = np.hstack([x / np.sqrt((power @ np.square(x)).sum() + 1e-60) for x in some])
        ratio = power / np.maximum(np.square(weights).mean(1), 1e-60)
        scales = [
            ((ratio / np.median(ratio)) ** x).clip(1 / _WIDEST_RATIO, _WIDEST_RATIO)
            for x in _POWERS
        ]
        noises = np.array([_noise(weights, power, scale) for scale in scales])
        noises[1:] *= _DOUBTS[quantizer.nodes_to_scale > 0]
        if not (best := int(noises.argmin())):
            return None
        scale = scales[best].astype(np.float32)
        transform = Transform(scale, None, np.zeros(0, int), seen.inner_axes)
        span = float((seen.lows / scale).min()), float((seen.highs / scale).max())
        region = Region({quantizer: np.arange(len(scale))}, len(scale))
        return Proposal(transform, span, seen, region, noises[best], (self.name,), span)


def _requests(plan: Plan) -> dict[Quantizer, Channels]:
    fixed = {planned.entry for planned in plan.layers if not planned.is_adaptable}
    unquantized = (x for x in plan.quantizers if x.format.kind == "float" and x.axis == -1)
    return {x: Channels(x.tensor, -1) for x in unquantized if x not in fixed}


def _noise(weights: Array, power: Array, scale: Array) -> float:
    starts, scaled = np.arange(0, len(scale), _BLOCK), weights * scale[:, None]
    spans = np.maximum.reduceat(scaled, starts) - np.minimum.reduceat(scaled, starts)
    return float(np.square(spans).sum(1) @ np.add.reduceat(power / scale**2, starts))
