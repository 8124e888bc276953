"""Feeds that come from Python: a mapping, an iterable, or the function of `file.py:function`."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from quantcli.data.fit import fit
from quantcli.data.piece import Column, Piece, Reading, Rows, Spool, array_piece
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch
from quantcli.system.errors import DataError
from quantcli.system.user_code import load_function, running

MAX_FEEDS = 100_000
"""Without `max_samples`, a generator that yields more than this is taken to be endless."""

_END = object()


def read_function(reference: str, reading: Reading) -> list[Piece]:
    """Call the user's function once, and keep what it yields."""
    function = load_function(reference, DataError)
    with running(reference, DataError):
        result = function()
    if isinstance(result, Iterable) and not isinstance(result, Mapping | np.ndarray | Sequence):
        result = _guarded(result, reference)
    return read_feeds(result, reading, reference)


def read_feeds(feeds: Any, reading: Reading, source: str = "the data") -> list[Piece]:
    """Feeds that are in memory stay there; those of a one-shot iterable go to a scratch file."""
    if isinstance(feeds, Mapping | np.ndarray | Batch):
        return [array_piece(source, _arrays(feeds, reading, source))]
    if not isinstance(feeds, Iterable) or isinstance(feeds, str | bytes):
        raise _not_a_feed(feeds, source)
    spool = None if isinstance(feeds, Sequence) else reading.spool
    pieces, samples = [], 0
    for index, feed in enumerate(feeds):
        place = f"{source} (feed {index})"
        arrays = _arrays(feed, reading, place)
        columns: dict[str, Column] = dict(arrays)
        if spool:
            columns |= {
                name: _Spooled(spool, array) for name, array in arrays.items() if array.size
            }
        pieces.append(array_piece(place, columns))
        if spool and reading.max_samples:
            samples += fit(pieces[-1], reading.inputs, []).samples
            if samples >= reading.max_samples:
                break
        elif spool and index >= MAX_FEEDS:
            raise DataError(f"{source} yields over {MAX_FEEDS:,} feeds. Set `max_samples`.")
    return pieces


def _guarded(feeds: Iterable[Any], reference: str) -> Iterator[Any]:
    """Only the user's own steps count as their code."""
    with running(reference, DataError):
        iterator = iter(feeds)
    while True:
        with running(reference, DataError):
            feed = next(iterator, _END)
        if feed is _END:
            return
        yield feed


def _arrays(feed: Any, reading: Reading, source: str) -> dict[str, Array]:
    if isinstance(feed, Batch):
        feed = dict(feed.feeds) | ({} if feed.labels is None else {"label": feed.labels})
    elif hasattr(feed, "__array__"):
        feed = {reading.sole_input(source).name: feed}
    if not isinstance(feed, Mapping):
        raise _not_a_feed(feed, source)
    arrays = {}
    for name, value in feed.items():
        try:
            array = np.asarray(value)
            if array.dtype.hasobject and not all(isinstance(item, str) for item in array.flat):
                raise ValueError("it holds Python objects")
        except (ValueError, TypeError, RuntimeError) as error:
            raise DataError(f"{source}: {name!r} is not an array ({error}). Give one.") from error
        arrays[str(name)] = array.astype(str) if array.dtype.hasobject else array
    return arrays


def _not_a_feed(value: Any, source: str) -> DataError:
    return DataError(
        f"{source} gave a {type(value).__name__}, not feeds. Give mappings from input names to "
        "arrays, such as {'x': array, 'label': classes}."
    )


class _Spooled:
    def __init__(self, spool: Spool, array: Array) -> None:
        self._spool, self._dtype, self.shape = spool, array.dtype, array.shape
        self._offset = spool.append(io.BytesIO(array.tobytes()))

    def __getitem__(self, rows: Rows) -> Array:
        mapped = np.memmap(self._spool.file, self._dtype, "r", self._offset, self.shape)
        return np.array(mapped[rows])
