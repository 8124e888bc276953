"""Holding every value that the task does not read to a `Yardstick`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from quantcli.evaluate.record import SampleDrift
from quantcli.evaluate.rows import matched_rows
from quantcli.evaluate.tasks.evidence import is_mostly_sure
from quantcli.evaluate.tasks.task import Task
from quantcli.evaluate.yardstick import Yardstick, is_enough
from quantcli.model.outputs import Outputs, inner_of, members_of, with_size_deciding
from quantcli.numerics.arithmetic import MAX_SQNR_DB
from quantcli.numerics.arrays import Array
from quantcli.numerics.masks import without_masks
from quantcli.runtime.inner import LOGITS
from quantcli.runtime.states import is_cache

# A tenth of the samples are no better than the bad one, which is never just the very worst.
_BAD_SHARE = 0.1
_MOST_MEMBERS = 16
_STEPS_PER_DB, _LOWEST_DB = 20, -100
# Where the model does not show its logits, scores beyond this differ in nothing that a user sees.
_SURE = 1e-3


class Series(NamedTuple):
    """The values of an output, or of one member of a sequence."""

    output: str
    where: str = ""


class Values(NamedTuple):
    """One batch of a series, with the samples along axis 0."""

    want: Array
    got: Array
    # The same before a last Sigmoid, if both models show that.
    logits: tuple[Array, Array] | None = None


def unread_values(
    task: Task | None, want: Outputs, got: Outputs, size: int
) -> Iterator[tuple[Series, Values]]:
    """All numbers in a batch of `size` samples that the task leaves to be judged. Ids are none."""
    members, theirs, ours = members_of(want), inner_of(want), inner_of(got)
    want, got = with_size_deciding(want, got)
    want, got = matched_rows(want, got, task.unordered if task else ())
    for name, x in want.items():
        if name not in got or holds_ids(x) or holds_ids(got[name]):
            continue
        if task and name in task.states and is_cache(name):
            continue
        pair = task.unread(name, x, got[name]) if task else (x, got[name])
        if pair is None or not pair[0].size:
            continue
        sizes = members.get(name, ())
        if len(sizes) > 1 and pair[0].shape == pair[1].shape == x.shape:
            ends = np.cumsum(sizes)[: min(len(sizes), _MOST_MEMBERS) - 1]
            pieces = zip(*(np.split(side.ravel(), ends) for side in pair), strict=True)
            for index, (first, second) in enumerate(pieces):
                if first.size:
                    yield Series(name, f"[{index}]"), Values(*_by_sample(first, second, 1))
            continue
        logits, key = None, f"{LOGITS}{name}"
        if key in theirs and key in ours:
            logits = _by_sample(theirs[key], ours[key], size)
        yield Series(name), Values(*_by_sample(*pair, size), logits)


def holds_ids(x: Array) -> bool:
    """Narrow integers are samples of sound or pixels, whose size means something."""
    return x.dtype.kind != "f" and (x.dtype.kind not in "iu" or x.dtype.itemsize >= 4)


def _by_sample(want: Array, got: Array, size: int) -> tuple[Array, Array]:
    """As finite floats without masks. A batch that cannot be taken apart is one sample."""
    want, got = (np.asarray(x, np.result_type(x, np.float32)) for x in (want, got))
    if want.shape == got.shape:
        want, got = without_masks(want, got)
        if not (finite := np.isfinite(want) & np.isfinite(got)).all():
            want, got = np.where(finite, want, 0), np.where(finite, got, 0)
    else:
        want = np.nan_to_num(without_masks(want, want)[0], posinf=0, neginf=0)
    return (want, got) if want.shape[:1] == (size,) else (want[None], got[None])


class Scale:
    """How one series is judged, as found from its first batches."""

    def __init__(self, first: list[Values], may_be_scores: bool) -> None:
        plain = Yardstick(samples_in(first))
        self._as_logits = [
            part
            for part in plain.parts
            if may_be_scores
            and is_mostly_sure(np.concatenate([part.of(x.want) for x in first], None))
        ]
        self._is_all_scores = len(self._as_logits) == len(plain.parts)
        if self._as_logits:
            plain = Yardstick([row[None] for x in first for row in self._pair(x)[0]])
        self._yardstick = plain

    @property
    def labels(self) -> list[str]:
        """What each column of `ratios` is about."""
        suffix = " as logits" if self._is_all_scores else ""
        return [part.where + suffix for part in self._yardstick.parts]

    def ratios(self, values: Values) -> Array:
        return self._yardstick.ratios(*self._pair(values))

    def _pair(self, values: Values) -> tuple[Array, Array]:
        """A score near 0 has any relative error, so its logit stands for it."""
        if self._is_all_scores:
            return values.logits or (_logits(values.want), _logits(values.got))
        want, got = values.want, values.got
        for part in self._as_logits:
            want, got = part.changed(want, _logits), part.changed(got, _logits)
        return want, got


def samples_in(batches: list[Values]) -> list[Array]:
    return [row[None] for values in batches for row in values.want]


def _logits(scores: Array) -> Array:
    bounded = scores.clip(_SURE, 1 - _SURE)
    return np.asarray(np.log(bounded / (1 - bounded)))


class Spread:
    """The SQNRs of one series' samples, as a histogram for each part."""

    def __init__(self, may_be_scores: bool) -> None:
        self._may_be_scores, self._pending = may_be_scores, list[Values]()
        self._scale: Scale | None = None
        self._counts = np.zeros((0, 0), int)

    def add(self, values: Values) -> None:
        self._pending.append(values)
        if self._scale is not None or is_enough(samples_in(self._pending)):
            self._count_pending()

    def _count_pending(self) -> Scale:
        if self._scale is None:
            self._scale = Scale(self._pending, self._may_be_scores)
            steps = round((MAX_SQNR_DB - _LOWEST_DB) * _STEPS_PER_DB) + 1
            self._counts = np.zeros((len(self._scale.labels), steps), int)
        for values in self._pending:
            with np.errstate(divide="ignore"):
                decibels = (-10 * np.log10(self._scale.ratios(values))).clip(
                    _LOWEST_DB, MAX_SQNR_DB
                )
            bins = np.rint((decibels - _LOWEST_DB) * _STEPS_PER_DB).astype(int)
            np.add.at(self._counts, (np.arange(len(self._counts)), bins), 1)
        self._pending.clear()
        return self._scale

    def results(self, where: str) -> Iterator[SampleDrift]:
        for label, counts in zip(self._count_pending().labels, self._counts, strict=True):
            total = int(counts.sum())
            ranks = total // 2, min(math.ceil(_BAD_SHARE * total), (total - 1) // 2)
            typical, bad = np.searchsorted(counts.cumsum(), ranks, "right") / _STEPS_PER_DB
            yield SampleDrift(
                where=where + label, typical_db=typical + _LOWEST_DB, bad_db=bad + _LOWEST_DB
            )
