"""A model's outputs as plain arrays, and a way to keep them without holding them in memory."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import Session
from quantcli.system.files import writing
from quantcli.system.progress import track
from quantcli.system.scratch import nameless_file

Outputs = Mapping[str, Array]


class Results(dict[str, Array]):
    """Outputs by name. A sequence is one array, and `members` has the sizes of its members."""

    def __init__(self, values: Mapping[str, Any], seconds: Sequence[float] = ()) -> None:
        super().__init__({name: as_array(value) for name, value in values.items()})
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
        # For each batch: where its arrays start, their names, and its results without them.
        self._index: list[tuple[int, tuple[str, ...], Results]] = []
        for results in outputs:
            emptied = copy.copy(results)
            emptied.clear()
            self._index.append((self._file.tell(), tuple(results), emptied))
            with writing("a scratch copy of the outputs (TMPDIR chooses the folder)"):
                for array in results.values():
                    np.save(self._file, array, allow_pickle=False)
                self._file.flush()

    def __iter__(self) -> Iterator[Results]:
        for offset, names, emptied in self._index:
            self._file.seek(offset)
            results = copy.copy(emptied)
            results.update({name: np.load(self._file) for name in names})
            yield results


def record_outputs(session: Session, batches: Sequence[Batch]) -> Recording:
    """Run the reference once, for comparison with candidates after its session is gone."""
    return Recording(run_outputs(session, track(batches, "Running the original")))
