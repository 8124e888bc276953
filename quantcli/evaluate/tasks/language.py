"""Language models: the same distribution of the next token."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.record import Answer
from quantcli.evaluate.tasks.evidence import Evidence, log_softmax, unpadded
from quantcli.evaluate.tasks.task import Finding, Loss, Task, Usage
from quantcli.model.outputs import Outputs
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch
from quantcli.runtime.states import is_cache

_SMALLEST_VOCABULARY = 64
# So many logits stay in the processor's cache.
_LOGITS_AT_ONCE, _SHORT = 1 << 17, 48
# A masked model mostly repeats its input, and has no next token to be perplexed by.
_REPEATS = 0.5
# On a single token, each call of a node takes a far larger share of the time. A lower price gives
# less KL and slower tokens; `make bench-language` shows both.
TOKEN_BY_TOKEN = Usage(node_price=10, rows_per_run=1, methods=("hadamard",))


class LanguageModel(Task):
    name, needs = "language-model", "logits of [samples, tokens, vocabulary]"
    measure, least_agreement = "same top token", 0.7
    answers_throughout = True

    def __init__(self, evidence: Evidence, reason: str, output: str) -> None:
        super().__init__(evidence, reason, output)
        x, name = evidence.results[output], evidence.tokens
        ids = evidence.batch.feeds[name] if name else np.zeros(0)
        causal = ids.shape == x.shape[:2] and (x.argmax(2) == ids).mean() < _REPEATS
        self._ids = name if causal or any(map(is_cache, evidence.outputs)) else None
        if self._ids is not None:
            self.usage = TOKEN_BY_TOKEN
        shapes = [v.shape for v in evidence.model.graph.inputs if v.name == name and v.shape]
        self._has_free_length = not any(isinstance(shape[-1], int) for shape in shapes)

    @classmethod
    def stated_by(cls, evidence: Evidence) -> str | None:
        reason = evidence.stated.architecture("ForCausalLM", "LMHeadModel", "ForMaskedLM")
        return reason if "logits" in evidence.results else None

    @classmethod
    def recognise(cls, evidence: Evidence) -> Self | None:
        for name, x in evidence.floats(3):
            width = x.shape[2]
            known = width >= _SMALLEST_VOCABULARY and width in evidence.table_heights
            last_layer = "logit" in name.lower() or evidence.ends_in(
                name, "MatMul", "Gemm", within=2
            )
            is_forced = evidence.forced and (name == "logits" or "logits" not in evidence.results)
            if is_forced or (evidence.tokens and known and last_layer):
                return cls(evidence, f"{name} scores the {width:,} tokens that it can be fed", name)
        return None

    def findings(self, want: Outputs, got: Outputs, batch: Batch) -> Iterator[Finding]:
        a, b = want[self.outputs[0]], got[self.outputs[0]]
        ids = batch.feeds[self._ids] if self._ids else None
        for index, kept in enumerate(unpadded(batch, a.shape)):
            known = ids is not None and ids.shape == a.shape[:2]
            following = ids[index][kept][1:] if ids is not None and known else np.zeros(0, int)
            yield token_finding(a[index], b[index], np.flatnonzero(kept), following)

    def summary(self, sums: Sums, details: Sequence[Any], seed: int) -> dict[str, Any]:
        _, tokens, kl, before, after, predicted, *_ = sums.total
        found = {
            "kl": kl / max(tokens, 1),
            "kl_interval": sums.interval(lambda _, n, x, *__: x / n, seed),
        }
        if predicted:
            found["perplexity_before"] = math.exp(min(before / predicted, 700))
            found["perplexity_after"] = math.exp(min(after / predicted, 700))
        return found

    def shortened(self, batch: Batch) -> Batch:
        if self._ids is None or not self._has_free_length:
            return batch
        shape = batch.feeds[self._ids].shape
        feeds = {k: x[:, :_SHORT] if x.shape == shape else x for k, x in batch.feeds.items()}
        starts = all(
            x.size == 0 for name, x in batch.feeds.items() if is_cache(name) and x.ndim > 2
        )
        return replace(batch, feeds=feeds) if starts else batch

    def own_loss(self, want: Outputs, got: Outputs, batch: Batch) -> list[Loss]:
        return [loss_of(np.sum([x.counts for x in self.findings(want, got, batch)], 0))]


def loss_of(counts: Sequence[float]) -> Loss:
    """From those of a `token_finding`: half the KL, which is on the scale of other losses."""
    _, tokens, kl, *_ = counts
    return tokens, kl / 2


def token_finding(want: Array, got: Array, positions: Array, following: Array) -> Finding:
    kl, best, surprise = np.zeros(len(positions)), np.zeros((2, len(positions)), int), np.zeros(2)
    count = -(-_LOGITS_AT_ONCE // want.shape[-1])
    for start in range(0, len(positions), count):
        part = slice(start, start + count)
        a, b = log_softmax(want[positions[part]]), log_softmax(got[positions[part]])
        kl[part] = np.einsum("tv,tv->t", np.exp(a), a - b).clip(0)
        best[:, part], ids = (a.argmax(1), b.argmax(1)), following[part]
        surprise -= [x[np.arange(len(ids)), ids % a.shape[1]].sum(dtype=float) for x in (a, b)]
    counts = (best[0] == best[1]).sum(), len(kl), kl.sum(), *surprise, len(following)
    return Finding(counts, float(kl.sum()) / max(len(kl), 1), partial(_answers, kl, best))


def _answers(kl: Array, best: Array) -> tuple[Answer, Answer]:
    at = int(kl.argmax())
    after = f"token {best[1, at]}, at a KL of {kl[at]:.3g}"
    return Answer(text=f"token {best[0, at]} at position {at}"), Answer(text=after)
