"""A decoder that writes token after token through its own cache, after any encoder.

A candidate is led along the original's tokens, so that the two give logits for the same text.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np

from quantcli.config.data import Data
from quantcli.data.batches import Batches
from quantcli.data.companions import Companions
from quantcli.data.generation import MOST_GENERATED, Generation, OneByOne, token_ids
from quantcli.data.steps import record_steps
from quantcli.data.text import DECODER_TEXT
from quantcli.model.driver import Driver, Graphs, Pair, Sessions
from quantcli.model.outputs import Results
from quantcli.numerics.arrays import Array
from quantcli.runtime.decoding import DECODER, ENCODER, Generator, Graph, State, Trace
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import Runtime, Session, input_specs
from quantcli.system.errors import DataError, ModelError

_MADE_UP_TEXTS = 3
# The tokens of a made-up prompt, and those that follow it through the cache.
_RANDOM_PROMPT, _RANDOM_STEPS = 8, 4


class Decoded(Results):
    """Logits along a `prompt` and the `tokens` after it."""

    def __init__(self, logits: Array, prompt: Sequence[int], trace: Trace) -> None:
        super().__init__({"logits": logits[None]}, trace.seconds)
        self.prompt, self.tokens = prompt, trace.tokens


class Generated(Decoded):
    """For what an encoder was given. The `text` that the model writes by itself takes a run."""

    write: Callable[[], str]

    @cached_property
    def text(self) -> str:
        return self.write()


@dataclass(frozen=True)
class _MadeUp(Batch):
    """Its tokens are drawn before the size of the vocabulary is known."""

    draws: tuple[int, ...] = ()


class Generating(Driver):
    main = DECODER

    def __init__(self, graphs: Graphs, settings: Data) -> None:
        super().__init__(graphs, settings)
        self._settings, self._companions = settings, Companions(graphs[DECODER])
        self._inputs = {part: input_specs(source.model) for part, source in graphs.items()}
        self.has_encoder = ENCODER in graphs
        if self.has_encoder:
            self.entry, self.task = ENCODER, "generation"
        else:
            self.entry, self.task, self.sample_inputs = DECODER, "language-model", DECODER_TEXT

    @classmethod
    def recognise(cls, path: Path, graphs: Graphs, settings: Data) -> Self | None:
        return cls(graphs, settings) if DECODER in graphs else None

    @cached_property
    def generation(self) -> Generation:
        return Generation(self._companions, self._settings)

    @cached_property
    def _head_size(self) -> int | None:
        return self._companions.head_size

    def generator(self, sessions: Sessions) -> Generator:
        graphs = {part: Graph(sessions[part], inputs) for part, inputs in self._inputs.items()}
        return Generator(graphs, self._head_size)

    def task_of(self, part: str) -> str:
        return "none" if part == ENCODER else "language-model"

    def can_fix(self, part: str, input_name: str) -> bool:
        """A decoder's tokens, masks and caches differ in length from step to step."""
        return part == ENCODER or input_name.startswith("encoder_")

    def samples(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        return OneByOne(batches, (lambda batch: batch) if self.has_encoder else _unpadded)

    def made_up(self, seed: int, runtime: Runtime) -> Sequence[Batch]:
        """Random tokens, after the made-up inputs of any encoder."""
        rng = np.random.default_rng(seed)
        draws = rng.integers(1 << 30, size=(_MADE_UP_TEXTS, _RANDOM_PROMPT + _RANDOM_STEPS))
        feeds: Iterable[Mapping[str, Array]] = ({"input_ids": row[None]} for row in draws)
        if self.has_encoder:
            feeds = (batch.feeds for batch in OneByOne(super().made_up(seed, runtime)))
        batches = [
            _MadeUp(fed, 1, "made-up inputs", draws=tuple(row.tolist()))
            for row, fed in zip(draws, feeds, strict=False)
        ]
        sessions = {k: Session(x.model, runtime, packed=False) for k, x in self.graphs.items()}
        try:
            self.run(sessions, batches[0])
        except ModelError as error:
            raise DataError(str(error)) from error
        return batches

    def fed(self, load: Callable[[], Sessions], batches: Batches) -> Mapping[str, Batches]:
        return record_steps(self.generator(load()), self.generation, batches)

    def run(self, sessions: Sessions, batch: Batch) -> Results:
        generator = self.generator(sessions)
        state, spent = begun(generator, batch)
        if isinstance(batch, _MadeUp):
            vocabulary = generator.step([0], state)[0].shape[-1]
            ids = [draw % vocabulary for draw in batch.draws]
            trace = generator.trace(state, ids[:_RANDOM_PROMPT], ids[_RANDOM_PROMPT:], (), spent)
            return Decoded(trace.logits, ids[:_RANDOM_PROMPT], trace)
        prompt, forced = self.generation.script(generator, batch, state)
        trace = generator.trace(state, prompt, forced, self.generation.ends, spent)
        if not self.has_encoder:
            return Decoded(trace.logits, prompt, trace)
        results = Generated(trace.logits[len(prompt) - 1 :], prompt, trace)
        results.write = partial(self.generation.text, trace.tokens)
        return results

    def follow(self, sessions: Sessions, batch: Batch, want: Results, last: Pair | None) -> Results:
        assert isinstance(want, Decoded)
        generator, prompt = self.generator(sessions), want.prompt
        state, spent = begun(generator, batch)
        trace = generator.trace(state, prompt, want.tokens, (), spent)
        if not isinstance(want, Generated):
            return Decoded(trace.logits, prompt, trace)
        results = Generated(trace.logits[len(prompt) - 1 :], prompt, trace)
        results.write = want.write
        if results["logits"][0].argmax(1).tolist() != want.tokens:
            results.write = partial(self.written, generator, state, prompt)
        return results

    def written(
        self, generator: Generator, state: State, prompt: Sequence[int], most: int = MOST_GENERATED
    ) -> str:
        """The text that a model continues `prompt` with, in at most so many tokens."""
        tokens = generator.trace(state, prompt, [None] * most, self.generation.ends).tokens
        return self.generation.text(tokens)


def begun(generator: Generator, batch: Batch) -> tuple[State, float]:
    """The state before the first token, and the seconds that any encoder took."""
    started = generator.clock()
    return generator.begin(batch), generator.clock() - started


def _unpadded(batch: Batch) -> Batch:
    return replace(batch, feeds={"input_ids": np.array([token_ids(batch)])})
