"""The running measures of one output."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from quantcli.core.samples import Array, Batch
from quantcli.drift import classes
from quantcli.drift.bootstrap import Sums
from quantcli.drift.masks import without_masks
from quantcli.drift.parts import Channels, channel_axes
from quantcli.drift.power import cosine, decibels, powers
from quantcli.drift.record import OutputDrift, PartRecord


class Tally:
    """Compares one output, batch by batch."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._kind = "float"
        self._powers = Sums(3)
        self._agreement = Sums(2)  # same, all
        self._accuracy = Sums(3)  # right before, right after, labelled
        self._axes: list[Channels] = []
        self._largest = 0.0
        self._classifier = self._seen = self._broken = False
        self._labels_fit = True
        self._problem: str | None = None

    def add(self, reference: Array, candidate: Array | None, batch: Batch) -> None:
        self._kind = {"f": "float", "U": "text"}.get(reference.dtype.kind, "integer")
        if candidate is None:
            self._fail("the candidate has no such output")
        elif candidate.shape != reference.shape:
            shapes = f"{list(reference.shape)} to {list(candidate.shape)}"
            self._fail(f"its shape changed from {shapes} on {batch.source}")
        elif (candidate.dtype.kind == "U") != (self._kind == "text"):
            self._fail(f"its type changed from {reference.dtype} to {candidate.dtype}")
        elif reference.size:
            if not self._seen:
                self._seen = True
                self._classifier = classes.looks_like_classifier(self._name, reference, batch.size)
                self._axes = channel_axes(reference.shape) if self._kind == "float" else []
            if self._kind != "text":
                self._add_error(reference, candidate, batch)
            self._add_classes(reference, candidate, batch)

    def _fail(self, problem: str) -> None:
        self._problem = self._problem or problem

    def _add_error(self, reference: Array, candidate: Array, batch: Batch) -> None:
        work = np.result_type(reference, candidate, np.float32)
        want, got = np.asarray(reference, work), np.asarray(candidate, work)
        if self._kind == "float":
            want, got = without_masks(want, got)
        with np.errstate(all="ignore"):
            error = np.asarray(got - want)
        largest = float(np.maximum(error.max(), -error.min()))
        if not math.isfinite(largest):
            if np.any(np.isfinite(want) & ~np.isfinite(got)):
                self._broken = True
                self._problem = f"the candidate gives NaN or infinity on {batch.source}"
            self._fail(f"the reference gives NaN or infinity on {batch.source}")
            return
        self._largest = max(self._largest, largest)
        tensors = (want, got, error)
        self._powers.add(powers(tensors, 0 if want.shape[:1] == (batch.size,) else None))
        for axis in self._axes:
            axis.add(tensors)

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
        # A negative label marks a position to ignore.
        known = np.ones(truth.shape, bool) if truth.dtype.kind == "U" else truth >= 0
        self._accuracy.add(count((before == truth) & known, (after == truth) & known, known))

    def result(self, seed: int | None) -> OutputDrift:
        """The measures, with intervals where there is a `seed` to draw them with."""
        found: dict[str, Any] = {"name": self._name, "kind": self._kind}
        found["classifier"] = self._classifier
        if self._problem:
            return OutputDrift(**found, problem=self._problem, broken=self._broken)
        if not self._seen:
            return OutputDrift(name=self._name, kind="empty", problem="it is always empty")
        measures: dict[str, tuple[Sums, Callable[..., Array]]] = {}
        if self._kind != "text":
            measures["sqnr_db"] = self._powers, lambda signal, _, noise: decibels(signal, noise)
            measures["cosine"] = self._powers, cosine
            found["max_abs_error"] = self._largest
        if self._agreement.total[1]:
            measures["top1_agreement"] = self._agreement, np.divide
        before, after, labelled = self._accuracy.total
        if labelled and self._labels_fit:
            measures["accuracy_drop"] = self._accuracy, lambda a, b, count: (a - b) / count
            found |= {"accuracy_before": before / labelled, "accuracy_after": after / labelled}
        intervals = {}
        for name, (sums, statistic) in measures.items():
            found[name] = float(statistic(*sums.total))
            if seed is not None and (interval := sums.interval(statistic, seed)):
                intervals[name] = interval
        return OutputDrift(**found, intervals=intervals, parts=self._parts())

    def _parts(self) -> tuple[PartRecord, ...]:
        """The split that shows the most damage."""
        splits = [parts for axis in self._axes if (parts := axis.parts())]
        return tuple(min(splits, key=lambda parts: min(p.sqnr_db for p in parts), default=()))
