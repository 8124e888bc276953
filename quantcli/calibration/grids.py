"""Choosing each activation's grid."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from quantcli.calibration import pact
from quantcli.calibration.anchors import anchored
from quantcli.calibration.collect import Collector
from quantcli.calibration.equalisation import Equalised
from quantcli.calibration.observers import OBSERVERS
from quantcli.calibration.observers.observation import Observation
from quantcli.calibration.operands import transformed_matrix, transformed_rows
from quantcli.calibration.plan import LayerPlan, Plan, Site, Span
from quantcli.calibration.requests import Rows, Values
from quantcli.calibration.transform import Transform
from quantcli.core.arithmetic import Grid, IntType, grid_for
from quantcli.core.progress import track
from quantcli.core.statistics import Histogram

_PACT_VALUES = 1 << 16
_PACT_COLUMNS = 256


@dataclass(frozen=True)
class SolvedSite:
    """A site's grid, which like its histogram is in transformed units."""

    grid: Grid
    transform: Transform | None
    histogram: Histogram
    # PACT's alpha, before and after learning.
    alphas: tuple[float, float] | None


@dataclass(frozen=True)
class _Range:
    span: Span
    histogram: Histogram
    alphas: tuple[float, float] | None = None


class Grids:
    """Chooses grids, and remembers each site's range for the next plan that has it."""

    def __init__(self, collector: Collector, seed: int) -> None:
        self._collector, self._seed = collector, seed
        self._ranges: dict[Hashable, _Range] = {}

    def solve(self, plan: Plan, equalised: Mapping[Site, Equalised]) -> dict[Site, SolvedSite]:
        """One grid for each set of tied sites, wide enough for all of them."""
        # A named observer has to see the transformed tensor, where `auto` takes the noise model's
        # range. A cache gets both, so that the next observer needs no pass of its own.
        self._collector.gather(
            Values.of(site, found.transform)
            for site, found in equalised.items()
            if found.span and (site.scheme.observer.name != "auto" or self._collector.is_cached)
        )
        readers, solved, symmetric = plan.readers(), {}, plan.target.symmetric
        for tied in track(plan.ties, "Choosing ranges"):
            ranges = [self._range(site, equalised.get(site), readers[site], plan) for site in tied]
            low, high = min(x.span[0] for x in ranges), max(x.span[1] for x in ranges)
            dtype = tied[0].scheme.dtype
            signed = dtype == "int8" or (dtype == "auto" and (low < 0 or symmetric))
            grid = grid_for(low, high, IntType(tied[0].scheme.bits, signed), symmetric)
            if len(tied) == 1:
                grid = _within_clamp(grid, tied[0].clamp, symmetric)
            for site, found in zip(tied, ranges, strict=True):
                transform = anchored(site, equalised[site], grid) if site in equalised else None
                solved[site] = SolvedSite(grid, transform, found.histogram, found.alphas)
        return solved

    def _range(
        self, site: Site, equalised: Equalised | None, layers: list[LayerPlan], plan: Plan
    ) -> _Range:
        change = equalised and equalised.span and (equalised.span, equalised.transform.key)
        key = site, change, *(planned.layer.name for planned in layers)
        if key not in self._ranges:
            self._ranges[key] = _range(site, equalised, layers, self._collector, plan, self._seed)
        return self._ranges[key]


def _range(
    site: Site,
    equalised: Equalised | None,
    layers: list[LayerPlan],
    collector: Collector,
    plan: Plan,
    seed: int,
) -> _Range:
    options, transform = site.scheme.observer, None
    if equalised is not None and equalised.span is not None:
        if options.name == "auto":
            return _Range(_admissible(equalised.span, site), equalised.histogram(site))
        transform = equalised.transform
    histogram = collector[Values.of(site, transform)]
    observer = OBSERVERS[options.quanter if options.name == "pact" else options.name]
    seen = Observation(histogram, site.scheme.bits, plan.target.symmetric, options)
    span = _admissible(observer(seen), site)
    if options.name != "pact":
        return _Range(span, histogram)
    readers = _pact_readers(layers, collector, transform, histogram)
    alphas = pact.learn_alpha(readers, span, (1 << site.scheme.bits) - 1, options, seed)
    return _Range(pact.clipped_span(alphas[1], span), histogram, alphas)


def _admissible(span: Span, site: Site) -> Span:
    low, high = pact.clipped_span(site.scheme.threshold or math.inf, span)
    low, high = max(low, site.clamp[0]), min(high, site.clamp[1])
    # A tensor that was all zero gives no hint of its size. A tiny scale would be as exact, but
    # would force a coarse weight scale on a reader with a bias.
    return (low, high) if low < high else (0.0, min(1.0, site.clamp[1]))


def _within_clamp(grid: Grid, clamp: Span, symmetric: bool) -> Grid:
    """Rounding the zero point can push a grid past a Clip, which the runtime then cannot absorb."""
    excess = max(grid.high / clamp[1], grid.low / clamp[0] if clamp[0] else 0)
    if symmetric or excess <= 1:
        return grid
    return Grid(float(np.float32(grid.scale / excess)), grid.zero_point, grid.type)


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
