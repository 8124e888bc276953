"""Judging two models as they generate: through their own caches, and with all their graphs."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from quantcli.data.generation import Generation, one_by_one, token_ids
from quantcli.evaluate.latency import latency_of
from quantcli.evaluate.outputs import Outputs, Results
from quantcli.evaluate.record import GenerationRecord, LatencyRecord
from quantcli.evaluate.tasks.generation import Generated
from quantcli.evaluate.tasks.language import token_finding
from quantcli.runtime.decoding import DECODER, ENCODER, Generator, State, Trace
from quantcli.runtime.samples import Batch
from quantcli.system.progress import step

_PROMPT_TOKENS, _SHOWN_TOKENS = 16, 24
_FEWEST_PREFILLS = 5
# In a made-up prompt, and after it.
_RANDOM_TOKENS = (8, 4)


class Duet:
    """Runs an original and a candidate on the same samples, and keeps what the report needs."""

    def __init__(self, original: Generator, candidate: Generator, generation: Generation) -> None:
        self._models, self._generation = (original, candidate), generation
        self._has_encoder = ENCODER in original.graphs
        self._seconds: list[tuple[list[float], list[float]]] = []
        self._counts = np.zeros(6)
        self._shown: tuple[str, str, str] | None = None
        self._last: tuple[Batch, Sequence[int]] | None = None

    def run(self, batches: Sequence[Batch], count: int) -> Iterator[tuple[Outputs, Outputs, Batch]]:
        """The two models' logits, for each of the first `count` samples."""
        with step("Generating with both models", count) as advance:
            for batch in islice(one_by_one(batches), count):
                yield self._sample(batch)
                advance(1)

    def _sample(self, batch: Batch) -> tuple[Outputs, Outputs, Batch]:
        (original, candidate), generation = self._models, self._generation
        first, spent = _begun(original, batch)
        prompt, forced = generation.script(original, batch, first)
        want = original.trace(first, prompt, forced, generation.ends, spent)
        second, spent = _begun(candidate, batch)
        got = candidate.trace(second, prompt, want.tokens, (), spent)
        self._seconds.append((want.seconds, got.seconds))
        self._last = batch, prompt
        if not self._has_encoder:
            self._add_cached(want, got, len(prompt))
            self._shown = self._shown or self._continued(prompt[:_PROMPT_TOKENS], first)
            ids = {"input_ids": np.array([token_ids(batch)])}
            before, after = (Results({"logits": x.logits[None]}) for x in (want, got))
            return before, after, Batch(ids, 1, batch.source)
        logits = [x.logits[len(prompt) - 1 :] for x in (want, got)]
        if logits[1].argmax(1).tolist() != want.tokens:
            got = candidate.trace(second, prompt, forced, generation.ends)
        texts = generation.text(want.tokens), generation.text(got.tokens)
        self._shown = self._shown or (batch.source, *texts)
        return Generated(logits[0], texts[0]), Generated(logits[1], texts[1]), batch

    def _add_cached(self, want: Trace, got: Trace, prompt: int) -> None:
        places, following = np.arange(prompt, len(want.logits)), np.array(want.tokens[1:-1], int)
        if len(places):
            self._counts += token_finding(want.logits, got.logits, places, following).counts

    def _continued(self, prompt: Sequence[int], state: State) -> tuple[str, str, str]:
        text, ends = self._generation.text, self._generation.ends
        traces = [x.trace(state, prompt, [None] * _SHOWN_TOKENS, ends) for x in self._models]
        return text(prompt), text(traces[0].tokens), text(traces[1].tokens)

    def latency(self, note: str = "") -> LatencyRecord | None:
        """Of all the steps of each sample together. The first sample also allocates memory."""
        pairs = [(sum(a), sum(b)) for a, b in self._seconds[1:] or self._seconds]
        return latency_of(pairs, self._models[0].graphs[DECODER].session, note)

    def _prefills(self) -> list[tuple[float, float]]:
        """One for each sample but the first. If those are too few, the last prompt runs again."""
        assert self._last is not None
        batch, prompt = self._last

        def seconds(model: Generator) -> float:
            state, spent = _begun(model, batch)
            return model.trace(state, prompt, [None], (), spent).seconds[0]

        pairs = [(a[0], b[0]) for a, b in self._seconds[1:]]
        while len(pairs) < _FEWEST_PREFILLS:
            pairs.append((seconds(self._models[0]), seconds(self._models[1])))
        return pairs

    def record(self, timed: bool, note: str = "") -> GenerationRecord:
        assert self._shown is not None
        steps = [pair for a, b in self._seconds for pair in zip(a[1:], b[1:], strict=True)]
        session, cached = self._models[0].graphs[DECODER].session, dict[str, Any]()
        same, tokens, kl, before, after, predicted = self._counts.tolist()
        if tokens and math.isfinite(kl):
            cached = {"kl_cached": kl / tokens, "agreement_cached": same / tokens}
        if cached and predicted:
            cached["perplexity_cached_before"] = math.exp(min(before / predicted, 700))
            cached["perplexity_cached_after"] = math.exp(min(after / predicted, 700))
        return GenerationRecord(
            prefill=latency_of(self._prefills(), session, note) if timed else None,
            decode=latency_of(steps, session, note) if timed and steps else None,
            cached_tokens=int(tokens),
            **cached,
            prompt=self._shown[0],
            text_before=self._shown[1],
            text_after=self._shown[2],
        )

    def through_cache(self, batches: Sequence[Batch], timed: bool, note: str) -> GenerationRecord:
        """For a model of one graph, whose drift is measured without its cache."""
        for _ in self.run(batches, len(batches)):
            pass
        return self.record(timed, note)


def along_random_tokens(
    original: Generator, candidate: Generator, batches: Sequence[Batch], seed: int
) -> Iterator[tuple[Outputs, Outputs, Batch]]:
    """Both models' logits for a random prompt, and for a few more tokens through their caches."""
    rng = np.random.default_rng(seed)
    for batch in batches:
        first = original.begin(batch)
        vocabulary = original.step([0], first)[0].shape[-1]
        prompt, following = (rng.integers(vocabulary, size=n).tolist() for n in _RANDOM_TOKENS)
        want = original.trace(first, prompt, following)
        got = candidate.trace(candidate.begin(batch), prompt, following)
        yield Results({"logits": want.logits[None]}), Results({"logits": got.logits[None]}), batch


def _begun(generator: Generator, batch: Batch) -> tuple[State, float]:
    started = time.perf_counter()
    return generator.begin(batch), time.perf_counter() - started
