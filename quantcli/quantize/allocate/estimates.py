"""The gates on size, time and integer share as limits on a knapsack, corrected by each trial."""

from collections.abc import Sequence

import numpy as np

from quantcli.config.gates import Gates
from quantcli.evaluate.record import LatencyRecord, Measurements
from quantcli.numerics.arrays import Array
from quantcli.quantize.allocate.knapsack import Knapsack, Limit
from quantcli.quantize.allocate.trials import LATENCY_MARGIN

# How firmly the clock's factors keep to the target's costs, against one timing. A lower figure
# follows the timings more closely, and their noise too.
_PRIOR_WEIGHT = 0.03
# A timing is good to about this share.
_SAME = 0.01


class Estimates:
    """`reserve` is the bytes that later methods may add to a trial."""

    def __init__(self, knapsack: Knapsack, gates: Gates, original_bytes: int, reserve: int) -> None:
        self._gates, self._reserve = gates, reserve / original_bytes
        self._size = knapsack.row(lambda column: column.cost.bytes) / original_bytes
        self._integers = knapsack.row(lambda column: column.cost.integer_weights)
        works = [column.cost.work for column in knapsack.columns]
        self._works = np.equal.outer(list(dict.fromkeys(works)), works)
        self.time = knapsack.row(lambda column: column.cost.time)
        self._costs = self.time / (self.time @ knapsack.vector({}) or 1)
        self._timings: list[tuple[Array, LatencyRecord]] = []
        self.limits: dict[str, Limit] = {}

    def correct(self, vector: Array, measured: Measurements) -> None:
        """Move each limit, so that the estimate is exact for the trial with these columns."""
        gates = self._gates
        if gates.max_size_ratio is not None and measured.size_ratio is not None:
            room = gates.max_size_ratio - self._reserve - measured.size_ratio
            self._set("max_size_ratio", self._size, vector, room)
        kernels = measured.kernels
        if gates.min_integer_share is not None and kernels and kernels.integer_share is not None:
            room = kernels.integer_share - gates.min_integer_share
            self._set("min_integer_share", -self._integers / kernels.weights, vector, room)
        if gates.max_latency_ratio is not None and measured.latency is not None:
            if self.timing_like(vector) is None:
                self._timings.append((self._works @ (self._costs * vector), measured.latency))
            self.time = self._costs * (_factors(self._timings) @ self._works)
            room = LATENCY_MARGIN * gates.max_latency_ratio - measured.latency.ratio
            self._set("max_latency_ratio", self.time, vector, room)

    def timing_like(self, vector: Array) -> LatencyRecord | None:
        """That of an earlier trial with so nearly the same work that no clock could tell."""
        work = self._works @ (self._costs * vector)
        alike = (x for other, x in self._timings if np.abs(work - other).sum() < _SAME * work.sum())
        return next(alike, None)

    def _set(self, gate: str, row: Array, vector: Array, room: float) -> None:
        self.limits[gate] = Limit(row, float(row @ vector) + room)


def _factors(timings: Sequence[tuple[Array, LatencyRecord]]) -> Array:
    """What each kind of work really takes, by least squares on the trials that were timed."""
    from scipy import optimize

    works = np.array([[*work, 1.0] for work, _ in timings])  # the last is all other operators
    ratios = np.array([latency.ratio for _, latency in timings])
    expected = np.full(works.shape[1], ratios[0] / works[0].sum())
    prior = _PRIOR_WEIGHT * np.eye(works.shape[1])
    factors, _ = optimize.nnls(np.vstack([works, prior]), np.hstack([ratios, prior @ expected]))
    # No work is free, or the knapsack would take any amount of it.
    return np.asarray(np.maximum(factors, expected / 10)[:-1])
