"""A model's outputs as plain arrays, and a way to keep them without holding them in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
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

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__({name: as_array(value) for name, value in values.items()})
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


def run_outputs(session: Session, batches: Iterable[Batch]) -> Iterator[Outputs]:
    """The outputs for each batch, computed as they are asked for."""
    for batch in batches:
        yield Results(session.run(batch))


def run_beside(
    reference: Iterable[Outputs],
    session: Session,
    batches: Iterable[Batch],
    states: Mapping[str, str],
) -> Iterator[tuple[Outputs, Outputs, Batch]]:
    """The reference's outputs and the session's, for each batch.

    Where a batch holds the state that the reference gave last, the session gets its own last
    state instead. So its errors build up as they will in use. `states` has each output's input.
    """
    last: dict[str, tuple[Array, Array]] = {}
    for batch, want in zip(batches, reference, strict=True):
        own = {
            name: ours
            for name, (theirs, ours) in last.items()
            if _is_same(batch.feeds.get(name), theirs)
        }
        got = Results(session.run(replace(batch, feeds={**batch.feeds, **own})))
        got.fed_back = {made for made, fed in states.items() if fed in own}
        last = {
            fed: (want[made], got[made])
            for made, fed in states.items()
            if made in want and made in got
        }
        yield want, got, batch


def _is_same(fed: Array | None, made: Array) -> bool:
    """But for the last bits, in which runtimes and their settings differ."""
    if fed is None or fed.shape != made.shape or not fed.any():
        return False
    return bool(np.abs(fed.astype(float) - made).max() <= 1e-3 * np.abs(made.astype(float)).max())


class Recording:
    """Outputs in an unnamed scratch file, which can be read through any number of times."""

    def __init__(self, outputs: Iterable[Outputs]) -> None:
        self._file = nameless_file(self)
        self._index: list[tuple[int, tuple[str, ...], dict[str, list[int]]]] = []
        for named in outputs:
            self._index.append((self._file.tell(), tuple(named), members_of(named)))
            with writing("a scratch copy of the outputs (TMPDIR chooses the folder)"):
                for array in named.values():
                    np.save(self._file, array, allow_pickle=False)
                self._file.flush()

    def __iter__(self) -> Iterator[Results]:
        for offset, names, members in self._index:
            self._file.seek(offset)
            outputs = Results({name: np.load(self._file) for name in names})
            outputs.members = members
            yield outputs


def record_outputs(session: Session, batches: Sequence[Batch]) -> Recording:
    """Run the reference once, for comparison with candidates after its session is gone."""
    return Recording(run_outputs(session, track(batches, "Running the original")))
