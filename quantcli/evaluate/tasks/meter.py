"""A task's findings, added up over the samples in bounded memory."""

from collections import defaultdict
from typing import Any

import numpy as np

from quantcli.evaluate.bootstrap import Sums, widened
from quantcli.evaluate.pictures import picture_url
from quantcli.evaluate.record import ChangedSample, ClassRecord, Interval, TaskRecord
from quantcli.evaluate.tasks.evidence import picture_in
from quantcli.evaluate.tasks.task import Finding, Task
from quantcli.model.outputs import Outputs
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch

_SAMPLES_SHOWN, _DETAILS_KEPT = 6, 2048
# A smaller change would not show in the report's figures.
_NOTICEABLE = 1e-5


class Meter:
    def __init__(self, task: Task) -> None:
        self._task, self._unreadable = task, False
        self._sums: Sums | None = None
        self._details: list[Any] = []
        self._classes: dict[int, Array] = defaultdict(lambda: np.zeros(3, int))
        self._changed: list[tuple[Finding, str, Array | None]] = []

    def add(self, want: Outputs, got: Outputs, batch: Batch) -> None:
        if not self._task.can_read(want, got):
            self._unreadable = True
            return
        found = list(self._task.findings(want, got, batch))
        if found:
            self._sums = self._sums or Sums(len(found[0].counts))
            self._sums.add(np.array([finding.counts for finding in found], float))
        for index, finding in enumerate(found):
            if finding.detail is not None and len(self._details) < _DETAILS_KEPT:
                self._details.append(finding.detail)
            for number, *counts in finding.by_class:
                self._classes[number] += counts
            full = len(self._changed) == _SAMPLES_SHOWN
            if finding.change > (self._changed[-1][0].change if full else _NOTICEABLE):
                self._changed.append((finding, batch.source_of(index), picture_in(batch, index)))
                self._changed.sort(key=lambda each: -each[0].change)
                del self._changed[_SAMPLES_SHOWN:]

    def result(self, seed: int, samples: int, independent: int) -> TaskRecord:
        task, sums = self._task, self._sums
        found: dict[str, Any] = {"name": task.name, "reason": task.reason, "outputs": task.outputs}
        found |= {"measure": task.measure, "sources": task.sources, "partly_read": task.partly_read}
        if self._unreadable:
            return TaskRecord(**found, problem="its outputs have NaN, or have changed their shape")
        if sums is None:
            return TaskRecord(**found)
        agreeing, total, *_ = sums.total
        if total:
            found["agreement"] = agreeing / total
            found["interval"] = sums.interval(lambda part, whole, *_: part / whole, seed)
        found |= task.summary(sums, self._details, seed)
        if (agreement := found.get("agreement")) is not None:
            resampled = widened(found["interval"] or (0, 1), agreement, samples / independent)
            count = total * independent / samples
            found["interval"] = agreement_interval(agreement, resampled, count, independent)
        classes = sorted(self._classes.items(), key=lambda item: (-item[1][1:].sum(), item[0]))
        found["classes"] = [
            ClassRecord(name=task.label(number), kept=kept, lost=lost, new=new)
            for number, (kept, lost, new) in classes
        ]
        return TaskRecord(**found, changed=tuple(_shown(*each) for each in self._changed))


def agreement_interval(
    agreement: float, resampled: Interval, count: float, independent: int
) -> Interval:
    """For a share of `count` answers, which come from so many `independent` samples."""
    ends = _wilson(agreement, count)
    low, high = min(resampled[0], ends[0]), max(resampled[1], ends[1])
    # The rule of three: no miss in n samples shows only that the rate is under 3 / n.
    low = 1 - 3 / independent if agreement == 1 else low
    return max(low, 0), min(high, 1)


def _wilson(share: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval, which unlike a bootstrap stays wide where there is little to count."""
    z = 3.84 / max(count, 1)
    middle, reach = share + z / 2, (z * share * (1 - share) + z**2 / 4) ** 0.5
    return (middle - reach) / (1 + z), (middle + reach) / (1 + z)


def _shown(finding: Finding, source: str, pixels: Array | None) -> ChangedSample:
    before, after = finding.answers()
    picture = None if pixels is None else picture_url(pixels)
    return ChangedSample(source=source, picture=picture, before=before, after=after)
