"""Comparing a candidate's outputs with the reference's, one batch at a time."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import numpy as np

from quantcli.data.fingerprint import fingerprint_batches
from quantcli.data.likeness import Sketches
from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.metric import Metric
from quantcli.evaluate.record import DriftRecord, Measurements, MetricRecord
from quantcli.evaluate.rows import matched_rows
from quantcli.evaluate.samplewise import Series, Spread, unread_values
from quantcli.evaluate.tally import Tally
from quantcli.evaluate.tasks.meter import Meter
from quantcli.evaluate.tasks.task import Task
from quantcli.model.outputs import Outputs, Results, members_of, with_size_deciding
from quantcli.runtime.inner import UNROUNDED
from quantcli.runtime.samples import Batch, Origin

TaskOf = Callable[[Batch, Outputs], Task | None]


def tally(
    pairs: Iterable[tuple[Outputs, Outputs, Batch]],
    task_of: TaskOf,
    *,
    origin: Origin = "data",
    metrics: Sequence[Metric] = (),
    seed: int = 0,
    sketches: Sketches | None = None,
) -> Measurements:
    """Add up the reference's and the candidate's outputs for each batch.

    `task_of` is asked once, with the first batch. `sketches` are filled in, to count like samples.
    """
    tallies: dict[str, Tally] = {}
    spreads: dict[Series, Spread] = {}
    scores, samples, digest = [Sums(2) for _ in metrics], 0, hashlib.sha256()
    task = meter = None
    fed_back: set[str] = set()
    for want, got, batch in pairs:
        if not tallies:
            task = task_of(batch, want)
            names = with_size_deciding(want, got)[0]
            tallies = {name: Tally(name, task, origin == "generated") for name in names}
            meter = Meter(task) if task else None
        samples += batch.size
        if sketches is not None:
            sketches.add(batch)
            digest.update(fingerprint_batches([batch]).encode())
        if meter:
            meter.add(want, got, batch)
        for metric, sums in zip(metrics, scores, strict=True):
            sums.add(metric.score(want, getattr(got, "unaligned", None) or got, batch))
        for series, values in unread_values(task, want, got, batch.size):
            if series not in spreads:
                spreads[series] = Spread(task is not None and series.output in task.scores)
            spreads[series].add(values)
        members = members_of(want)
        fed_back |= got.fed_back if isinstance(got, Results) else set()
        want, got = matched_rows(*with_size_deciding(want, got), task.unordered if task else ())
        for name, each in tallies.items():
            each.add(want[name], got.get(name), batch, members.get(name, ()))
    independent, blank = samples, 0
    if sketches is not None:  # which has one sample for a batch that it cannot take apart
        counted = sketches.independent(by_length=task is not None and task.answers_throughout)
        independent, blank = (x * samples // len(sketches) for x in (counted, sketches.blank))
    # Intervals are drawn over whole samples, so a long one cannot narrow them.
    distinct = min(independent, samples)
    outputs = []
    for name, each in tallies.items():
        own = (x.results(series.where) for series, x in spreads.items() if series.output == name)
        further = {
            "fed_back": name in fed_back,
            "decides_size": name.startswith(UNROUNDED),
            "by_sample": () if origin == "generated" else tuple(chain.from_iterable(own)),
        }
        outputs.append(each.result(seed, samples / distinct).model_copy(update=further))
    drift = DriftRecord(
        data=origin,
        samples=samples,
        independent_samples=independent,
        blank_samples=blank,
        digest=None if sketches is None else digest.hexdigest()[:16],
        outputs=tuple(outputs),
        metrics=tuple(_mean(m, sums, seed) for m, sums in zip(metrics, scores, strict=True)),
    )
    return Measurements(drift=drift, task=meter.result(seed, samples, distinct) if meter else None)


def _mean(metric: Metric, sums: Sums, seed: int) -> MetricRecord:
    total, weight = sums.total
    known = weight > 0 and math.isfinite(total)
    return MetricRecord(
        name=metric.name,
        output=metric.gate.output,
        value=total / weight if known else None,
        interval=sums.interval(np.divide, seed) if known else None,
    )
