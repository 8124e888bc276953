"""Judging trial models by their outputs, on samples that are set aside for making choices."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.core.arithmetic import MAX_SQNR_DB
from quantcli.core.progress import track
from quantcli.core.samples import Array, Batch
from quantcli.drift.compare import compare
from quantcli.drift.masks import without_masks
from quantcli.drift.metric import Metric
from quantcli.drift.outputs import Outputs, run_outputs
from quantcli.drift.record import DriftRecord
from quantcli.fusion.chance import seeded
from quantcli.graph.session import Runtime, Session

# One exact batch must not outweigh the rest.
_LEAST_NOISE = 1e-8
_CHANCE_DB = 0.5


@dataclass(frozen=True, eq=False)
class Score:
    """SQNRs over all outputs, in which the worst output weighs most."""

    pooled: float
    by_batch: Array

    @property
    def db(self) -> float:
        """Pooled over a few samples, an SQNR is mostly the luck of the worst one."""
        return float(self.pooled + self.by_batch.mean()) / 2

    def is_below(self, other: "Score") -> bool:
        """Whether it is lower by more than chance."""
        differences = self.by_batch - other.by_batch
        error = float(differences.std()) / max(len(differences) - 1, 1) ** 0.5
        return self.db < other.db - max(_CHANCE_DB, 2 * error)


@dataclass(frozen=True)
class Steering:
    """Samples, and the original's outputs for them."""

    batches: Sequence[Batch]
    reference: Iterable[Outputs]
    runtime: Runtime

    def drift(self, model: ir.Model, metrics: Sequence[Metric], seed: int) -> DriftRecord:
        """Everything that gates are judged on."""
        session = Session(seeded(model), self.runtime)
        return compare(self.reference, session, self.batches, metrics=metrics, seed=seed)

    def score(self, model: ir.Model) -> Score:
        found = run_outputs(
            Session(seeded(model), self.runtime), track(self.batches, "Trying a choice")
        )
        powers = np.array(
            [
                [_powers(array, got[name]) for name, array in want.items()]
                for want, got in zip(self.reference, found, strict=True)
            ]
        )
        return Score(_decibels(powers.sum(0)), np.array([_decibels(x) for x in powers]))


def _powers(want: Array, got: Array) -> tuple[float, float]:
    """Signal and noise. For ids and text, they are the number of values and of changed ones."""
    if want.shape != got.shape:  # such as another number of detections
        return 1.0, 1.0
    if want.dtype.kind != "f":
        return want.size, float(np.count_nonzero(want != got))
    want, got = (x.astype(np.float32, copy=False).reshape(-1) for x in (want, got))
    if want.size:
        want, got = without_masks(want, got)
    with np.errstate(all="ignore"):
        error = got - want
        return float(want @ want), float(error @ error)


def _decibels(powers: Array) -> float:
    """`powers` is [outputs, 2]."""
    signal, noise = powers.T
    with np.errstate(all="ignore"):
        ratios = noise / np.where(signal > 0, signal, np.maximum(noise, 1))
        db = -10 * np.log10(ratios.mean() + _LEAST_NOISE)
    return float(db) if np.isfinite(db) else -MAX_SQNR_DB
