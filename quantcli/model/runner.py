"""A model whose graphs are loaded."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

import onnx_ir as ir

from quantcli.model.driver import Driver, Pair, Sessions
from quantcli.model.model import Model
from quantcli.model.outputs import Results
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
        graphs = {part: source.model for part, source in model.graphs.items()} | {
            **(rewritten or {})
        }
        sessions = {k: Session(seeded(x), runtime, packed=packed) for k, x in graphs.items()}
        return cls(model.driver, sessions)

    @property
    def threads(self) -> int:
        return self.sessions[self.driver.main].threads

    def run(self, batch: Batch) -> Results:
        return self._timed(self.driver.run(self.sessions, batch))

    def follow(self, batch: Batch, want: Results, last: Pair | None = None) -> Results:
        return self._timed(self.driver.follow(self.sessions, batch, want, last))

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
