"""The tensors whose values, in the data or as constants, do not fit float16."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from quantcli.graph import edit
from quantcli.graph.layers import constant_origins
from quantcli.numerics.arrays import Array
from quantcli.numerics.statistics import Limits
from quantcli.quantize.statistics.collect import Collector, Observing
from quantcli.quantize.statistics.requests import Extremes
from quantcli.runtime import taps

# New data may go further than calibration did. Under the least, float16 has few digits left.
_MOST, _LEAST = 65504 / 4, 6.2e-5
# Under this share of their size, the differences between values would keep five bits or fewer.
_LEAST_SPREAD = 1 / 32
_MOST_BATCHES, _COUNTED_VALUES = 32, 1 << 14
# Most of their values are next to nothing, and are meant to be.
_SELECTING = ("Softmax", "Sigmoid", "Exp")


@dataclass
class Magnitudes(Limits):
    """How small the values get that are not zero. A peak alone would hide that."""

    nonzero: int = 0
    small: int = 0
    # The least peak of a sample, and for a table of features each column's peak.
    quietest: float = math.inf
    columns: Array = field(default_factory=lambda: np.zeros(0))

    def add(self, x: Array) -> None:
        super().add(x)
        if not x.size:
            return
        some = np.abs(x.ravel()[:: x.size // _COUNTED_VALUES | 1])
        self.nonzero += int(np.count_nonzero(some))
        self.small += int(np.count_nonzero((some > 0) & (some < _LEAST)))
        rows = x.reshape(len(x) if x.ndim > 1 else 1, -1)
        peaks = np.maximum(rows.max(1), -rows.min(1))
        self.quietest = float(peaks.min(initial=self.quietest, where=peaks > 0))
        if x.ndim == 2 and self.columns.size in (0, x.shape[1]):
            self.columns = np.maximum(np.abs(x).max(0), self.columns if self.columns.size else 0)


class _MagnitudesOf(Extremes):
    statistic: ClassVar = Magnitudes

    @property
    def key(self) -> str:
        return repr(("magnitudes", self.tensor))


class Ranges:
    """Of these float32 `values`. Without data, only those of constants are known."""

    def __init__(self, model: ir.Model, values: Iterable[ir.Value], observing: Observing) -> None:
        owner_of, self._origins = taps.owners(model), constant_origins(model)

        def can_be_seen(value: ir.Value) -> bool:
            owners = (owner_of[graph] for graph in taps.nesting(value.graph, owner_of))
            return not edit.is_constant(value) and all(edit.is_op(x, "If", "Loop") for x in owners)

        requests = {x: _MagnitudesOf(x.name or "") for x in values if can_be_seen(x)}
        # An odd step, since a decoder's batches may take its two branches in turns.
        batches = observing.batches[:: len(observing.batches) // _MOST_BATCHES | 1]
        collector = Collector(model, Observing(batches, observing.runtime, observing.seed), ())
        collector.gather(requests.values())
        self._known = {x: collector[request] for x, request in requests.items() if batches}

    def objection(self, value: ir.Value) -> str | None:
        seen = self._magnitudes(value)
        if seen is None or seen.low > seen.high:
            return None
        peak, spread = max(-seen.low, seen.high), seen.high - seen.low
        is_computed = value not in self._origins
        if peak > _MOST:
            return f"{value.name} reaches {peak:.3g}"
        if edit.is_op(value.producer(), *_SELECTING):
            return f"{value.name} is under {_LEAST:g}" if 0 < peak < _LEAST else None
        if 2 * seen.small > seen.nonzero:
            return f"most of {value.name} is under {_LEAST:g}"
        if is_computed and seen.quietest < _LEAST:
            return f"in some samples, all of {value.name} is under {_LEAST:g}"
        if value.is_graph_input() and ((seen.columns > 0) & (seen.columns < _LEAST)).any():
            return f"a column of {value.name} is under {_LEAST:g}"
        if is_computed and value.producer() and 0 < spread < _LEAST_SPREAD * peak:
            return f"{value.name} varies by only {spread / peak:.1%}"
        return None

    def _magnitudes(self, value: ir.Value) -> Magnitudes | None:
        if value not in self._known and (content := edit.constant(value)) is not None:
            self._known[value] = Magnitudes()
            self._known[value].add(content.reshape(-1))
        return self._known.get(value)
