"""The smooth loss by which two candidates are compared: the task's own, and that of all else."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from quantcli.evaluate.rows import matched_rows
from quantcli.evaluate.samplewise import (
    Scale,
    Series,
    Values,
    holds_ids,
    samples_in,
    unread_values,
)
from quantcli.evaluate.tasks.task import Task, signal_and_noise
from quantcli.evaluate.yardstick import is_enough
from quantcli.model.outputs import Outputs
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch


class Loss:
    """`reference` has the original's outputs for some batches, which show what varies."""

    def __init__(self, task: Task, reference: Iterable[tuple[Outputs, Batch]]) -> None:
        self._task, first = task, defaultdict[Series, list[Values]](list)
        for want, batch in reference:
            self._ids = [k for k, x in want.items() if holds_ids(x) and k not in task.outputs]
            for series, values in unread_values(task, want, want, batch.size):
                first[series].append(values)
            # An output that was empty so far may still show something.
            is_read = (
                set(want) <= {*task.outputs, *task.states, *self._ids} and not task.partly_read
            )
            if (first or is_read) and all(is_enough(samples_in(x)) for x in first.values()):
                break
        self._scales = {k: Scale(x, k.output in task.scores) for k, x in first.items()}

    def __call__(self, want: Outputs, got: Outputs, batch: Batch) -> Array:
        """Rows of (signal, noise), which add up over batches. There are always equally many."""
        task = self._task
        rows = task.own_loss(want, got if task.can_read(want, got) else want, batch)
        values = dict(unread_values(task, want, got, batch.size))
        for series, scale in self._scales.items():
            ratios = np.zeros((0, len(scale.labels)))
            if series in values:
                ratios = scale.ratios(values[series])
            # Small ratios add up as they are, and one ruined sample does not outweigh all others.
            rows += [(len(ratios), noise) for noise in np.log1p(ratios).sum(0).tolist()]
        theirs, ours = matched_rows(want, got, task.unordered if self._ids else ())
        rows += [signal_and_noise(theirs[name], ours[name]) for name in self._ids]
        if not task.can_read(want, got) or any(_is_broken(want[k], got[k]) for k in want):
            rows = [(1.0, np.inf)] * len(rows)
        return np.array(rows or [(1.0, 0.0)])


def _is_broken(want: Array, got: Array) -> bool:
    if got.dtype.kind != "f" or np.isfinite(got).all():
        return False
    return want.shape != got.shape or bool((np.isfinite(want) & ~np.isfinite(got)).any())
