"""Choosing each activation's quantization parameters."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from quantcli.graph.activations import RANKED_HEADROOM
from quantcli.numerics.arithmetic import IntType, QParams, qparams_for
from quantcli.numerics.arrays import Span
from quantcli.numerics.statistics import Histogram
from quantcli.quantize.observers import OBSERVERS, pact
from quantcli.quantize.observers.extremes import Observation
from quantcli.quantize.plan.plan import LayerPlan, Plan, Quantizer
from quantcli.quantize.statistics.collect import Collector
from quantcli.quantize.statistics.requests import Rows, Values
from quantcli.quantize.transforms.proposal import Proposal
from quantcli.quantize.transforms.transform import Transform, transformed_matrix, transformed_rows
from quantcli.system.progress import track

_PACT_VALUES = 1 << 16
_PACT_COLUMNS = 256


@dataclass(frozen=True)
class SolvedQuantizer:
    """Quantization parameters, which like the histogram are in transformed units."""

    qparams: QParams
    transform: Transform | None
    histogram: Histogram
    # PACT's alpha, before and after learning.
    alphas: tuple[float, float] | None
    methods: tuple[str, ...]


@dataclass(frozen=True)
class _Range:
    span: Span
    histogram: Histogram
    alphas: tuple[float, float] | None = None


class Ranges:
    """Chooses ranges, and remembers each for the next plan that has the same quantizer."""

    def __init__(self, collector: Collector, seed: int) -> None:
        self._collector, self._seed = collector, seed
        self._ranges: dict[Hashable, _Range] = {}

    def solve(
        self, plan: Plan, proposals: Mapping[Quantizer, Proposal]
    ) -> dict[Quantizer, SolvedQuantizer]:
        """The same parameters for each set of tied quantizers, wide enough for all of them."""
        # A named observer has to see the transformed tensor, where `auto` takes the noise model's
        # range. A cache gets both, so that the next observer needs no pass of its own.
        self._collector.gather(
            Values.of(quantizer, found.transform)
            for quantizer, found in proposals.items()
            if found.span
            and (quantizer.format.observer.name != "auto" or self._collector.is_cached)
        )
        readers, solved, symmetric = plan.readers(), {}, plan.target.symmetric
        for tied in track(plan.ties, "Choosing ranges"):
            ranges = [
                self._range(quantizer, proposals.get(quantizer), readers[quantizer], plan)
                for quantizer in tied
            ]
            low, high = min(x.span[0] for x in ranges), max(x.span[1] for x in ranges)
            low, high = next((x.fixed for x in tied if x.fixed), (low, high))
            dtype = tied[0].format.dtype
            signed = dtype == "int8" or (dtype == "auto" and (low < 0 or symmetric))
            qparams = qparams_for(low, high, IntType(tied[0].format.bits, signed), symmetric)
            if len(tied) == 1:
                qparams = _within_clamp(qparams, tied[0].clamp, symmetric)
            for quantizer, found in zip(tied, ranges, strict=True):
                proposal = proposals.get(quantizer)
                transform = proposal.final(quantizer, qparams) if proposal else None
                methods = proposal.methods if proposal and transform else ()
                solved[quantizer] = SolvedQuantizer(
                    qparams, transform, found.histogram, found.alphas, methods
                )
        return solved

    def _range(
        self, quantizer: Quantizer, proposal: Proposal | None, layers: list[LayerPlan], plan: Plan
    ) -> _Range:
        change = proposal and (proposal.reach, proposal.span and proposal.transform.key)
        key = quantizer, change, *(planned.layer.name for planned in layers)
        if key not in self._ranges:
            self._ranges[key] = _range(
                quantizer, proposal, layers, self._collector, plan, self._seed
            )
        return self._ranges[key]


def _range(
    quantizer: Quantizer,
    proposal: Proposal | None,
    layers: list[LayerPlan],
    collector: Collector,
    plan: Plan,
    seed: int,
) -> _Range:
    options, transform = quantizer.format.observer, None
    if proposal is not None and proposal.span is not None:
        if options.name == "auto":
            return _Range(_admissible(proposal.span, quantizer), proposal.histogram(quantizer))
        transform = proposal.transform
    histogram = collector[Values.of(quantizer, transform)]
    observer = OBSERVERS[options.quanter if options.name == "pact" else options.name]
    span = observer(Observation(histogram, quantizer.format.bits, plan.target.symmetric, options))
    if options.name == "auto":
        if quantizer.demand.ranked and quantizer.format.bits == 8:
            span = span[0], max(span[1], RANKED_HEADROOM * histogram.high)
        span, needed = proposal.reach if proposal else span, quantizer.demand.needed
        span = max(span[0], quantizer.useful[0]), min(span[1], quantizer.useful[1])
        span = min(span[0], needed[0]), max(span[1], needed[1])
    span = _admissible(span, quantizer)
    if options.name != "pact":
        return _Range(span, histogram)
    readers = _pact_readers(layers, collector, transform, histogram)
    alphas = pact.learn_alpha(readers, span, (1 << quantizer.format.bits) - 1, options, seed)
    return _Range(pact.clipped_span(alphas[1], span), histogram, alphas)


def _admissible(span: Span, quantizer: Quantizer) -> Span:
    low, high = pact.clipped_span(quantizer.format.threshold or math.inf, span)
    low, high = max(low, quantizer.clamp[0]), min(high, quantizer.clamp[1])
    # A tensor that was all zero gives no hint of its size. A tiny scale would be as exact, but
    # would force a coarse weight scale on a reader with a bias.
    return (low, high) if low < high else (0.0, min(1.0, quantizer.clamp[1]))


def _within_clamp(qparams: QParams, clamp: Span, symmetric: bool) -> QParams:
    """Rounding the zero point can push a grid past a Clip, which the runtime then cannot absorb."""
    excess = max(qparams.high / clamp[1], qparams.low / clamp[0] if clamp[0] else 0)
    if symmetric or excess <= 1:
        return qparams
    return QParams(float(np.float32(qparams.scale / excess)), qparams.zero_point, qparams.type)


def _pact_readers(
    layers: list[LayerPlan], collector: Collector, transform: Transform | None, seen: Histogram
) -> list[pact.Reader]:
    readers = []
    for planned in layers:
        if planned.layer.is_plain:
            rows = transformed_rows(planned.layer, collector[Rows.of(planned)].read(), transform)
            matrix = transformed_matrix(planned.layer, transform, None)
            readers.append(pact.Reader(rows, matrix[..., :: -(-matrix.shape[2] // _PACT_COLUMNS)]))
    values, counts = seen.occupied()
    if readers or not len(values):
        return readers
    # No layer reads the tensor directly, so its own error has to serve.
    drawn = np.random.default_rng(0).choice(values, _PACT_VALUES, p=counts / counts.sum())
    return [pact.Reader(drawn.reshape(1, -1, 32), np.eye(32)[None])]
