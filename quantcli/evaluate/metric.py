"""The user's own metric."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantcli.config.gates import Gates, MetricGate
from quantcli.model.outputs import Outputs
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch
from quantcli.system.errors import ConfigError
from quantcli.system.user_code import load_function, running


@dataclass(frozen=True)
class Metric:
    """A function of the reference's and the candidate's outputs for one batch."""

    gate: MetricGate
    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return metric_name(self.gate)

    def score(self, reference: Outputs, candidate: Outputs, batch: Batch) -> Array:
        """Rows of (weighted score, weight): one for each sample, or one for the whole batch."""
        output = self.gate.output
        if output is not None and output not in candidate:
            return np.array([[math.nan, batch.size]])
        # Copies, so that a function that works in place cannot change what others measure.
        sides = [
            {name: side[name].copy() for name in side} if output is None else side[output].copy()
            for side in (reference, candidate)
        ]
        offered = {"inputs": batch.feeds, "labels": batch.labels}
        with running(self.gate.function, ConfigError):
            wanted = inspect.signature(self.function).parameters
            given = self.function(*sides, **{k: v for k, v in offered.items() if k in wanted})
            if given is None:
                raise TypeError("a metric must return a number, not None")
            scores = np.asarray(given, np.float64).ravel()
        if len(scores) not in (1, batch.size):
            raise ConfigError(
                f"The metric {self.gate.function} returned {len(scores)} numbers for "
                f"{batch.size} samples. Return one number, or one for each sample."
            )
        weight = batch.size / len(scores)
        return np.stack([scores * weight, np.full(len(scores), weight)], 1)


def metric_name(gate: MetricGate) -> str:
    """`file.py:function` without the folder, which differs from one checkout to the next."""
    return Path(gate.function).name


def load_metrics(gates: Gates) -> tuple[Metric, ...]:
    """Import the functions that the gates name. This runs the user's code."""
    return tuple(Metric(gate, load_function(gate.function, ConfigError)) for gate in gates.metrics)
