"""What a task is. This base is the task `none`, which knows only signal and noise."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.error import Error
from quantcli.evaluate.floor import POOR_DB
from quantcli.evaluate.record import Answer
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.model.outputs import Outputs
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch

Loss = tuple[float, float]
# An output with as many values as this follows a sound, as enhanced speech does.
_VALUES_A_SECOND = 100


@dataclass(frozen=True)
class Finding:
    """One sample. Its `counts` start with how much agrees, and out of how much."""

    counts: Sequence[float]
    # How much it changed; the report shows the `answers` of those that changed most.
    change: float
    answers: Callable[[], tuple[Answer, Answer]]
    # Kept for the task's `summary`, for a limited number of samples.
    detail: Any = None
    # Rows of (class, kept, lost, new).
    by_class: Sequence[Sequence[int]] = ()


@dataclass(frozen=True)
class Usage:
    """How models of a task are run, where calibration data does not show it."""

    # An added node has to remove so many times more noise than usual.
    node_price: float = 1
    # The rows that a layer multiplies in one run, if that is not as in calibration.
    rows_per_run: int | None = None
    # Any channel may fire as strongly as others did, since answers are peaks that are rarely seen.
    channels_compete: bool = False
    # The methods to try, of those that few models gain from.
    methods: tuple[str, ...] = ()


class Task:
    """Gates and reports go by its `findings`, and choices between models by its `own_loss`.

    Whatever it leaves `unread` is held to the measure that needs no task.
    """

    name: ClassVar = "none"
    needs: ClassVar = "nothing"
    # What its agreement is, and under which a model has lost too much: the floor.
    measure: str | None = None
    least_agreement: ClassVar = 0.9
    # Its own measure leads, so the pooled SQNR of its outputs may be as low as this.
    least_sqnr_db: ClassVar[float | None] = POOR_DB
    # If not, it adds its check, and the values that it reads are judged as numbers too.
    replaces_measure = True
    # Those of its outputs that also hold values which it does not read.
    partly_read: tuple[str, ...] = ()
    # Its answers, such as a transcript, may repeat what a sample holds.
    quotes_data: ClassVar = True
    # The data's labels are the classes that it should predict.
    predicts_labels: ClassVar = False
    # It has answers all along a recording or a document, so a long one counts for several samples.
    answers_throughout = False
    usage = Usage()
    # Where the task's output is one score, the value above which it says yes.
    threshold: float | None = None

    def __init__(self, evidence: Evidence, reason: str, *outputs: str) -> None:
        self.reason, self.outputs, self.states = reason, outputs, evidence.states
        self.classes = evidence.classes
        # Where each of its settings came from, for the report.
        self.sources: list[str] = []
        self.scores = {name for name in evidence.results if evidence.has_scores(name)}
        self.sigmoids = {name for name in evidence.results if evidence.ends_in(name, "Sigmoid")}
        # Rows that were picked by their score change places whenever two scores are close.
        self.unordered = tuple(name for name in evidence.picked if name in evidence.results)

    @classmethod
    def stated_by(cls, evidence: Evidence) -> str | None:
        """Where the model's files say that it has this task, if they do."""
        return None

    @classmethod
    def recognise(cls, evidence: Evidence) -> Self | None:
        """The task, with its reason, if the signs leave no doubt that it is the model's."""
        task = cls(evidence, "nothing in the graph or the outputs shows what the model does")
        if seconds := evidence.batch.seconds:
            values = max(x.size for x in evidence.results.values()) / evidence.batch.size
            task.answers_throughout = values >= _VALUES_A_SECOND * seconds
        return task

    def findings(self, want: Outputs, got: Outputs, batch: Batch) -> Iterator[Finding]:
        """The task's outputs are finite, and unless they are `unordered` equal in shape."""
        return iter(())

    def summary(self, sums: Sums, details: Sequence[Any], seed: int) -> dict[str, Any]:
        """The task's own fields of the `TaskRecord`."""
        return {}

    def own_loss(self, want: Outputs, got: Outputs, batch: Batch) -> list[Loss]:
        """Signal and noise of what the task reads: smooth, where its agreement moves in steps."""
        return []

    def shortened(self, batch: Batch) -> Batch:
        """A part of `batch` that shows the loss as well, for a search that runs it many times."""
        return batch

    def can_read(self, want: Outputs, got: Outputs) -> bool:
        return all(
            name in got
            and (name in self.unordered or got[name].shape == want[name].shape)
            and not any(x.dtype.kind == "f" and np.isnan(x).any() for x in (want[name], got[name]))
            for name in self.outputs
        )

    def unread(self, name: str, want: Array, got: Array) -> tuple[Array, Array] | None:
        """The values of an output that it does not judge. Any `unordered` rows are matched."""
        return None if name in self.outputs and self.replaces_measure else (want, got)

    def label(self, number: Any) -> str:
        known = isinstance(number, int | np.integer) and 0 <= number < len(self.classes)
        return self.classes[number] if known else str(number)


def signal_and_noise(want: Array, got: Array) -> Loss:
    """For ids and text, they are the number of values and of changed ones."""
    error = Error()
    error.add(want, got)
    if error.broken:
        return 1.0, np.inf
    if error.mismatch:  # such as another length of sound
        return 1.0, 1.0
    if want.dtype.kind != "f":
        return error.size, error.changed
    return error.signal_and_noise


def hellinger(want: Array, got: Array) -> float:
    """The squared distance of two sets of probabilities: about half their KL, and bounded."""
    return float(np.square(np.sqrt(want.clip(0)) - np.sqrt(got.clip(0))).sum(dtype=np.float64))
