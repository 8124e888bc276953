"""Finding, by the clock, the regions that are faster on float kernels.

Their weights stay 8-bit in the file, and are decoded when the model is loaded. One layer changes
the time by less than a clock can show, so layers move by kind, and then in stretches of the graph.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from quantcli.evaluate.job import Job
from quantcli.evaluate.latency import measure_latency
from quantcli.evaluate.record import LatencyRecord
from quantcli.quantize.plan.plan import LayerPlan
from quantcli.quantize.search.levels import ACTIVATIONS, AT_LOAD, Levels
from quantcli.quantize.search.trials import Trials
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import Session

_STRETCHES = 6
# The gate is judged on a timing of its own, so the search goes this far past it.
_MARGIN = 0.95
_SURE_GAIN = 0.98


class SpeedSearch:
    def __init__(self, job: Job, batch: Batch, trials: Trials) -> None:
        self._job, self._batch, self._trials = job, batch, trials
        self._original = Session(job.source.model, job.runtime)

    def run(self, given: Levels, limit: float) -> tuple[Levels, float]:
        """`given` with the regions that gain, and the result's time over the original's."""
        movable = [
            planned
            for planned in self._trials.plan.layers
            if planned.weights.type.bits == 8
            and not (planned.at_load or planned.weights.block_size)
            and given.get(planned.layer.name, ACTIVATIONS) == ACTIVATIONS
        ]
        moved, best = frozenset[str](), self._session(given)
        ratio, tried = self._timed(self._original, best).ratio, {moved}
        for region in _regions(movable):
            if ratio <= _MARGIN * limit or not self._trials.has_time():
                break
            trial = moved - region if region <= moved else moved | region
            if trial in tried or not self._keeps_integer_share({*trial, *given}):
                continue
            tried.add(trial)
            session = self._session(_with(given, trial))
            timing = self._timed(best, session)
            if timing.ratio < _SURE_GAIN or (timing.spread and timing.spread[1] < 1):
                moved, best = trial, session
                ratio = self._timed(self._original, best).ratio
        return _with(given, moved), ratio

    def _session(self, levels: Levels) -> Session:
        self._trials.count += 1
        return Session(self._trials.build(levels), self._job.runtime)

    def _timed(self, first: Session, second: Session) -> LatencyRecord:
        first.seconds.clear()
        second.seconds.clear()
        return measure_latency(first, second, self._batch, 0, gated=True)

    def _keeps_integer_share(self, floats: set[str]) -> bool:
        layers = self._trials.engine.draft.layers
        kept = (x for x in self._trials.plan.layers if x.layer.name not in floats)
        share = sum(x.layer.weights for x in kept if x.fuses or x.dynamic)
        least = self._job.config.gates.min_integer_share or 0
        return share >= least * sum(x.layer.weights for x in layers)


def _with(given: Levels, moved: frozenset[str]) -> Levels:
    return {**given, **dict.fromkeys(sorted(moved), AT_LOAD)}


def _regions(layers: list[LayerPlan]) -> Iterator[frozenset[str]]:
    """A region that has moved already is moved back."""
    kinds = defaultdict(set)
    for layer in (planned.layer for planned in layers):
        kinds[not layer.is_depthwise, layer.is_dense, layer.taps == 1].add(layer.name)
    names = [planned.layer.name for planned in layers]
    parts = np.array_split(np.arange(len(names)), _STRETCHES)
    yield from (frozenset(kinds[kind]) for kind in sorted(kinds))
    yield frozenset(names)  # a region between integer ones pays for conversions that then go
    yield from (frozenset(names[index] for index in part) for part in parts)
