"""Classification: the same class, or the same set of labels, for each sample or token."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.record import Answer
from quantcli.evaluate.tasks.evidence import (
    Evidence,
    is_probability,
    log_softmax,
    sums_to_one,
    unpadded,
)
from quantcli.evaluate.tasks.task import Finding, Loss, Task, signal_and_noise
from quantcli.model.outputs import Outputs
from quantcli.numerics.arrays import Array
from quantcli.numerics.masks import without_masks
from quantcli.runtime.samples import Batch

_NAMED = re.compile("logit|prob|class|softmax|label", re.IGNORECASE)
_FEATURES = re.compile("embed|hidden|feat|pool|box", re.IGNORECASE)
_ARCHITECTURES = ("Classification", "ClassificationWithTeacher", "ForMultipleChoice")
_LEAST_PROBABILITY = 1e-6
_ENOUGH = 16


class Classification(Task):
    name, needs = "classification", "scores of [samples, classes], or class ids"
    least_agreement = 0.95
    quotes_data, predicts_labels = False, True

    def __init__(self, evidence: Evidence, reason: str, output: str, form: str) -> None:
        super().__init__(evidence, reason, output)
        self._form, self._probabilities = (
            form,
            is_probability(evidence.results[output]) if form != "ids" else False,
        )
        self.measure = {"labels": "same labels", "binary": "same decision"}.get(form, "same top-1")
        if form == "binary":
            self.threshold = 0.5 if self._probabilities else 0.0
        # Each user has a threshold of their own, and a rare event hardly shows in the decisions.
        self.replaces_measure = form in ("top1", "ids")

    @classmethod
    def stated_by(cls, evidence: Evidence) -> str | None:
        reason = evidence.stated.architecture(*_ARCHITECTURES)
        if reason and "logits" in evidence.results and _problem_type(evidence) != "regression":
            return reason
        if evidence.model.metadata_props.get("task") == "classify":
            return "its metadata has the task classify"
        return None

    @classmethod
    def recognise(cls, evidence: Evidence) -> Self | None:
        for name, x in evidence.floats(1, 2, 3, 4):
            if name not in evidence.picked and (found := _scores(evidence, name, x)):
                return cls(evidence, found[0], name, found[1])
        for name, x in evidence.results.items():
            if x.dtype.kind != "f" and x.ndim <= 2 and x.size and _are_classes(evidence, name):
                return cls(evidence, f"{name} holds classes", name, "ids")
        return None

    def _rows(self, outputs: Outputs, batch: Batch) -> list[Array]:
        """For each sample, [positions, classes]."""
        x = outputs[self.outputs[0]]
        if self._form == "ids":  # of a TopK, the first
            x = x.reshape(len(x) if x.ndim and x.size else 1, -1)
            return list(x[:, :1, None] if self.unordered else x[..., None])
        if x.ndim == 3 and x.shape[2] > 1:
            return [rows[kept] for rows, kept in zip(x, unpadded(batch, x.shape), strict=True)]
        samples = len(x) if x.ndim > 1 or self._form == "binary" else 1
        return list(x.reshape(samples, 1, -1))

    def _chosen(self, rows: Array) -> Array:
        if self._form in ("labels", "binary"):
            return np.asarray(rows > (0.5 if self._probabilities else 0))
        return rows if self._form == "ids" else rows.argmax(1)[:, None]

    def _logits(self, rows: Array) -> Array:
        if not self._probabilities:
            return rows
        p = rows.astype(np.float64).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return np.asarray(np.log(p if self._form == "top1" else p / (1 - p)))

    def findings(self, want: Outputs, got: Outputs, batch: Batch) -> Iterator[Finding]:
        for a, b in zip(self._rows(want, batch), self._rows(got, batch), strict=True):
            before = self._chosen(a)
            same = (before == self._chosen(b)).all(1)
            change = float((~same).sum())
            if self._form != "ids" and a.size:
                change += float(np.abs(self._confidence(a) - self._confidence(b)).max())
            answers = partial(self._answers, a, b, int(same.argmin()) if a.size else 0)
            yield Finding((same.sum(), len(same)), change, answers, {x.tobytes() for x in before})

    def _confidence(self, rows: Array) -> Array:
        if self._probabilities:
            return rows
        return np.exp(log_softmax(rows)) if self._form == "top1" else 0.5 + np.tanh(rows / 2) / 2

    def _answers(self, want: Array, got: Array, position: int) -> tuple[Answer, Answer]:
        def told(rows: Array) -> Answer:
            if self._form == "ids":
                return Answer(text=self.label(rows[position, 0]))
            p = self._confidence(rows)[position]
            best = np.argsort(-p, kind="stable")[:2]
            return Answer(
                text=", ".join(
                    f"{self.label(i) + ' ' if len(p) > 1 else ''}{p[i]:.0%}" for i in best
                )
            )

        return told(want), told(got)

    def summary(self, sums: Sums, details: Sequence[Any], seed: int) -> dict[str, Any]:
        alike = len(details) >= _ENOUGH and len(set().union(*details)) == 1
        return {"problem": "the original gives every sample the same answer" if alike else None}

    def own_loss(self, want: Outputs, got: Outputs, batch: Batch) -> list[Loss]:
        """On logits, about their mean where a softmax would not see it."""
        a, b = (np.concatenate(self._rows(side, batch)) for side in (want, got))
        if self._form != "ids" and a.size:
            a, b = without_masks(self._logits(a), self._logits(b))
            if self._form == "top1":
                a, b = (x - x.mean(1, keepdims=True) for x in (a, b))
        return [signal_and_noise(a, b)]


def _are_classes(evidence: Evidence, name: str) -> bool:
    if evidence.ends_in(name, "NonZero", "Compress", "Unique", within=4):  # a list of places
        return False
    is_chosen = evidence.ends_in(name, "ArgMax", "TopK", "LinearClassifier", "Greater", within=3)
    return bool(is_chosen or evidence.forced or _NAMED.search(name))


def _problem_type(evidence: Evidence) -> Any:
    return evidence.stated.config.get("problem_type")


def _scores(evidence: Evidence, name: str, x: Array) -> tuple[str, str] | None:
    """The reason for taking `x` for class scores, and their form."""
    if (width := _class_count(evidence, x)) is None:
        return None
    if _problem_type(evidence) == "regression" and not evidence.forced:
        return None
    sign = _sign_of_classes(evidence, name, width)
    if is_probability(x) and evidence.ends_in(name, "Sigmoid", within=2):
        # A Sigmoid also bounds coordinates and levels, so it takes a second sign.
        if width == 1 and evidence.states and not sign:
            sign = f"{name} is one score for each frame of a stream"
        form = "binary" if width == 1 else "labels"
        return (f"{sign}, from a Sigmoid", form) if sign else None
    if width == 1:
        is_named = re.search("logit|prob", name, re.IGNORECASE) or evidence.forced
        return (f"{name} is one score", "binary") if is_named else None
    if last := evidence.ends_in(name, "Softmax", "LogSoftmax"):
        return f"{name} ends in a {last}", "top1"
    if sums_to_one(x.reshape(-1, width)):
        return f"{name} sums to one", "top1"
    is_multiple = _problem_type(evidence) == "multi_label_classification"
    return (sign, "labels" if is_multiple else "top1") if sign else None


def _class_count(evidence: Evidence, x: Array) -> int | None:
    """None unless it has one row of scores for each sample or each token."""
    tokens = evidence.batch.feeds[evidence.tokens].shape if evidence.tokens else None
    if x.ndim == 3 and (x.shape[:2] == tokens or (evidence.forced and x.shape[2] > 1)):
        return int(x.shape[2])
    if any(size > 1 for size in x.shape[2:]):
        return None
    # One score for each token or anchor is no list of classes.
    if (x.shape == tokens or x.ndim == 3) and x[0].size > 1 and not evidence.forced:
        return None
    return int(x[0].size if x.ndim > 1 or len(x) == evidence.batch.size else len(x))


def _sign_of_classes(evidence: Evidence, name: str, width: int) -> str | None:
    if evidence.forced or (_NAMED.search(name) and not _FEATURES.search(name)):
        return f"{name} is named as the scores of {'one class' if width == 1 else 'classes'}"
    if _FEATURES.search(name):
        return None
    if len(evidence.classes) == width:
        return f"the model names the {width:,} classes of {name}"
    labels = evidence.batch.labels
    if labels is not None and labels.dtype.kind in "biu" and labels.max(initial=0) <= width:
        return f"the data has labels for the {width:,} values of {name}"
    return None
