"""Judging trial models by their outputs, on samples that are set aside for making choices."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantcli.core.samples import Batch
from quantcli.drift.compare import compare
from quantcli.drift.gates import outputs_for
from quantcli.drift.metric import Metric
from quantcli.drift.outputs import Outputs
from quantcli.drift.record import DriftRecord
from quantcli.graph.session import Runtime, Session


@dataclass(frozen=True)
class Steering:
    """Samples, and the original's outputs for them."""

    batches: Sequence[Batch]
    reference: Iterable[Outputs]
    runtime: Runtime

    def drift(
        self, model: ir.Model, metrics: Sequence[Metric] = (), seed: int | None = None
    ) -> DriftRecord:
        """With a `seed`, the measures come with confidence intervals."""
        session = Session(model, self.runtime)
        return compare(self.reference, session, self.batches, metrics=metrics, seed=seed)


def score(drift: DriftRecord) -> float | None:
    """One SQNR for all outputs, in which the worst weighs most; None if none can be measured."""
    if any(output.broken for output in drift.outputs):
        return -math.inf
    found = (output.worst_sqnr_db for output in outputs_for("sqnr_db", drift.outputs))
    noises = [10 ** (-db / 10) for db in found if db is not None]
    return -10 * math.log10(sum(noises) / len(noises)) if noises else None
