"""Ranking, as by a reranker: one score for each sample, in the same order."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.record import Answer
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.evaluate.tasks.task import Finding, Task
from quantcli.model.outputs import Outputs
from quantcli.runtime.samples import Batch


class Ranking(Task):
    name, needs = "ranking", "one score for each sample"
    # Scores in a random order agree on half of the pairs.
    measure, least_agreement = "of pairs in the same order", 0.9
    quotes_data = False
    # Users also hold the scores to a threshold, so they are judged as numbers too.
    replaces_measure = False

    @classmethod
    def stated_by(cls, evidence: Evidence) -> str | None:
        reason = evidence.stated.architecture("ForSequenceClassification")
        if reason and "logits" in evidence.results:
            return f"{reason}, and it gives one score"
        return None

    @classmethod
    def recognise(cls, evidence: Evidence) -> Self | None:
        """Nothing in one score shows that it orders candidates."""
        for name, x in evidence.floats(1, 2) if evidence.forced else ():
            if x.size == len(x) == evidence.batch.size:
                return cls(evidence, f"{name} is one score", name)
        return None

    def findings(self, want: Outputs, got: Outputs, batch: Batch) -> Iterator[Finding]:
        scores = (side[self.outputs[0]].ravel().tolist() for side in (want, got))
        for before, after in zip(*scores, strict=True):
            answers = partial(_answers, before, after)
            yield Finding((1, 1), abs(after - before), answers, (before, after))

    def summary(self, sums: Sums, details: Sequence[Any], seed: int) -> dict[str, Any]:
        """Pairs that the original ties have no order to keep, and one that is tied anew is half."""
        before, after = (np.sign(np.subtract.outer(x, x)) for x in np.transpose(details))
        ordered = before != 0
        if not ordered.any():
            problem = "the original gives every sample the same score"
            return {"agreement": None, "interval": None, "problem": problem}
        kept = Sums(2)
        kept.add(np.stack([((before * after + 1) / 2 * ordered).sum(1), ordered.sum(1)], 1))
        return {"agreement": np.divide(*kept.total), "interval": kept.interval(np.divide, seed)}


def _answers(before: float, after: float) -> tuple[Answer, Answer]:
    return Answer(text=f"score {before:.4g}"), Answer(text=f"score {after:.4g}")
