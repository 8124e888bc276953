"""Comparing a candidate's outputs with the reference's, one batch at a time."""

import math
import statistics
import time
from collections.abc import Iterable, Sequence

import numpy as np

from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.metric import Metric
from quantcli.evaluate.outputs import Outputs, as_array
from quantcli.evaluate.record import DriftRecord, LatencyRecord, MetricRecord, Origin
from quantcli.evaluate.tally import Tally
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import Session
from quantcli.system.progress import step, track

_FEWEST_PAIRS, _MOST_PAIRS, _TIMING_SECONDS = 7, 500, 1.0


def compare(
    reference: Iterable[Outputs],
    candidate: Session,
    batches: Sequence[Batch],
    *,
    origin: Origin = "data",
    metrics: Sequence[Metric] = (),
    seed: int | None = 0,
) -> DriftRecord:
    """Measure `candidate` against the reference's outputs for the same `batches`.

    `seed` draws the confidence intervals; a search that needs none passes None.
    """
    tallies: dict[str, Tally] = {}
    scores = [Sums(2) for _ in metrics]
    samples = 0
    for batch, want in zip(track(batches, "Measuring drift"), reference, strict=True):
        got = {name: as_array(value) for name, value in candidate.run(batch).items()}
        samples += batch.size
        for name, array in want.items():
            if name not in tallies:
                tallies[name] = Tally(name)
            tallies[name].add(array, got.get(name), batch)
        for metric, sums in zip(metrics, scores, strict=True):
            sums.add(metric.score(want, got, batch))
    return DriftRecord(
        data=origin,
        samples=samples,
        outputs=tuple(tally.result(seed) for tally in tallies.values()),
        metrics=tuple(_mean(m, sums, seed) for m, sums in zip(metrics, scores, strict=True)),
    )


def _mean(metric: Metric, sums: Sums, seed: int | None) -> MetricRecord:
    total, weight = sums.total
    known = weight > 0 and math.isfinite(total)
    return MetricRecord(
        name=metric.name,
        output=metric.gate.output,
        value=total / weight if known else None,
        interval=sums.interval(np.divide, seed) if known and seed is not None else None,
    )


def measure_latency(reference: Session, candidate: Session, batch: Batch) -> LatencyRecord:
    """Time the two in turns, so that a busy machine slows both alike."""

    def seconds(session: Session) -> float:
        start = time.perf_counter()
        session.run(batch)
        return time.perf_counter() - start

    with step("Timing both models"):
        seconds(reference), seconds(candidate)  # the first run allocates
        pairs: list[tuple[float, float]] = []
        end = time.perf_counter() + _TIMING_SECONDS
        while len(pairs) < _FEWEST_PAIRS or (
            len(pairs) < _MOST_PAIRS and time.perf_counter() < end
        ):
            pairs.append((seconds(reference), seconds(candidate)))
    return LatencyRecord(
        before_ms=1000 * statistics.median(before for before, _ in pairs),
        after_ms=1000 * statistics.median(after for _, after in pairs),
        ratio=statistics.median(after / before for before, after in pairs),
    )
