"""What a task is. This base is the task `none`, which knows only signal and noise."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.error import Error
from quantcli.evaluate.parts import groups_of
from quantcli.evaluate.record import Answer
from quantcli.evaluate.rows import matched_rows
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.model.outputs import Outputs, members_of
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch
from quantcli.runtime.states import is_cache

Loss = tuple[float, float]
# Of an output's mean, at most this many times its variance counts as signal.
_OFFSET = 10.0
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
    """Gates and reports go by its `findings`, and every choice between two models by its `loss`."""

    name: ClassVar = "none"
    needs: ClassVar = "nothing"
    # What its agreement is, and under which a model has lost too much: the floor.
    measure: str | None = None
    least_agreement: ClassVar = 0.9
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
        self.sigmoids = {name for name in evidence.results if evidence.ends_in(name, "Sigmoid")}
        # Rows that were picked by their score change places whenever two scores are close.
        self.unordered = tuple(name for name in evidence.picked if name in evidence.results)
        others = (
            k
            for k in evidence.outputs
            if k not in outputs and not (k in self.states and is_cache(k))
        )
        self._parts = {name: groups_of(evidence.outputs[name]) for name in others}
        self._members = {k: len(x) for k, x in members_of(evidence.outputs).items()}

    @classmethod
    def recognise(cls, evidence: Evidence) -> Self | None:
        """The task, with its reason, if it is what the model does."""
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

    def loss(self, want: Outputs, got: Outputs, batch: Batch) -> Array:
        """Rows of (signal, noise): the task's own, and one for each part of every other output."""
        rows = self.own_loss(want, got if self.can_read(want, got) else want, batch)
        if not self.can_read(want, got):
            rows = [(1.0, np.inf)] * len(rows)
        sizes = members_of(want)
        want, got = matched_rows(want, got, self.unordered)
        for name, parts in self._parts.items():
            pairs = [(want[name], got[name])]
            if (count := self._members.get(name, 0)) > 1:
                ends = np.cumsum(np.resize(sizes[name] or [0], count))[:-1]
                pairs = list(zip(*(np.split(x.ravel(), ends) for x in pairs[0]), strict=True))
            elif parts:
                pairs = [
                    (parts.take(want[name], x), parts.take(got[name], x)) for x in parts.groups
                ]
            rows += [signal_and_noise(*pair, centred=True) for pair in pairs]
        return np.array(rows)

    def label(self, number: Any) -> str:
        known = isinstance(number, int | np.integer) and 0 <= number < len(self.classes)
        return self.classes[number] if known else str(number)


def signal_and_noise(want: Array, got: Array, centred: bool = False) -> Loss:
    """For ids and text, they are the number of values and of changed ones."""
    error = Error()
    tensors = error.add(want, got)
    if error.broken:
        return 1.0, np.inf
    if error.mismatch:  # such as another length of sound
        return 1.0, 1.0
    if want.dtype.kind != "f":
        return error.size, error.changed
    signal, noise = error.signal_and_noise
    if centred and tensors and want.size > 1:  # a large offset is no signal
        signal = min(
            signal, _OFFSET * want.size * float(tensors[0].var(dtype=np.float64)) or signal
        )
    return signal, noise


def hellinger(want: Array, got: Array) -> float:
    """The squared distance of two sets of probabilities: about half their KL, and bounded."""
    return float(np.square(np.sqrt(want.clip(0)) - np.sqrt(got.clip(0))).sum(dtype=np.float64))
