"""Embeddings: the same direction for each sample's vector, and the same nearest neighbours."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.record import Answer
from quantcli.evaluate.tasks.evidence import Evidence, unpadded
from quantcli.evaluate.tasks.task import Finding, Loss, Task, signal_and_noise
from quantcli.model.outputs import Outputs
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch

_NEIGHBOURS = 5
_NARROWEST = 8
# The first that an output's name fits decides which output is the embedding.
_NAMES = ("sentence_embed", "embed", "last_hidden", "hidden", "feat", "pool")
# By sentence-transformers' names. Each takes the [tokens, width] of one text, without padding.
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda rows: rows.mean(0),
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
    "max": lambda rows: rows.max(0),
    "weightedmean": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1)),
}


class Embedding(Task):
    name, needs = "embedding", "vectors of [samples, width] or [samples, tokens, width]"
    measure, least_agreement = "nearest neighbours kept", 0.8
    quotes_data = False

    def __init__(self, evidence: Evidence, reason: str, output: str) -> None:
        super().__init__(evidence, reason, output)
        self._modes = ["mean"]
        if evidence.results[output].ndim == 3:
            modes, source = evidence.stated.pooling or ([], "")
            if known := [mode for mode in modes if mode in _POOLINGS]:
                self._modes = known
                self.sources.append(f"Its pooling is {' and '.join(known)}, as {source} says.")
            else:
                self.sources.append("Its tokens are averaged, since no file states a pooling.")

    @classmethod
    def stated_by(cls, evidence: Evidence) -> str | None:
        return "modules.json lists a Pooling module" if evidence.stated.pooling else None

    @classmethod
    def recognise(cls, evidence: Evidence) -> Self | None:
        wide = {k: x for k, x in evidence.floats(2, 3) if x.shape[-1] >= _NARROWEST}
        for word in _NAMES:
            for name in (name for name in wide if re.search(word, name, re.IGNORECASE)):
                return cls(evidence, f"{name} is named as a vector of features", name)
        for name, x in wide.items():
            if evidence.forced or np.allclose(np.linalg.norm(x, axis=-1), 1, atol=1e-3):
                return cls(evidence, f"{name} holds vectors of unit length", name)
        return None

    def _pooled(self, outputs: Outputs, batch: Batch) -> Array:
        x = outputs[self.outputs[0]].astype(np.float64)
        if x.ndim == 3:
            masks = zip(x, unpadded(batch, x.shape), strict=True)
            texts = [rows[kept] if kept.any() else rows for rows, kept in masks]
            x = np.hstack([[_POOLINGS[mode](rows) for rows in texts] for mode in self._modes])
        return np.asarray(x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300))

    def findings(self, want: Outputs, got: Outputs, batch: Batch) -> Iterator[Finding]:
        for a, b in zip(self._pooled(want, batch), self._pooled(got, batch), strict=True):
            cosine = 1 - float(np.square(a - b).sum()) / 2
            yield Finding(
                (cosine, 1), 1 - cosine, partial(_answers, cosine), np.array([a, b], np.float32)
            )

    def summary(self, sums: Sums, details: Sequence[Any], seed: int) -> dict[str, Any]:
        total, count = sums.total
        found = {"mean_cosine": total / count, "worst_cosine": float(sums.least[0])}
        # Among few samples, five neighbours would be nearly all of them.
        if (neighbours := min(_NEIGHBOURS, (len(details) - 1) // 3)) < 1:
            problem = "it takes four samples to compare their neighbours"
            return found | {"agreement": None, "interval": None, "problem": problem}
        originals, changed = np.stack(details, 1)
        before = _similarities(originals, originals)
        # A search is among the candidate's vectors, or in an index that the original has made.
        searches = (_similarities(changed, index) for index in (changed, originals))
        shares = min((_kept(before, after, neighbours) for after in searches), key=np.sum)
        kept = Sums(2)
        kept.add(np.stack([shares, np.ones_like(shares)], 1))
        return found | {"agreement": shares.mean(), "interval": kept.interval(np.divide, seed)}

    def own_loss(self, want: Outputs, got: Outputs, batch: Batch) -> list[Loss]:
        """Each token counts, and not only their mean, since users pool in other ways too."""
        a, b = want[self.outputs[0]], got[self.outputs[0]]
        rows = [signal_and_noise(self._pooled(want, batch), self._pooled(got, batch))]
        if a.ndim == 3:
            kept = unpadded(batch, a.shape)
            rows.append(signal_and_noise(a[kept], b[kept]))
        return rows


def _similarities(queries: Array, index: Array) -> Array:
    """No sample is its own neighbour."""
    return np.asarray(queries @ index.T - 3 * np.eye(len(index), dtype=np.float32))


def _kept(before: Array, after: Array, neighbours: int) -> Array:
    """Judged by similarity and not by index, so that swapping two equal samples is no loss."""
    nearest = np.argpartition(after, -neighbours, axis=1)[:, -neighbours:]
    needed = np.partition(before, -neighbours, axis=1)[:, -neighbours, None] - 1e-6
    return np.asarray((np.take_along_axis(before, nearest, 1) >= needed).mean(1))


def _answers(cosine: float) -> tuple[Answer, Answer]:
    return Answer(text="cosine 1"), Answer(text=f"cosine {cosine:.5f}")
