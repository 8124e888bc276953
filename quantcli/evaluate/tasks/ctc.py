"""CTC, as in reading text or speech: the same lines after greedy decoding."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.record import Answer
from quantcli.evaluate.tasks.evidence import Evidence, log_softmax, sums_to_one
from quantcli.evaluate.tasks.task import Finding, Loss, Task, hellinger
from quantcli.model.outputs import Outputs
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch

_FEWEST_FRAMES, _FEWEST_SYMBOLS = 8, 10
# The share of frames in which a trained model says nothing.
_BLANK_SHARE = 0.25


class Ctc(Task):
    name, needs = "ctc", "scores of [samples, frames, symbols] or [frames, samples, symbols]"
    measure, least_agreement = "same lines", 0.8
    answers_throughout = True

    def __init__(self, evidence: Evidence, reason: str, output: str, blank: int) -> None:
        super().__init__(evidence, reason, output)
        x, size = evidence.results[output], evidence.batch.size
        self._blank, self._probabilities = blank, sums_to_one(x)
        self._frames_first = x.shape[1] == size != x.shape[0]
        letters = evidence.model.metadata_props.get("character", "").rstrip("\n")  # PaddleOCR's
        self.classes = ("", *letters.split("\n"), " ") if letters else self.classes

    @classmethod
    def stated_by(cls, evidence: Evidence) -> str | None:
        reason = evidence.stated.architecture("ForCTC")
        return reason if "logits" in evidence.results else None

    @classmethod
    def recognise(cls, evidence: Evidence) -> Self | None:
        for name, x in evidence.floats(3):
            best = x.argmax(2)
            blank, source = _blank(evidence, best, x.shape[2])
            large = max(x.shape[:2]) >= _FEWEST_FRAMES and x.shape[2] >= _FEWEST_SYMBOLS
            scores = evidence.ends_in(name, "Softmax", "LogSoftmax") or evidence.ends_in(
                name, "Gemm", "MatMul", within=2
            )
            mostly_blank = (best == blank).mean() >= _BLANK_SHARE
            if evidence.forced or (large and scores and mostly_blank and not evidence.tokens):
                reason = f"{name} scores {x.shape[2]:,} symbols in each frame, and many are blank"
                task = cls(evidence, reason, name, blank)
                task.sources.append(f"Its blank is symbol {blank}, {source}.")
                return task
        return None

    def _lines(self, outputs: Outputs) -> Iterator[list[int]]:
        best = outputs[self.outputs[0]].argmax(2)
        for ids in best.T if self._frames_first else best:
            yield ids[(np.diff(ids, prepend=-1) != 0) & (ids != self._blank)].tolist()

    def findings(self, want: Outputs, got: Outputs, batch: Batch) -> Iterator[Finding]:
        for a, b in zip(self._lines(want), self._lines(got), strict=True):
            count = edits(a, b)
            yield Finding((count == 0, 1, count, len(a)), count, partial(self._answers, a, b))

    def _answers(self, want: list[int], got: list[int]) -> tuple[Answer, Answer]:
        first, second = (
            ("" if self.classes else " ").join(map(self.label, x)) for x in (want, got)
        )
        return Answer(text=first), Answer(text=second)

    def summary(self, sums: Sums, details: Sequence[Any], seed: int) -> dict[str, Any]:
        _, _, count, characters = sums.total
        if not characters:
            return {"problem": "the original reads nothing in the data"}
        return {"character_edits": count / characters}

    def own_loss(self, want: Outputs, got: Outputs, batch: Batch) -> list[Loss]:
        a, b = (self._softened(side[self.outputs[0]]) for side in (want, got))
        return [(a.shape[0] * a.shape[1], hellinger(a, b))]

    def _softened(self, x: Array) -> Array:
        return x if self._probabilities else np.exp(log_softmax(x))


def _blank(evidence: Evidence, best: Array, symbols: int) -> tuple[int, str]:
    """The symbol for nothing, and how that is known."""
    stated = evidence.stated.config.get("pad_token_id")
    if type(stated) is int and 0 <= stated < symbols:
        return stated, "the pad_token_id in config.json"
    blank = max((0, symbols - 1), key=lambda symbol: (best == symbol).sum())
    return blank, "the more frequent of the first and the last"


def edits(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Levenshtein's distance."""
    if first == second:
        return 0
    steps = row = np.arange(len(second) + 1)
    for done, item in enumerate(first, 1):
        replaced = row[:-1] + np.array([item != other for other in second], int)
        row = np.minimum.accumulate(np.r_[done, np.minimum(row[1:] + 1, replaced)] - steps) + steps
    return int(row[-1])
