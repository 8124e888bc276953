"""A graph that is fed its own state, so that its errors build up from frame to frame."""

from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from quantcli.config.data import Data
from quantcli.model.driver import Driver, Graphs, Pair, Sessions
from quantcli.model.layout import WHOLE
from quantcli.model.outputs import Results
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch
from quantcli.runtime.states import state_pairs


class Stream(Driver):
    def __init__(self, graphs: Graphs, settings: Data) -> None:
        super().__init__(graphs, settings)
        self._inputs_by_output = state_pairs(graphs[WHOLE].model)

    @classmethod
    def recognise(cls, path: Path, graphs: Graphs, settings: Data) -> Self | None:
        return cls(graphs, settings) if state_pairs(graphs[WHOLE].model) else None

    def follow(self, sessions: Sessions, batch: Batch, want: Results, last: Pair | None) -> Results:
        """Where a batch holds the state that the original gave last, the candidate gets its own."""
        if last is None:
            return self.run(sessions, batch)
        theirs, ours = last
        continued = {
            made: fed
            for made, fed in self._inputs_by_output.items()
            if made in theirs and made in ours and _is_same(batch.feeds.get(fed), theirs[made])
        }
        own = {fed: ours[made] for made, fed in continued.items()}
        got = self.run(sessions, replace(batch, feeds={**batch.feeds, **own}))
        got.fed_back = set(continued)
        return got


def _is_same(fed: Array | None, made: Array) -> bool:
    """But for the last bits, in which runtimes and their settings differ."""
    if fed is None or fed.shape != made.shape or not fed.any():
        return False
    return bool(np.abs(fed.astype(float) - made).max() <= 1e-3 * np.abs(made.astype(float)).max())
