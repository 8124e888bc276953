"""Refusing data on whose labels the original does no better than chance.

Such data is nearly always preprocessed wrongly. A model fitted to it agrees with the original
there, and is ruined on real inputs.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from quantcli.evaluate import classes
from quantcli.evaluate.job import Job
from quantcli.evaluate.measure import task_of
from quantcli.evaluate.trust import FEWEST_SAMPLES, NEAR_CHANCE
from quantcli.model.outputs import Results
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import Session
from quantcli.system.errors import DataError, ModelError
from quantcli.system.progress import track

# A model this accurate is of use even if it gives one answer, as to classes that are unbalanced.
_USEFUL_ACCURACY = 0.5 + NEAR_CHANCE / 2
# A refusal takes enough samples to rule out a model with this kappa.
_FAIR_KAPPA = 0.5
# Standard errors by which an accuracy has to be above chance, or below a fair model's.
_ABOVE_CHANCE, _BELOW_FAIR = 3.0, 2.0


class _Score:
    """Accuracy, and the chance that labels and answers match unrelated, as in Cohen's kappa."""

    def __init__(self) -> None:
        self.samples = self._right = 0
        self._answers, self._labels = Counter[object](), Counter[object]()

    def add(self, answers: Array, labels: Array, samples: int) -> None:
        self.samples += samples
        self._right += int((answers == labels).sum())
        for counter, given in ((self._answers, answers), (self._labels, labels)):
            kinds, counts = np.unique(given, return_counts=True)
            counter.update(dict(zip(kinds.tolist(), counts.tolist(), strict=True)))

    @property
    def accuracy(self) -> float:
        return self._right / self._labels.total()

    @property
    def chance(self) -> float:
        matches = sum(count * self._labels[kind] for kind, count in self._answers.items())
        return matches / self._labels.total() ** 2

    def _errors_above(self, accuracy: float) -> float:
        error = math.sqrt(max(accuracy * (1 - accuracy), 1e-3) / self.samples)
        return (self.accuracy - accuracy) / error

    def _at_kappa(self, kappa: float) -> float:
        return self.chance + kappa * (1 - self.chance)

    def is_cleared(self) -> bool:
        """Whether more samples need not be run."""
        if self.samples < FEWEST_SAMPLES:
            return False
        return self._errors_above(self._at_kappa(NEAR_CHANCE)) > _ABOVE_CHANCE

    def is_at_chance(self) -> bool:
        return (
            self.samples >= FEWEST_SAMPLES
            and self.accuracy < min(_USEFUL_ACCURACY, self._at_kappa(NEAR_CHANCE))
            and self._errors_above(self.chance) < _ABOVE_CHANCE
            and self._errors_above(self._at_kappa(_FAIR_KAPPA)) < -_BELOW_FAIR
        )


def check_labels(job: Job, batches: Sequence[Batch], flag: str) -> None:
    """Run the original on `batches`, which `flag` names, until it is clearly above chance."""
    if not batches or job.model.has_parts or batches[0].labels is None:
        return
    score = _Score()
    with suppress(ModelError):  # which the command then meets, and explains
        for answers, labels, samples in _answers(job, batches):
            score.add(answers, labels, samples)
            if score.is_cleared():
                return
    if score.is_at_chance():
        raise DataError(
            f"The original is right on {score.accuracy:.0%} of the labels of {flag}, and chance "
            f"gives {score.chance:.0%}. Check the preprocessing and the numbering of the classes. "
            "If the labels are not for this model, remove them."
        )


def _answers(job: Job, batches: Sequence[Batch]) -> Iterator[tuple[Array, Array, int]]:
    """For each batch: the original's classes, their labels, and the number of samples."""
    session, task = Session(job.source.model, job.runtime, packed=False), None
    # Data may be sorted by class, so the batches come from all over it.
    order = np.random.default_rng(job.config.seed).permutation(len(batches)).tolist()
    for index in track(order, "Checking the labels"):
        batch = batches[index]
        outputs = Results(session.run(batch))
        task = task or task_of(job, batch, outputs)
        if not task.predicts_labels:
            return
        scores = outputs[task.outputs[0]]
        if task.threshold is not None:
            scores = classes.as_two(scores, task.threshold)
        answers = classes.predictions(scores, batch.size)
        labels = None if answers is None else classes.truth_for(batch.labels, scores, answers)
        if answers is None or labels is None:  # the report then says that they fit no output
            return
        if (known := classes.is_known(labels)).any():
            yield answers[known], labels[known], batch.size
