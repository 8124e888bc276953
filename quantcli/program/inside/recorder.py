"""Keeping a copy of each model, and a sample of its calls.

All of it goes to the disk at once, since a process may be killed or leave without cleaning up. No
file stays open, since a program may close descriptors that it does not know.

    DIGEST/files/     the model, named GRAPH, and its external data under numbers
    DIGEST/*.name     a path that it was loaded from; an empty one for bytes
    DIGEST/*.problem  why it, or some of its calls, could not be recorded
    DIGEST/*.calls    one process's sample
"""

from __future__ import annotations

import hashlib
import json
import os
import random
import shutil
import tempfile
import threading
import time
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from . import FILES, GRAPH, LOCATIONS
from .identity import Given, identify
from .shared import SharedFolder
from .spool import Call, Limits, as_number, choose, header_of, read_calls, write_calls
from .traits import traits_of

# So many calls in a row share their lot. Neighbours show whether the calls are a stream, and let a
# state be fed back. Where few calls fit, the sample is spread over at least so many places.
_BURST, _FEWEST_BURSTS = 4, 64
# A process's file is thinned when it has this many times what the limits allow.
_SLACK = 2


class Recorder:
    def __init__(self, shared: SharedFolder, limits: Limits, opened: Collection[str]) -> None:
        self.shared, self.limits, self._opened = shared, limits, opened
        self._begin_process()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin_process)

    def _begin_process(self) -> None:
        self._lock = threading.RLock()
        self._samples: dict[str, _Sample] = {}
        self._noted: set[tuple[str, str]] = set()

    def add_model(self, model: Any, options: Any) -> str | None:
        """Keep the model that a session has loaded, and return its digest."""
        given = identify(model, options)
        if given is None:
            return None
        os.makedirs(self.shared.place(given.digest), exist_ok=True)
        if not os.path.isdir(self.shared.place(given.digest, FILES)):
            self._copy(given)
        self._note(given.digest, ".name", given.path or self._file_with(given.content or b""))
        return given.digest

    def _copy(self, given: Given) -> None:
        folder = tempfile.mkdtemp(dir=self.shared.place(given.digest))
        try:
            if given.path:
                shutil.copyfile(given.path, os.path.join(folder, GRAPH))
            else:
                with open(os.path.join(folder, GRAPH), "wb") as file:
                    file.write(given.content or b"")
            locations = [name for name, path in given.data_files.items() if os.path.isfile(path)]
            for index, location in enumerate(locations):
                shutil.copyfile(given.data_files[location], os.path.join(folder, str(index)))
            if len(locations) < len(given.data_files):
                self.add_problem(given.digest, "the program gives it weights that are in no file")
            with open(os.path.join(folder, LOCATIONS), "w") as listing:
                json.dump(locations, listing)
            with suppress(OSError):  # another process was first
                os.rename(folder, self.shared.place(given.digest, FILES))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _file_with(self, content: bytes) -> str:
        """The file that the program has read these bytes from, if there is one."""
        for path in reversed(list(self._opened)):
            with suppress(OSError):
                if os.path.getsize(path) == len(content):
                    with open(path, "rb") as file:
                        if file.read() == content:
                            return path
        return ""

    def add_problem(self, digest: str, problem: str) -> None:
        self._note(digest, ".problem", problem)

    def _note(self, digest: str, suffix: str, text: str) -> None:
        if (digest, text) not in self._noted:
            self._noted.add((digest, text))
            content = os.fsencode(text)
            path = self.shared.place(digest, hashlib.sha256(content).hexdigest())
            partial = f"{path}.{os.getpid()}"
            with open(partial, "wb") as file:
                file.write(content)
            os.replace(partial, path + suffix)

    def add_call(self, digest: str, inputs: Mapping[str, Any], outputs: Sequence[Any]) -> None:
        """`inputs` are arrays."""
        size = sum(x.nbytes for x in inputs.values())
        if size > self.limits.size:
            self.add_problem(digest, "the inputs of a single call are over --max-megabytes")
            return
        traits = traits_of(list(inputs.values()), outputs)
        with self._lock:
            if digest not in self._samples:
                path = self.shared.place(digest, f"{time.time_ns()}-{os.getpid()}.calls")
                self._samples[digest] = _Sample(path, self.limits, inputs)
            try:
                self._samples[digest].offer(inputs, size, traits)
            except OSError:  # the program may need the room on a full disk
                for sample in self._samples.values():
                    with suppress(OSError):
                        os.remove(sample.path)
                raise


class _Sample:
    """Of one model's calls in one process."""

    def __init__(self, path: str, limits: Limits, first: Mapping[str, Any]) -> None:
        self.path, self._limits = path, limits
        contents = [x.tobytes() for x in first.values()]
        # Processes with other inputs draw other lots, and the same run gives the same sample.
        self._random = random.Random(zlib.crc32(b"".join(contents)))
        fitting = min(limits.calls, limits.size // max(sum(map(len, contents)), 1))
        self._burst = min(max(fitting // _FEWEST_BURSTS, 1), _BURST)
        self._made, self._lot = 0, 0.0
        self._calls, self._size, self._end = 0, 0, len(as_number(0))
        # For each trait, the lowest lot of a call that has been dropped. No higher one can stay.
        self._cutoffs: dict[tuple[str, int], float] = {}
        write_calls(path, 0, ())

    def offer(self, inputs: Mapping[str, Any], size: int, traits: list[tuple[str, int]]) -> None:
        number, self._made = self._made, self._made + 1
        if number % self._burst == 0:
            self._lot = round(self._random.random(), 12)
        with open(self.path, "r+b", buffering=0) as file:
            file.write(as_number(self._made))
            if any(self._lot < self._cutoffs.get(trait, 1) for trait in traits):
                described = [(name, x.dtype.str, list(x.shape)) for name, x in inputs.items()]
                header = header_of(Call(0, number, self._lot, traits, described, size))
                rest = memoryview(b"".join([header, *(x.tobytes() for x in inputs.values())]))
                file.truncate(file.seek(self._end))  # past a call that an interrupt has cut short
                while rest:
                    rest = rest[file.write(rest) :]
                self._calls, self._size, self._end = self._calls + 1, self._size + size, file.tell()
        if self._calls > _SLACK * self._limits.calls or self._size > _SLACK * self._limits.size:
            self._thin()

    def _thin(self) -> None:
        _, stored = read_calls(self.path)
        kept = choose(stored, self._limits)
        numbers = {each.call.number for each in kept}
        for call in (each.call for each in stored if each.call.number not in numbers):
            for feature, value in call.traits:
                trait = feature, value
                self._cutoffs[trait] = min(call.lot, self._cutoffs.get(trait, 1))
        partial = f"{self.path}.partial"
        try:
            write_calls(partial, self._made, kept)
            self._calls, self._size = len(kept), sum(each.call.size for each in kept)
            self._end = os.path.getsize(partial)
            os.replace(partial, self.path)
        finally:
            with suppress(OSError):
                os.remove(partial)
