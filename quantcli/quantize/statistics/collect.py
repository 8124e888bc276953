"""Running the float model over the data, and feeding what it computes to the statistics."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np
import onnx_ir as ir

from quantcli.graph.storage import is_mapped
from quantcli.quantize.statistics.cache import Cache, model_digest
from quantcli.quantize.statistics.requests import Position, Request, Rows
from quantcli.runtime.samples import Batch
from quantcli.runtime.seeding import seeded
from quantcli.runtime.session import Runtime, Session
from quantcli.runtime.taps import tapped
from quantcli.system.progress import track
from quantcli.system.threads import ahead

S = TypeVar("S")
# So many batches give rows, and are run again layer by layer: about this much input, within limits.
_REPLAYED_BYTES, _FEWEST_REPLAYED, _MOST_REPLAYED = 24 << 20, 16, 256


@dataclass(frozen=True)
class Observing:
    """The data that statistics come from, and how it is run."""

    batches: Sequence[Batch]
    runtime: Runtime
    seed: int = 0
    cache: Cache | None = None


class Collector:
    """Answers requests for statistics, running the model only for those it has not met before.

    The runtime fuses differently around different outputs, which moves the last bits of every
    tensor. Always tapping `usual_tensors` makes a statistic independent of what else is asked.
    The ranges of a tensor that has one of the `twins` hold the values of both.
    """

    def __init__(
        self,
        model: ir.Model,
        observing: Observing,
        usual_tensors: Iterable[str],
        twins: Mapping[str, str] | None = None,
    ) -> None:
        self._model, self._usual_tensors, self._twins = model, tuple(usual_tensors), twins or {}
        self._batches, self._runtime = observing.batches, observing.runtime
        self._seed, self._cache = observing.seed, observing.cache
        self._known: dict[str, Any] = {}
        self._scope = ""
        if self._cache is not None:
            self._scope = repr((model_digest(model), self._usual_tensors, self._seed))
        self.runs = len(self._batches)
        self.has_data = self.runs > 0
        self.is_cached = self._cache is not None

    def __getitem__(self, request: Request[S]) -> S:
        return cast(S, self._known[request.key])

    def position(self, index: int) -> Position:
        return Position(index, len(self._batches), self._stride, self._seed)

    @cached_property
    def _stride(self) -> int:
        size = sum(x.nbytes for x in self._batches[0].feeds.values() if not is_mapped(x))
        most = min(max(_REPLAYED_BYTES // max(size, 1), _FEWEST_REPLAYED), _MOST_REPLAYED)
        return -(-len(self._batches) // most)

    def gather(self, requests: Iterable[Request[Any]]) -> None:
        """Make every request answerable, in at most one pass over the data."""
        missing = {request.key: request for request in requests if request.key not in self._known}
        if self._cache is not None:
            for key, request in list(missing.items()):
                if (cached := self._cache.read(self._scope, key, request.statistic)) is not None:
                    self._known[key] = cached
                    del missing[key]
        if not missing or not self.has_data:
            return
        found = self._observe(list(missing.values()))
        self._known |= found
        if self._cache is not None:
            for key, statistic in found.items():
                self._cache.write(self._scope, key, statistic)

    def _observe(self, requests: list[Request[Any]]) -> dict[str, Any]:
        found = {request.key: request.statistic() for request in requests}
        by_tensor = defaultdict(list)
        for request in requests:
            by_tensor[request.tensor].append((request, found[request.key]))
            if request.tensor in self._twins and not isinstance(request, Rows):
                by_tensor[self._twins[request.tensor]].append((request, found[request.key]))
        model, outputs = tapped(self._model, dict.fromkeys((*self._usual_tensors, *by_tensor)))
        # The statistics of one batch are taken while the next one runs, and need the cores too.
        session = Session(seeded(model), replace(self._runtime, spins=False))
        names = [outputs[tensor] for tensor in by_tensor]
        running = (
            session.run(batch, names) for batch in track(self._batches, "Observing activations")
        )
        for index, results in enumerate(running if self._runtime.cores == 1 else ahead(running)):
            with np.errstate(invalid="ignore", over="ignore"):  # histograms note what is not finite
                for tensor, wanted in by_tensor.items():
                    result = results.pop(outputs[tensor])
                    for x in result if isinstance(result, list) else [result]:
                        for request, statistic in wanted:
                            request.add(statistic, x, self.position(index))
        return found
