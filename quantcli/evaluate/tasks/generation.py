"""An encoder with a decoder: both models follow the original's output, and then write their own."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.record import Answer
from quantcli.evaluate.tasks.ctc import edits
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.evaluate.tasks.language import LanguageModel, loss_of
from quantcli.evaluate.tasks.task import Finding, Loss
from quantcli.model.generating import Generated
from quantcli.model.outputs import Outputs
from quantcli.runtime.samples import Batch


class Generation(LanguageModel):
    name, needs = "generation", "a folder with an encoder and a decoder"

    def __init__(self, evidence: Evidence, reason: str, output: str) -> None:
        super().__init__(evidence, reason, output)
        self._ids = None  # any that are fed are the encoder's

    @classmethod
    def stated_by(cls, evidence: Evidence) -> str | None:
        return None

    @classmethod
    def recognise(cls, evidence: Evidence) -> Self | None:
        if not isinstance(evidence.outputs, Generated):
            return None
        return cls(evidence, "its decoder writes tokens for what its encoder is given", "logits")

    def findings(self, want: Outputs, got: Outputs, batch: Batch) -> Iterator[Finding]:
        assert isinstance(want, Generated) and isinstance(got, Generated)
        (found,) = super().findings(want, got, replace(batch, feeds={}))
        before, after = (re.findall(r"[\w']+", x.text.lower()) for x in (want, got))
        changed = edits(before, after)
        yield Finding(
            (*found.counts, changed, len(before)),
            found.change + changed / max(len(before), 1),
            partial(_answers, want.text, got.text),
        )

    def own_loss(self, want: Outputs, got: Outputs, batch: Batch) -> list[Loss]:
        """Of the logits alone, so the candidate need not write a text of its own."""
        (found,) = super().findings(want, got, replace(batch, feeds={}))
        return [loss_of(found.counts)]

    def summary(self, sums: Sums, details: Sequence[Any], seed: int) -> dict[str, Any]:
        *_, changed, words = sums.total
        return super().summary(sums, details, seed) | {"words_changed": changed / max(words, 1)}


def _answers(before: str, after: str) -> tuple[Answer, Answer]:
    return Answer(text=before), Answer(text=after)
