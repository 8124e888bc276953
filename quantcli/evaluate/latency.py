"""Timing two models in turns, so that whatever slows the machine slows both alike."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantcli.evaluate.job import Job
from quantcli.evaluate.record import LatencyRecord
from quantcli.model.runner import Rewritten, Runner
from quantcli.runtime.samples import Batch
from quantcli.system.progress import step

# A model that seems slower is timed until it has the middle number of pairs.
_FEWEST_PAIRS, _SURE_PAIRS, _MOST_PAIRS = 5, 30, 500
# Timing gets this share of the run's time so far; and longer if a verdict hangs on it.
_SHARE, _LEAST_SECONDS, _MOST_SECONDS, _SURE_SECONDS = 0.03, 0.02, 2.0, 1.0
# A run this long is hardly slowed by cold caches, so the runs that measured the drift serve.
_LONG_SECONDS = 0.05
# Under this, a ratio is mostly the cost of a call. Above the ratio, a model counts as slower.
_TOO_SMALL_MS, _SLOWER = 1.0, 1.05
# However small the model, it is slower if three quarters of the pairs are above this ratio.
_CLEARLY_SLOWER = 1.1
_IN_CPU_TIME = "in CPU time on one thread, since the machine is busy"

Pairs = Sequence[tuple[float, float]]


def on_one_thread(job: Job, graphs: Rewritten) -> tuple[Runner, Runner]:
    """The original and a candidate with these `graphs`, to be timed where the machine is busy.

    There a run on several threads mostly waits for the one that has lost its core, and any two
    models seem about as fast. One thread's CPU time does not depend on that.
    """
    alone = replace(job.runtime, threads=1, counts_cpu_time=True)
    with step("Loading both models for one thread"):
        before, after = (Runner.load(job.model, alone, x, packed=True) for x in (None, graphs))
    return before, after


def measure_latency(
    reference: Runner, candidate: Runner, batch: Batch, elapsed: float, gated: bool = False
) -> LatencyRecord:
    """The earlier runs of the two must have been on the same batches."""

    def pair() -> tuple[float, float]:
        candidate.follow(batch, reference.run(batch))
        return reference.seconds[-1], candidate.seconds[-1]

    def seems_slower() -> bool:
        return len(pairs) < _SURE_PAIRS and is_clearly_slower(latency_of(pairs, reference))

    if not reference.seconds:  # the first run allocates
        pair()
    earlier = zip(reference.seconds[1:], candidate.seconds[1:], strict=False)
    pairs = [times for times in earlier if min(times) >= _LONG_SECONDS]
    share = min(max(_SHARE * elapsed, _LEAST_SECONDS), _MOST_SECONDS)
    started, budget = time.perf_counter(), 0 if pairs else share
    with step("Timing both models"):
        while len(pairs) < _FEWEST_PAIRS or (
            len(pairs) < _MOST_PAIRS
            and (spent := time.perf_counter() - started) < max(budget, _SURE_SECONDS)
            and (spent < budget or gated or seems_slower())
        ):
            pairs.append(pair())
    return latency_of(pairs, reference)


def latency_of(pairs: Pairs, runner: Runner) -> LatencyRecord:
    before, after = np.transpose(pairs)
    low, ratio, high = np.quantile(after / before, [0.25, 0.5, 0.75]).tolist()
    return LatencyRecord(
        before_ms=1000 * float(np.median(before)),
        after_ms=1000 * float(np.median(after)),
        ratio=ratio,
        spread=(low, high),
        pairs=len(pairs),
        threads=runner.threads,
        note=_IN_CPU_TIME if runner.counts_cpu_time else "",
    )


def is_slower(latency: LatencyRecord) -> bool:
    """Whether the candidate is surely slower, in a model that is large enough to time."""
    clear = latency.spread is not None and latency.spread[0] > 1
    return clear and latency.ratio > _SLOWER and latency.before_ms >= _TOO_SMALL_MS


def is_clearly_slower(latency: LatencyRecord) -> bool:
    """The same, or so much slower that even the timing of a tiny model shows it."""
    if latency.spread is None:
        return False
    return is_slower(latency) or latency.spread[0] > _CLEARLY_SLOWER
