"""A bounded sample of one model's calls in one process."""

from __future__ import annotations

import math
import os
import random
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from .spool import (
    BUFFER_BYTES,
    Call,
    Limits,
    Stored,
    as_number,
    choose,
    header_of,
    read_calls,
    write_calls,
)
from .traits import traits_of

# So many calls in a row share their lot. Neighbours show whether the calls are a stream, and let a
# state be fed back. Where few calls fit, the sample is spread over at least so many places.
_BURST, _FEWEST_BURSTS = 4, 64
_LOT_BITS = 30
# The sample is thinned when it has this many times what the limits allow. Writing its file anew
# takes longer, and waits until that has so many times the bytes or the calls.
_SLACK, _MOST_FILE_SIZE, _MOST_IN_FILE = 1.25, 2, 8
# A model's run empties the processor's caches, after which the work on one call takes five times as
# long. So small calls that come quickly wait for each other, after the first so many. A kill loses
# those that are waiting.
_MOST_WAITING, _MOST_WAITING_SECONDS, _SMALL_BYTES = 64, 0.25, 1 << 16


class Sample:
    """Its file also holds calls that have been dropped since."""

    def __init__(self, path: str, limits: Limits, first: Mapping[str, Any]) -> None:
        self.path, self._limits = path, limits
        contents = [x.tobytes() for x in first.values()]
        # Processes with other inputs draw other lots, and the same run gives the same sample.
        self._random = random.Random(zlib.crc32(b"".join(contents)))
        fitting = min(limits.calls, limits.size // max(sum(map(len, contents)), 1))
        self._burst = min(max(fitting // _FEWEST_BURSTS, 1), _BURST)
        self._made = self._lot = self._kept_size = self._in_file = 0
        self._kept: list[Stored] = []
        self._waiting: list[tuple[Mapping[str, Any], int, Sequence[Any]]] = []
        self._flushed = 0.0
        # For each trait, the lowest lot of a call that has been dropped. No higher one can stay.
        self._cutoffs: dict[int, float] = {}
        write_calls(path, 0, ())

    def add(self, inputs: dict[str, Any], size: int, outputs: list[Any]) -> None:
        """It may keep `inputs` and `outputs`, but none of the arrays in them."""
        self._waiting.append((inputs, size, outputs))
        for x in outputs:
            size += 0 if x is None else x.nbytes
        if (
            self._made >= _MOST_WAITING > len(self._waiting)
            and size <= _SMALL_BYTES
            and time.monotonic() - self._flushed < _MOST_WAITING_SECONDS
        ):
            for name, x in inputs.items():
                inputs[name] = x.copy()
            for index, x in enumerate(outputs):
                outputs[index] = None if x is None else x.copy()
        else:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._flushed = self._waiting, [], time.monotonic()
        if not waiting:
            return
        with open(self.path, "r+b", BUFFER_BYTES) as file:
            file.write(as_number(self._made + len(waiting)))
            end = file.seek(0, os.SEEK_END)
            for inputs, size, outputs in waiting:
                if call := self._drawn(inputs, size, outputs):
                    contents = [header_of(call), *(x.tobytes() for x in inputs.values())]
                    start, end = end, end + file.write(b"".join(contents))
                    self._keep(Stored(call, self.path, end - size, start))
        limits = self._limits
        if end > _MOST_FILE_SIZE * limits.size or self._in_file > _MOST_IN_FILE * limits.calls:
            self._thin()
            self._compact()

    def _drawn(self, inputs: Mapping[str, Any], size: int, outputs: Sequence[Any]) -> Call | None:
        """The next call, if it has a chance to stay."""
        number, self._made = self._made, self._made + 1
        if number % self._burst == 0:
            self._lot = self._random.getrandbits(_LOT_BITS)
        traits = traits_of(inputs.values(), size, outputs)
        for trait in traits:
            if self._lot < self._cutoffs.get(trait, math.inf):
                described = tuple([(name, x.dtype.str, x.shape) for name, x in inputs.items()])
                return Call(0, number, self._lot, traits, size, described)
        return None

    def _keep(self, stored: Stored) -> None:
        self._kept.append(stored)
        self._kept_size, self._in_file = self._kept_size + stored.call.size, self._in_file + 1
        limits = self._limits
        if len(self._kept) > _SLACK * limits.calls or self._kept_size > _SLACK * limits.size:
            self._thin()

    def _thin(self) -> None:
        chosen = choose(self._kept, self._limits)
        numbers = {each.call.number for each in chosen}
        for call in (each.call for each in self._kept if each.call.number not in numbers):
            for trait in call.traits:
                self._cutoffs[trait] = min(call.lot, self._cutoffs.get(trait, math.inf))
        self._kept, self._kept_size = chosen, sum(each.call.size for each in chosen)

    def _compact(self) -> None:
        partial = f"{self.path}.partial"
        try:
            write_calls(partial, self._made, self._kept)
            moved = [each._replace(path=self.path) for each in read_calls(partial)[1]]
            os.replace(partial, self.path)
            self._kept, self._in_file = moved, len(moved)
        finally:
            with suppress(OSError):
                os.remove(partial)
