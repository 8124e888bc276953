"""Judging trial models by their outputs, on samples that are set aside for making choices."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantcli.evaluate.compare import tally
from quantcli.evaluate.job import Job
from quantcli.evaluate.loss import Loss
from quantcli.evaluate.measure import task_of
from quantcli.evaluate.record import Measurements
from quantcli.evaluate.tasks.task import Task
from quantcli.evaluate.trust import FEWEST_SAMPLES
from quantcli.model.outputs import Recording
from quantcli.model.runner import Rewritten, Runner
from quantcli.numerics.arithmetic import MAX_SQNR_DB
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch
from quantcli.system.progress import track

# One exact batch must not outweigh the rest.
_LEAST_NOISE = 1e-8
# A smaller difference between two trials comes and goes with the seed; try a few to see it.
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
    """Samples to judge trials on, and the original's outputs for them once they are needed."""

    def __init__(self, job: Job, data: Sequence[Batch], task: Task | None = None) -> None:
        self._job, self._task, self.batches = job, task, job.model.driver.samples(data)

    @cached_property
    def task(self) -> Task:
        return self._task or task_of(self._job, self.batches[0], next(iter(self._reference)))

    @cached_property
    def loss(self) -> Loss:
        return Loss(self.task, zip(self._reference, self.batches, strict=True))

    @cached_property
    def _reference(self) -> Recording:
        original = Runner.load(self._job.model, self._job.runtime, packed=False)
        return Recording(map(original.run, track(self.batches, "Running the original")))

    def measure(self, candidate: Runner) -> Measurements:
        """All that the gates on drift go by."""
        job, task = self._job, self.task
        pairs = candidate.beside(self._reference, track(self.batches, "Measuring drift"))
        return tally(pairs, lambda *_: task, metrics=job.metrics, seed=job.config.seed)

    def outputs_of_rare_events(self) -> set[str]:
        """Those that have nearly all their signal in a few samples, as an alarm does."""
        energies = defaultdict[str, list[float]](list)
        for batch, outputs in zip(self.batches, self._reference, strict=True):
            for name, x in outputs.items():
                if x.dtype.kind == "f" and x.shape[:1] == (batch.size,):
                    energies[name] += np.square(x, dtype=float).reshape(len(x), -1).sum(1).tolist()
        rare = set()
        for name, each in energies.items():
            # Kish's effective sample size: n for equal energies, and 1 if one sample has it all.
            effective = np.sum(each) ** 2 / (np.square(each).sum() or 1)
            if 0 < effective < min(FEWEST_SAMPLES, len(each) / FEWEST_SAMPLES):
                rare.add(name)
        return rare

    def score(self, graphs: Rewritten) -> Score:
        reference, loss = self._reference, self.loss
        candidate = Runner.load(self._job.model, self._job.runtime, graphs)
        pairs = candidate.beside(reference, track(self.batches, "Trying a choice"))
        powers = np.array([loss(*each) for each in pairs])
        return Score(_decibels(powers.sum(0)), np.array([_decibels(x) for x in powers]))


def noise_ratio(powers: Array) -> float:
    """The mean noise over signal of [outputs, 2]; infinite if an output is broken."""
    signal, noise = powers.T
    with np.errstate(all="ignore"):
        ratio = float(np.mean(noise / np.where(signal > 0, signal, np.maximum(noise, 1))))
    return ratio if math.isfinite(ratio) else math.inf


def _decibels(powers: Array) -> float:
    ratio = noise_ratio(powers)
    return -10 * math.log10(ratio + _LEAST_NOISE) if math.isfinite(ratio) else -MAX_SQNR_DB
