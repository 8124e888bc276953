"""The running measures of one output."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quantcli.evaluate import classes
from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.error import Error, cosine, decibels
from quantcli.evaluate.parts import Channels, channel_axes
from quantcli.evaluate.record import OutputDrift, PartRecord
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch


class Tally:
    """Compares one output, batch by batch."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._kind = "float"
        self._error = Error()
        self._agreement = Sums(2)  # same, all
        self._accuracy = Sums(3)  # right before, right after, labelled
        self._axes: list[Channels] = []
        self._classifier = self._seen = False
        self._labels_fit = True
        self._problem: str | None = None

    def add(self, reference: Array, candidate: Array | None, batch: Batch) -> None:
        self._kind = {"f": "float", "U": "text"}.get(reference.dtype.kind, "integer")
        if candidate is None:
            self._problem = "the candidate has no such output"
            return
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
                self._axes = channel_axes(reference.shape) if self._kind == "float" else []
            for axis in self._axes:
                assert tensors is not None
                axis.add(tensors)
            self._add_classes(reference, candidate, batch)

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
            return OutputDrift(**found, problem=self._problem, broken=self._error.broken)
        if not self._seen:
            return OutputDrift(name=self._name, kind="empty", problem="it is always empty")
        measures: dict[str, tuple[Sums, Callable[..., Array]]] = {}
        if self._kind != "text":
            measures["sqnr_db"] = (
                self._error.powers,
                lambda signal, _, noise: decibels(signal, noise),
            )
            measures["cosine"] = self._error.powers, cosine
            found["max_abs_error"] = self._error.largest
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
