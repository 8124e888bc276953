"""Channel equalisation (Nagel et al. 2019; SmoothQuant, Xiao et al. 2022; Wei et al. 2023).

Dividing channel c by s_c = range_c ^ strength lets quiet channels use more of the grid, and moves
the imbalance into the readers' weights. Each region takes the strength, and the shift, that a
noise model expects to do best.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from quantcli.calibration.collect import Collector
from quantcli.calibration.noise import Reader, SiteNoise
from quantcli.calibration.plan import UNBOUNDED, LayerPlan, Plan, Site, Span
from quantcli.calibration.regions import Region, find_regions
from quantcli.calibration.requests import Channels
from quantcli.calibration.transform import Transform
from quantcli.core.progress import track
from quantcli.core.samples import Array
from quantcli.core.statistics import FOLDS, ChannelStatistics, Histogram

_STRENGTHS = (0.35, 0.5, 0.65, 0.8, 1.0)
# A channel that barely fired may do so on new data, so ranges are floored at a quantile.
_FLOORS = (0.1, 0.5, 0.9)
_OUTLIER_COUNTS = (4, 16)
# A transform may cost a node at run time, so it has to cut the expected noise by these factors.
_SCALE_PRICE, _SHIFT_PRICE, _OUTLIER_PRICE = 1.1, 1.15, 1.3
_WIDEST_RATIO = 4096


@dataclass(frozen=True)
class Equalised:
    """A site's transform and the span that suits it. With no span, the transform does nothing."""

    transform: Transform
    span: Span | None
    statistics: ChannelStatistics
    # No other site shares the transform.
    alone: bool

    def histogram(self, site: Site) -> Histogram:
        """The transformed values, as far as the channels' samples and extremes show them."""
        seen, histogram = self.statistics, Histogram()
        rows = np.vstack([seen.sample, seen.lows.min(0), seen.highs.max(0)]).clip(*site.useful)
        histogram.add(self.transform.apply(rows.reshape(*rows.shape, *(1,) * seen.inner_axes)))
        return histogram


@dataclass(frozen=True)
class _Candidate:
    cost: float
    scale: Array
    members: list[SiteNoise]
    spans: tuple[Span, ...]


def requests(plan: Plan) -> dict[Site, Channels]:
    """The statistics of each site whose neighbours could all take a transform."""
    fixed = {x.input for x in plan.layers if not x.is_adaptable}
    fixed |= {x.output for x in plan.layers if not x.is_adaptable}
    return {
        site: Channels(site.tensor, site.axis)
        for site in plan.sites
        # A threshold is in the tensor's own units, and 16 bits leave nothing to gain.
        if site.axis is not None
        and site not in fixed
        and site.scheme.threshold is None
        and site.scheme.observer.init_value is None
        and site.scheme.bits <= 8
    }


class Equaliser:
    """Finds transforms, and remembers them for the next plan that has the same region."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._known: dict[Hashable, tuple[dict[Site, Equalised], dict[Site, Equalised]]] = {}

    def equalise(self, plan: Plan, outliers: bool) -> dict[Site, Equalised]:
        """The best transform for each site that can take one."""
        seen = {site: self._collector[request] for site, request in requests(plan).items()}
        widths = {site: len(x.total) for site, x in seen.items() if x.is_usable}
        layers = plan.readers()
        equalised: dict[Site, Equalised] = {}
        for region in track(find_regions(plan, widths), "Equalising channels"):
            key = tuple(
                (site, channels.tobytes(), *((x.layer.name, x.weights) for x in layers[site]))
                for site, channels in region.channels.items()
            )
            if key not in self._known:
                self._known[key] = _equalised(region, seen, layers, plan.target.symmetric)
            equalised |= self._known[key][outliers]
        return equalised


def _equalised(
    region: Region,
    seen: Mapping[Site, ChannelStatistics],
    layers: Mapping[Site, list[LayerPlan]],
    symmetric: bool,
) -> tuple[dict[Site, Equalised], dict[Site, Equalised]]:
    """The region's best transforms without outliers, and the best of all."""
    readers = {site: [Reader.of(x) for x in layers[site]] for site in region.channels}
    first, alone = next(iter(readers)), len(readers) == 1
    splits = alone and _can_split(first, layers[first])
    folds = min(FOLDS, *(seen[site].batches for site in readers))
    candidates: list[_Candidate] = []
    for shifted in (False, True) if alone and _can_shift(first, layers[first]) else (False,):
        members = [SiteNoise(x, seen[x], readers[x], folds, shifted, symmetric) for x in readers]
        candidates += _candidates(region, members, shifted, splits)

    def best_of(some: Iterable[_Candidate]) -> dict[Site, Equalised]:
        best = min(some, key=lambda candidate: candidate.cost)
        return {
            member.site: Equalised(
                _transform(member, best.scale[region.channels[member.site]]),
                None if best is candidates[0] else span,
                member.seen,
                alone,
            )
            for member, span in zip(best.members, best.spans, strict=True)
        }

    return best_of(x for x in candidates if x.scale.all()), best_of(candidates)


def _can_shift(site: Site, readers: list[LayerPlan]) -> bool:
    """Zero has to stay zero under a Relu, and where a Conv pads with it."""
    windows = (planned.layer.window for planned in readers)
    return site.clamp == UNBOUNDED and not any(w and w.is_padded for w in windows)


def _can_split(site: Site, readers: list[LayerPlan]) -> bool:
    return not site.at_source and all(planned.layer.is_dense for planned in readers)


def _transform(member: SiteNoise, scale: Array) -> Transform:
    shift = member.centre[0].astype(np.float32)
    return Transform(
        np.where(scale > 0, scale, 1).astype(np.float32),
        shift if shift.any() else None,
        np.flatnonzero(scale == 0),
        member.seen.inner_axes,
    )


def _candidates(
    region: Region, members: list[SiteNoise], shifted: bool, splits: bool
) -> Iterator[_Candidate]:
    """The first is to leave the scales alone."""

    def priced(scale: Array, price: float) -> _Candidate:
        found = [member.best(scale[:, region.channels[member.site]]) for member in members]
        noises, spans = zip(*found, strict=True)
        return _Candidate(price * _SHIFT_PRICE**shifted * sum(noises), scale[0], members, spans)

    reach = np.zeros((len(members[0].reach), region.size))
    for member in members:
        own = member.reach
        np.maximum.at(reach.T, region.channels[member.site], own.T / (own[0].max() or 1))
    yield priced(np.ones_like(reach), 1.0)
    if not reach[0].any():
        return
    floors = np.maximum(np.quantile(reach[0, reach[0] > 0], _FLOORS), 1 / _WIDEST_RATIO)
    counts = [0, *(n for n in _OUTLIER_COUNTS if splits and n <= region.size / 32)]
    loudest = np.argsort(-reach, kind="stable")
    for count, floor, strength in itertools.product(counts, floors, _STRENGTHS):
        scale = np.maximum(reach, floor) ** strength
        np.put_along_axis(scale, loudest[:, :count], 0, axis=1)
        yield priced(scale, _SCALE_PRICE * _OUTLIER_PRICE ** (count > 0) * 1.01**count)
