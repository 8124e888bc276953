"""Rotating groups of channels before their quantizer, as in QuaRot (Ashkboos et al. 2024).

In a decoder's MLP, any channel can be a hundred times its usual size for a single token, so neither
a scale nor a bypass for some channels helps. A Hadamard matrix spreads each such peak over its
group, and the readers' weights undo it. That takes a small float product, which costs little in a
model that waits for its weights on every token.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from quantcli.graph.layers import Layer
from quantcli.numerics.arrays import Array
from quantcli.quantize.cost import Costs
from quantcli.quantize.methods.method import Transforming
from quantcli.quantize.plan.plan import LayerPlan, Plan, Quantizer
from quantcli.quantize.statistics.collect import Collector
from quantcli.quantize.statistics.requests import Rows, Values
from quantcli.quantize.transforms.noise import QuantizerNoise, Reader
from quantcli.quantize.transforms.proposal import Proposal, price_of
from quantcli.quantize.transforms.transform import GROUP, Transform
from quantcli.system.progress import track

_STRENGTHS, _OUTLIER_COUNTS = (0.0, 0.25, 0.5), (0, 4)
# Rotated values are about normal, so new data exceeds the extremes by little.
_MARGIN = 1.15
_DOUBT = 1.5
_LOUDEST_ROWS = 256


class Hadamard(Transforming):
    least_gain_db, is_usual = 1.0, False

    def statistics(self, plan: Plan) -> Iterable[Rows]:
        return (Rows.of(readers[0]) for _, readers in _suitable(plan))

    def transform(
        self, plan: Plan, collector: Collector, costs: Costs, earlier: Mapping[Quantizer, Proposal]
    ) -> dict[Quantizer, Proposal]:
        given = [(x, earlier[x], readers) for x, readers in _suitable(plan) if x in earlier]
        new = {
            (quantizer, plain): better
            for quantizer, plain, readers in track(given, "Rotating channels")
            if plain not in self.known
            and (better := _best(quantizer, plain, readers, collector, costs)) is not None
        }
        collector.gather(Values.of(quantizer, x) for (quantizer, _), x in new.items())
        for (quantizer, plain), transform in new.items():
            seen = collector[Values.of(quantizer, transform)]
            reach = _MARGIN * max(-seen.low, seen.high)
            kept = 2 if len(transform.outliers) else 1  # equalisation, and then outliers
            methods = (*plain.methods[:kept], self.name)
            span = -reach, reach
            self.known[plain] = replace(
                plain, transform=transform, span=span, methods=methods, observed=seen
            )
        return {quantizer: self.known.setdefault(plain, plain) for quantizer, plain, _ in given}


def _suitable(plan: Plan) -> Iterator[tuple[Quantizer, list[LayerPlan]]]:
    operated = {x for operator in plan.operators for x in operator.inputs.values()}
    for quantizer, readers in plan.readers().items():
        alone = not quantizer.at_source and quantizer not in operated
        if readers and alone and quantizer.format.kind != "float":
            layers = (planned.layer for planned in readers)
            if all(map(_ends_an_mlp, layers)):
                yield quantizer, readers


def _ends_an_mlp(layer: Layer) -> bool:
    narrows = layer.depth**2 > layer.weights
    return layer.is_dense and narrows and bool(layer.input.shape) and layer.depth % GROUP == 0


def _best(
    quantizer: Quantizer,
    plain: Proposal,
    readers: list[LayerPlan],
    collector: Collector,
    costs: Costs,
) -> Transform | None:
    """The rotation that is expected to do best, if it beats `plain`."""
    seen, rows = plain.statistics, collector[Rows.of(readers[0])].read()
    if len(rows) < 2 or not np.isfinite(rows.sum()):
        return None
    model = QuantizerNoise(quantizer, seen, list(map(Reader.of, readers)), 1, False, False)
    reach, levels = model.reach[0], (1 << quantizer.format.bits) - 1
    floor = np.maximum(reach, np.quantile(reach, 0.1) or reach.max() or 1)
    rows = rows[np.argsort(-np.abs(rows).max(1), kind="stable")[:_LOUDEST_ROWS]]
    best, least = None, plain.cost
    for strength, count in itertools.product(_STRENGTHS, _OUTLIER_COUNTS):
        outliers = np.sort(np.argsort(-reach, kind="stable")[:count])
        scale = (floor**strength).astype(np.float32)
        transform = Transform(scale, None, outliers, 0, len(readers[0].layer.input.shape or ()))
        peak = max(np.abs(transform.apply(rows)).max(), _alone(reach, transform))
        used = scale * (transform.gain > 0)
        noise = (2 * _MARGIN * peak / levels) ** 2 / 12 * (used**2 @ model.importance)
        time = costs.of_rotation(quantizer, GROUP) + sum(
            costs.of_bypass(planned, count) for planned in readers if count
        )
        if (cost := _DOUBT * noise + model.weight_noise(used) + price_of(time, costs)) < least:
            best, least = transform, cost
    return best


def _alone(reach: Array, transform: Transform) -> float:
    """What a channel's extreme comes to by itself, in case the sampled rows have missed it."""
    return float((reach * transform.gain).max()) / float(np.sqrt(GROUP))
