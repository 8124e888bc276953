"""Judging trial models by their outputs, on samples that are set aside for making choices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.evaluate.compare import compare
from quantcli.evaluate.gates import judge_drift
from quantcli.evaluate.job import Job
from quantcli.evaluate.outputs import record_outputs, run_beside
from quantcli.evaluate.record import Verdict
from quantcli.evaluate.tasks.task import Task
from quantcli.numerics.arithmetic import MAX_SQNR_DB
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch
from quantcli.runtime.seeding import seeded
from quantcli.runtime.session import Session
from quantcli.runtime.states import state_pairs
from quantcli.system.progress import track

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


class Validation:
    """A validation set, and the original's outputs for it."""

    def __init__(self, job: Job, task: Task, batches: Sequence[Batch]) -> None:
        self._job, self.task, self.batches = job, task, batches
        self._states = state_pairs(job.source.model)
        original = Session(seeded(job.source.model), job.runtime, packed=False)
        self.reference = record_outputs(original, batches)

    def verdicts(self, model: ir.Model) -> tuple[Verdict, ...]:
        """Those of the gates that higher precision can mend."""
        job, session = self._job, Session(seeded(model), self._job.runtime)
        measured = compare(
            self.reference,
            session,
            self.batches,
            lambda *_: self.task,
            metrics=job.metrics,
            seed=job.config.seed,
            states=self._states,
        )
        return judge_drift(job.config.gates, measured)

    def score(self, model: ir.Model) -> Score:
        session, batches = Session(seeded(model), self._job.runtime), self.batches
        pairs = run_beside(self.reference, session, track(batches, "Trying a choice"), self._states)
        powers = np.array([self.task.loss(*each) for each in pairs])
        return Score(_decibels(powers.sum(0)), np.array([_decibels(x) for x in powers]))


def _decibels(powers: Array) -> float:
    """`powers` is [outputs, 2]."""
    signal, noise = powers.T
    with np.errstate(all="ignore"):
        ratios = noise / np.where(signal > 0, signal, np.maximum(noise, 1))
        db = -10 * np.log10(ratios.mean() + _LEAST_NOISE)
    return float(db) if np.isfinite(db) else -MAX_SQNR_DB
