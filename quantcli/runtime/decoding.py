"""Running a decoder token by token through its own cache, after its encoder if it has one."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch, InputSpec
from quantcli.runtime.session import Session
from quantcli.runtime.states import empty_cache, is_cache, stem_of
from quantcli.system.errors import ModelError

# The graphs of a model, by their part. A merged decoder is `DECODER` alone.
ENCODER, DECODER, CACHED_DECODER = "encoder", "decoder", "decoder with a cache"
BRANCH_SWITCH = "use_cache_branch"


@dataclass(frozen=True)
class Graph:
    session: Session
    inputs: Sequence[InputSpec]


@dataclass(frozen=True)
class State:
    """The tokens so far, and what the encoder and the last step left, by the stems of its names."""

    source: str
    tokens: tuple[int, ...] = ()
    arrays: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Trace:
    """`logits` has a row for each token of the prompt, and for all `tokens` but the last."""

    tokens: list[int]
    logits: Array
    # Of the encoder and the prompt together, and then of each further step.
    seconds: list[float]


class Generator:
    """One sample at a time. `head_size` is for caches whose shape leaves it open."""

    def __init__(self, graphs: Mapping[str, Graph], head_size: int | None) -> None:
        self.graphs, self._head_size = graphs, head_size
        self.clock = graphs[DECODER].session.clock
        self.has_cache = any(is_cache(x.name) for x in graphs[self.part_for(later=True)].inputs)

    def part_for(self, later: bool) -> str:
        return CACHED_DECODER if later and CACHED_DECODER in self.graphs else DECODER

    def begin(self, batch: Batch) -> State:
        if ENCODER not in self.graphs:
            return State(batch.source)
        made = self.graphs[ENCODER].session.run(batch)
        named = {"encoder_hidden_states": next(iter(made.values())), **made}
        named |= {f"encoder_{name}": x for name, x in batch.feeds.items() if "mask" in name}
        return State(batch.source, (), {stem_of(name): x for name, x in named.items()})

    def feeds(self, ids: Sequence[int], state: State) -> dict[str, Array]:
        """For the graph that takes `ids` after `state`."""
        seen, found = len(state.tokens), {}
        positions = np.arange(seen, seen + len(ids))
        for spec in (x for x in self.graphs[self.part_for(seen > 0)].inputs if not x.optional):
            if spec.name == BRANCH_SWITCH:
                value = np.array([seen > 0])
            elif stem_of(spec.name) in state.arrays:
                value = state.arrays[stem_of(spec.name)]
            elif is_cache(spec.name) and spec.shape:
                value = empty_cache(spec, 1, self._head_size)
            elif "mask" in spec.name and "encoder" not in spec.name:
                value = np.ones((1, seen + len(ids)))
            elif "position" in spec.name:
                value = positions if len(spec.shape or ()) == 1 else positions[None]
            elif spec.name.endswith(("ids", "tokens")) and "type" not in spec.name:
                value = np.array([ids])
            else:
                raise ModelError(
                    f"The decoder takes {spec.name!r}, which is no token, mask, position, cache or "
                    "output of the encoder. Quantize each graph alone, from .npz files."
                )
            found[spec.name] = value.astype(spec.dtype, copy=False)
        return found

    def step(self, ids: Sequence[int], state: State) -> tuple[Array, State]:
        """The logits after each of `ids`, and the state with them."""
        tokens, later = (*state.tokens, *ids), self.has_cache and bool(state.tokens)
        feeds = self.feeds(ids, state) if later else self.feeds(tokens, replace(state, tokens=()))
        made = self.graphs[self.part_for(later)].session.run(Batch(feeds, 1, state.source))
        logits = made.pop("logits" if "logits" in made else next(iter(made)))
        # The keys and values of the encoder's output are computed in the first step only.
        fresh = (
            k for k in made if is_cache(k) and not (later and ("encoder" in k or "cross" in k))
        )
        arrays = {**state.arrays, **{stem_of(name): made[name] for name in fresh}}
        return logits.reshape(-1, logits.shape[-1])[-len(ids) :], State(
            state.source, tokens, arrays
        )

    def steps(
        self,
        state: State,
        prompt: Sequence[int],
        forced: Iterable[int | None],
        ends: Collection[int] = (),
    ) -> Iterator[tuple[Array, int, State]]:
        """Each step's logits, next token and state. A forced token of None is the likeliest one."""
        ids = prompt
        for given in forced:
            logits, state = self.step(ids, state)
            token = int(logits[-1].argmax()) if given is None else given
            yield logits, token, state
            if given is None and token in ends:
                return
            ids = [token]

    def trace(
        self,
        state: State,
        prompt: Sequence[int],
        forced: Iterable[int | None],
        ends: Collection[int] = (),
        spent: float = 0.0,
    ) -> Trace:
        """`spent` is the encoder's time."""
        tokens, rows, clock = [], [], [self.clock() - spent]
        for logits, token, _ in self.steps(state, prompt, forced, ends):
            clock.append(self.clock())
            tokens.append(token)
            rows.append(logits)
        return Trace(tokens, np.concatenate(rows), np.diff(clock).tolist())
