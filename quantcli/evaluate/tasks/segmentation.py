"""Segmentation: the overlap of the two models' masks. Class 0 is the background."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.pictures import mask_url
from quantcli.evaluate.record import Answer
from quantcli.evaluate.tasks.evidence import (
    Evidence,
    is_mostly_sure,
    is_probability,
    log_softmax,
    sigmoid,
    sums_to_one,
)
from quantcli.evaluate.tasks.task import Finding, Loss, Task, hellinger, signal_and_noise
from quantcli.model.outputs import Outputs
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch

_NAMED = re.compile("mask|seg", re.IGNORECASE)
_SMALLEST_SIDE = 8


class Segmentation(Task):
    name, needs = "segmentation", "scores of [samples, classes, height, width], or a mask of ids"
    measure = "IoU of the masks"
    quotes_data, predicts_labels = False, True

    def __init__(self, evidence: Evidence, reason: str, output: str) -> None:
        super().__init__(evidence, reason, output)
        x = self._maps(evidence.results)
        self._ids = x.dtype.kind != "f"
        self._probabilities = not self._ids and is_probability(x)
        # Each channel is a mask of its own, where the classes do not exclude each other.
        self._apart = x.shape[1] == 1 or (self._probabilities and not sums_to_one(x, 1))

    @classmethod
    def stated_by(cls, evidence: Evidence) -> str | None:
        reason = evidence.stated.architecture("ForSemanticSegmentation")
        return reason if "logits" in evidence.results else None

    @classmethod
    def recognise(cls, evidence: Evidence) -> Self | None:
        for name, x in evidence.results.items():
            if x.ndim not in (3, 4) or not x.size or x.dtype.kind == "U":
                continue
            if not (evidence.forced or evidence.has_picture):
                continue
            if (sign := _sign_of_masks(evidence, name, x)) or evidence.forced:
                return cls(evidence, f"{name} is a map of the picture, and {sign}", name)
        return None

    def _maps(self, outputs: Outputs) -> Array:
        return _channels_first(outputs[self.outputs[0]])

    def _masks(self, outputs: Outputs) -> Array:
        """The class of each pixel, as [samples, layers, height, width]."""
        x = self._maps(outputs)
        if self._ids:
            return x.astype(int).clip(0)
        if self._apart:
            numbers = np.arange(1, x.shape[1] + 1)[:, None, None]
            return np.asarray((x > (0.5 if self._probabilities else 0)) * numbers)
        return np.asarray(x.argmax(1)[:, None])

    def findings(self, want: Outputs, got: Outputs, batch: Batch) -> Iterator[Finding]:
        first = int(self._apart and not self._ids)
        for a, b in zip(self._masks(want), self._masks(got), strict=True):
            differs = a != b
            pixels = [
                np.unique(x[x > 0], return_counts=True)
                for x in (a[~differs], a[differs], b[differs])
            ]
            by_class = [
                (number - first, *(count * (column == each) for each in range(3)))
                for column, (numbers, counts) in enumerate(pixels)
                for number, count in zip(numbers.tolist(), counts.tolist(), strict=True)
            ]
            kept, lost, new = (int(counts.sum()) for _, counts in pixels)
            counts = kept, kept + lost + new, kept + lost
            change = (lost + new) / (counts[1] + a.size / 100)
            yield Finding(counts, change, partial(_answers, a, b), by_class=by_class)

    def summary(self, sums: Sums, details: Sequence[Any], seed: int) -> dict[str, Any]:
        return {"problem": None if sums.total[2] else "the original finds nothing in the data"}

    def own_loss(self, want: Outputs, got: Outputs, batch: Batch) -> list[Loss]:
        """Relative to the size of the masks, as the IoU is."""
        a, b = self._maps(want), self._maps(got)
        if self._ids:
            return [signal_and_noise(a, b)]
        if not self._probabilities:
            a, b = (sigmoid(x) if self._apart else np.exp(log_softmax(x, 1)) for x in (a, b))
        area = float((a if self._apart else a[:, 1:]).sum(dtype=np.float64))
        return [(area + 1, hellinger(a, b) + (hellinger(1 - a, 1 - b) if self._apart else 0))]


def _sign_of_masks(evidence: Evidence, name: str, x: Array) -> str | None:
    _, channels, *sides = _channels_first(x).shape
    if min(sides) < _SMALLEST_SIDE:
        return None
    if _NAMED.search(name):
        return "is named as a mask"
    if x.ndim == 3 and x.dtype.kind == "f":  # as a sequence is too
        return None
    if last := evidence.ends_in(name, "ArgMax", "Greater", "Softmax", "LogSoftmax"):
        return f"ends in {last}"
    # A Sigmoid also bounds colours and depths, but those are not black and white.
    if evidence.ends_in(name, "Sigmoid") and channels == 1 and is_mostly_sure(x):
        return "its Sigmoid gives nearly only 0 and 1"
    return "has logits for several classes" if "logit" in name.lower() and channels > 1 else None


def _channels_first(x: Array) -> Array:
    if x.ndim == 3:
        return x[:, None]
    last = x.shape[1] == x.shape[2] != x.shape[3] or x.shape[3] < min(_SMALLEST_SIDE, x.shape[1])
    return np.moveaxis(x, 3, 1) if last else x


def _answers(want: Array, got: Array) -> tuple[Answer, Answer]:
    before, after, changed = want.max(0), got.max(0), (want != got).any(0)
    text = f"{np.count_nonzero(after):,} pixels, {np.count_nonzero(changed):,} changed"
    first = Answer(text=f"{np.count_nonzero(before):,} pixels", mask=mask_url(before))
    return first, Answer(text=text, mask=mask_url(after, changed))
