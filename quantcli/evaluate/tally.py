"""The running measures of one output."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quantcli.evaluate import classes
from quantcli.evaluate.bootstrap import Sums, widened
from quantcli.evaluate.error import Error, cosine, decibels
from quantcli.evaluate.parts import Channels, channel_axes
from quantcli.evaluate.record import OutputDrift, PartRecord
from quantcli.evaluate.samplewise import holds_ids
from quantcli.evaluate.tasks.task import Task
from quantcli.evaluate.variation import Variation
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch

_MOST_MEMBERS = 16
# An offset is taken off where it has this many times the power of what varies.
_OFFSET = 100.0


class Tally:
    """Compares one output, batch by batch."""

    def __init__(self, name: str, task: Task | None = None, is_made_up: bool = False) -> None:
        self._name, self._judged = name, task is not None and name in task.outputs
        self._flags = (
            {"state": name in task.states, "unordered": name in task.unordered} if task else {}
        )
        self._members: list[Error] = []
        self._total = self._peak = 0.0
        self._classes: int | None = None
        self._ids = self._binary = False
        self._threshold = task.threshold if task else None
        self._kind = "float"
        self._error = Error()
        self._agreement = Sums(2)  # same, all
        self._accuracy = Sums(3)  # right before, right after, labelled
        self._axes: list[Channels] = []
        self._classifier = self._seen = self._resized = False
        self._labels_fit = True
        self._problem: str | None = None
        self._variation = Variation()
        # On made-up inputs, scores are near zero or near ties, so their logits tell more.
        self._logits = Error() if is_made_up else None
        self._is_sigmoid = task is not None and name in task.sigmoids

    def add(
        self, reference: Array, candidate: Array | None, batch: Batch, members: Sequence[int] = ()
    ) -> None:
        self._kind = {"f": "float", "U": "text"}.get(reference.dtype.kind, "integer")
        if candidate is None:
            self._problem = "the candidate has no such output"
            return
        self._variation.add(reference, batch.size)
        self._resized |= reference.shape != candidate.shape
        error, was_broken = self._error, self._error.broken
        tensors = error.add(reference, candidate, batch.size)
        if error.broken and not was_broken:
            self._problem = f"the candidate gives NaN or infinity on {batch.source}"
        elif fault := "the reference gives NaN or infinity" * error.not_finite or error.mismatch:
            self._problem = self._problem or f"{fault} on {batch.source}"
        elif reference.size:
            if not self._seen:
                self._seen = True
                self._classifier = classes.looks_like_classifier(self._name, reference, batch.size)
                self._binary = self._judged and self._threshold is not None
                self._classifier |= self._binary
                self._classes = 2 if self._binary else classes.count(reference, batch.size)
                self._ids = self._kind == "integer" and (holds_ids(reference) or self._judged)
                has_channels = self._kind == "float" and reference.shape != (batch.size,)
                self._axes = channel_axes(reference.shape) if has_channels else []
            for axis in self._axes:
                assert tensors is not None
                axis.add(tensors)
            if tensors and self._kind == "float":
                self._total += float(tensors[0].sum(dtype=np.float64))
                self._add_members(reference, candidate, members)
                self._add_logits(reference, candidate, batch.size)
            if self._binary:
                reference, candidate = (
                    classes.as_two(x, self._threshold or 0) for x in (reference, candidate)
                )
            self._add_classes(reference, candidate, batch)

    def _add_members(self, reference: Array, candidate: Array, sizes: Sequence[int]) -> None:
        ends = np.cumsum(sizes, dtype=int)[: min(len(sizes), _MOST_MEMBERS) - 1]
        pairs = zip(*(np.split(x.ravel(), ends) for x in (reference, candidate)), strict=True)
        for index, pair in enumerate(pairs if len(sizes) > 1 else ()):
            self._members += [Error()] * (index == len(self._members))
            self._members[index].add(*pair)
        self._peak = max(
            self._peak, float(np.abs(reference.flat[:: 1 + reference.size // 4096]).max())
        )

    def _add_logits(self, reference: Array, candidate: Array, size: int) -> None:
        if self._logits is None or not (self._classifier or self._is_sigmoid):
            return
        if logits := classes.as_logits((reference, candidate), size, self._is_sigmoid):
            self._logits.add(logits[0], logits[1])

    def _add_classes(self, reference: Array, candidate: Array, batch: Batch) -> None:
        before = classes.predictions(reference, batch.size)
        after = classes.predictions(candidate, batch.size)
        if before is None or after is None or before.shape != after.shape:
            return
        samples = batch.size if before.shape[:1] == (batch.size,) else 1

        def count(*flags: Array) -> Array:
            return np.stack([np.reshape(flag, (samples, -1)).sum(1) for flag in flags], 1)

        self._agreement.add(count(before == after, np.ones(before.shape, bool)))
        truth = classes.truth_for(batch.labels, reference, before)
        if truth is None:
            self._labels_fit &= batch.labels is None
            return
        known = classes.is_known(truth)
        self._accuracy.add(count((before == truth) & known, (after == truth) & known, known))

    def result(self, seed: int, copies: float = 1) -> OutputDrift:
        """The measures, with intervals for samples that each stand for `copies`."""
        found: dict[str, Any] = {"name": self._name, "kind": self._kind, **self._flags}
        found["constant"] = self._variation.is_constant
        found["classifier"] = self._classifier and not self._flags.get("state")
        found["classes"] = self._classes if self._classifier else None
        if self._problem:
            error = self._error
            resized = self._resized and not (error.broken or error.not_finite)
            return OutputDrift(**found, problem=self._problem, resized=resized, broken=error.broken)
        if not self._seen:
            found |= {"kind": "empty", "constant": True}
            return OutputDrift(**found, problem="it is always empty")
        measures: dict[str, tuple[Sums, Callable[..., Array]]] = {}
        if self._kind != "text":
            measures["sqnr_db"] = (
                self._error.powers,
                lambda signal, _, noise: decibels(signal, noise),
            )
            measures["cosine"] = self._error.powers, cosine
            found["max_abs_error"] = self._error.largest
        if self._logits is not None and self._logits.size:
            found["logit_sqnr_db"] = self._logits.sqnr_db
        # The sizes of ids mean nothing, so each change is as much noise as an id is signal.
        if self._ids:
            measures["sqnr_db"] = self._agreement, lambda same, count: decibels(count, count - same)
            measures["cosine"] = self._agreement, np.divide
        if self._agreement.total[1]:
            measures["top1_agreement"] = self._agreement, np.divide
        before, after, labelled = self._accuracy.total
        if labelled and self._labels_fit:
            measures["accuracy_drop"] = self._accuracy, lambda a, b, count: (a - b) / count
            found |= {"accuracy_before": before / labelled, "accuracy_after": after / labelled}
        intervals = {}
        for name, (sums, statistic) in measures.items():
            found[name] = float(statistic(*sums.total))
            if interval := sums.interval(statistic, seed):
                intervals[name] = widened(interval, found[name], copies)
        return OutputDrift(**found, intervals=intervals, parts=self._parts())

    def _parts(self) -> tuple[PartRecord, ...]:
        """The split that shows the most damage, and the output without its offset."""
        splits = [parts for axis in self._axes if (parts := axis.parts())]
        if self._members:
            splits = [
                [
                    self._part(f"[{i}]", *x.powers.total)
                    for i, x in enumerate(self._members)
                    if x.size
                ]
            ]
        parts = min(splits, key=lambda parts: min(p.sqnr_db for p in parts), default=[])
        signal, _, noise = self._error.powers.total
        if self._kind == "float" and not self._judged and self._error.size >= 8:
            varying = [
                signal - self._total**2 / self._error.size,
                *(x.variation() for x in self._axes),
            ]
            least = min(x for x in varying if x is not None)
            if 1e-10 * signal < least < signal / _OFFSET:
                parts = [*parts, self._part(" about its mean", least, least + noise, noise)]
        return tuple(parts)

    def _part(self, where: str, signal: Any, candidate: Any, noise: Any) -> PartRecord:
        measures = {"sqnr_db": decibels(signal, noise), "cosine": cosine(signal, candidate, noise)}
        return PartRecord(
            where=where, peak=self._peak, **{k: float(x) for k, x in measures.items()}
        )
