"""A model whose graphs are loaded."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import onnx_ir as ir

from quantcli.model.driver import Driver, Pair, Sessions
from quantcli.model.layout import WHOLE
from quantcli.model.model import Model
from quantcli.model.outputs import Results
from quantcli.runtime.inner import GIVEN, PINS, ROUNDED, exposed
from quantcli.runtime.samples import Batch
from quantcli.runtime.seeding import seeded
from quantcli.runtime.session import Runtime, Session

# The graphs of a candidate, by their part in the model.
Rewritten = Mapping[str, ir.Model]
_RUNS_KEPT = 500


@dataclass(frozen=True)
class Runner:
    driver: Driver
    sessions: Sessions
    # If the sessions hold a model as it is written, those that also show its inner values.
    exposed: Sessions | None = None
    # Of its first runs, and the last.
    seconds: list[float] = field(default_factory=list)

    @classmethod
    def load(
        cls,
        model: Model,
        runtime: Runtime,
        rewritten: Rewritten | None = None,
        packed: bool | None = None,
    ) -> Self:
        """`model`, with any `rewritten` graphs in place of its own. Random nodes get seeds."""
        graphs = {part: source.model for part, source in model.graphs.items()}
        graphs |= rewritten or {}
        sessions = {
            part: Session(seeded(observed(model, graph)), runtime, packed=packed)
            for part, graph in graphs.items()
        }
        return cls(model.driver, sessions)

    @property
    def threads(self) -> int:
        return self.sessions[self.driver.main].threads

    @property
    def counts_cpu_time(self) -> bool:
        return self.sessions[self.driver.main].clock is time.thread_time

    def run(self, batch: Batch) -> Results:
        return self._timed(self.driver.run(self.sessions, batch))

    def follow(self, batch: Batch, want: Results, last: Pair | None = None) -> Results:
        got = self._timed(self.driver.follow(_pinned(self.sessions, want), batch, want, last))
        if self.exposed is None:
            return got
        seen = self.driver.follow(_pinned(self.exposed, want), batch, want, last)
        if any(name.startswith(ROUNDED) for name in seen.inner):
            seen.unaligned = got
            return seen
        got.inner = seen.inner
        return got

    def beside(
        self, reference: Iterable[Results], batches: Iterable[Batch]
    ) -> Iterator[tuple[Results, Results, Batch]]:
        """The reference's results and this model's, for each batch."""
        last = None
        for batch, want in zip(batches, reference, strict=True):
            last = want, self.follow(batch, want, last)
            yield *last, batch

    def _timed(self, results: Results) -> Results:
        self.seconds[_RUNS_KEPT:] = [sum(results.seconds)]
        return results


def observed(model: Model, graph: ir.Model) -> ir.Model:
    """One of the model's graphs, with the inner values that its outputs are judged by."""
    return graph if model.has_parts else exposed(graph)


def _pinned(sessions: Sessions, want: Results) -> Sessions:
    """Fed the original's rounded values, if they take them."""
    given = {GIVEN + name: x for name, x in want.inner.items() if name.startswith(ROUNDED)}
    if not given or not given.keys() <= sessions[WHOLE].optional_inputs:
        return sessions
    return {WHOLE: sessions[WHOLE].also_fed({**given, PINS: np.array(True)})}
