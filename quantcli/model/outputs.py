"""A model's outputs as plain arrays, and a way to keep them without holding them in memory."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.runtime.inner import MARK, UNROUNDED
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import Session
from quantcli.system.files import writing
from quantcli.system.progress import track
from quantcli.system.scratch import nameless_file

Outputs = Mapping[str, Array]


class Results(dict[str, Array]):
    """Outputs by name. A sequence is one array, and `members` has the sizes of its members."""

    def __init__(self, values: Mapping[str, Any], seconds: Sequence[float] = ()) -> None:
        super().__init__({k: as_array(x) for k, x in values.items() if not k.startswith(MARK)})
        # What an `exposed` graph shows besides its outputs.
        self.inner = {k.removeprefix(MARK): x for k, x in values.items() if k.startswith(MARK)}
        # If the outputs were aligned with the original's, those that the model gives by itself.
        self.unaligned: Outputs | None = None
        # How long each step of the run took.
        self.seconds = seconds
        # The states whose own last value the model was fed for this batch.
        self.fed_back: set[str] = set()
        self.members: dict[str, list[int]] = {
            name: [np.size(member) for member in value]
            for name, value in values.items()
            if isinstance(value, list) and all(isinstance(member, np.ndarray) for member in value)
        }


def members_of(outputs: Outputs) -> dict[str, list[int]]:
    return outputs.members if isinstance(outputs, Results) else {}


def inner_of(outputs: Outputs) -> Outputs:
    return outputs.inner if isinstance(outputs, Results) else {}


def with_size_deciding(want: Outputs, got: Outputs) -> tuple[Outputs, Outputs]:
    """Both, with the values that decide sizes as further outputs."""
    theirs, ours = inner_of(want), inner_of(got)
    names = [name for name in theirs if name.startswith(UNROUNDED) and name in ours]
    return {**want, **{k: theirs[k] for k in names}}, {**got, **{k: ours[k] for k in names}}


def as_array(value: Any) -> Array:
    """Any onnxruntime result as one array: a tensor, a sequence, a map or an absent optional."""
    if value is None:
        return np.empty(0, np.float32)
    if isinstance(value, dict):
        return np.array([[value[key] for key in sorted(value)]])
    if isinstance(value, list):
        pieces = [as_array(piece) for piece in value] or [as_array(None)]
        if pieces[0].ndim == 0 or len({piece.shape[1:] for piece in pieces}) > 1:
            pieces = [piece.ravel() for piece in pieces]
        return np.concatenate(pieces)
    array = np.asarray(value)
    return array.astype(str) if array.dtype == object else array


def run_outputs(session: Session, batches: Iterable[Batch]) -> Iterator[Results]:
    """The outputs for each batch, computed as they are asked for."""
    for batch in batches:
        yield Results(session.run(batch))


class Recording:
    """Outputs in an unnamed scratch file, which can be read through any number of times."""

    def __init__(self, outputs: Iterable[Results]) -> None:
        self._file = nameless_file(self)
        # For each batch: where its arrays start, and its results with nothing in their place.
        self._index: list[tuple[int, Results]] = []
        for results in outputs:
            self._index.append((self._file.tell(), _mapped(results, lambda _: np.empty(0))))
            with writing("a scratch copy of the outputs (TMPDIR chooses the folder)"):
                for array in (*results.values(), *results.inner.values()):
                    np.save(self._file, array, allow_pickle=False)
                self._file.flush()

    def __iter__(self) -> Iterator[Results]:
        for offset, emptied in self._index:
            self._file.seek(offset)
            yield _mapped(emptied, lambda _: np.load(self._file))


def _mapped(results: Results, function: Callable[[Array], Array]) -> Results:
    mapped = copy.copy(results)
    mapped.update({name: function(x) for name, x in results.items()})
    mapped.inner = {name: function(x) for name, x in results.inner.items()}
    return mapped


def record_outputs(session: Session, batches: Sequence[Batch]) -> Recording:
    """Run the reference once, for comparison with candidates after its session is gone."""
    return Recording(run_outputs(session, track(batches, "Running the original")))
