"""Keeping a copy of each model, and a sample of its calls.

It goes to the disk as the program runs, since a process may be killed. No file stays open, since a
program may close descriptors that it does not know.

    DIGEST/files/     the model, named GRAPH, and its external data under numbers
    DIGEST/*.name     a path that it was loaded from; an empty one for bytes
    DIGEST/*.problem  why it, or some of its calls, could not be recorded
    DIGEST/*.calls    one process's sample
"""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NoReturn

from . import FILES, GRAPH, LOCATIONS
from .identity import Given, identify
from .sample import Sample
from .shared import SharedFolder
from .spool import Limits


class Recorder:
    def __init__(self, shared: SharedFolder, limits: Limits, opened: Collection[str]) -> None:
        self.shared, self.limits, self._opened = shared, limits, opened
        self._begin_process()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin_process)

    def _begin_process(self) -> None:
        self._lock = threading.RLock()
        self._samples: dict[str, Sample] = {}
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

    def add_call(self, digest: str, inputs: dict[str, Any], outputs: list[Any]) -> None:
        """`inputs` are arrays, and so is each of the `outputs` that is not None."""
        size = 0
        for x in inputs.values():
            size += x.nbytes
        if size > self.limits.size:
            self.add_problem(digest, "the inputs of a single call are over --max-megabytes")
            return
        with self._lock:
            if digest not in self._samples:
                path = self.shared.place(digest, f"{time.time_ns()}-{os.getpid()}.calls")
                self._samples[digest] = Sample(path, self.limits, inputs)
            try:
                self._samples[digest].add(inputs, size, outputs)
            except OSError:  # the program may need the room on a full disk
                for sample in self._samples.values():
                    with suppress(OSError):
                        os.remove(sample.path)
                raise

    def flush(self) -> None:
        with self.shared.guarded(), self._lock:
            for sample in self._samples.values():
                sample.flush()

    def flush_at_exit(self) -> None:
        """multiprocessing's workers leave by `os._exit`, which runs no handler."""
        leave = os._exit

        def flush_and_leave(status: int) -> NoReturn:
            try:
                self.flush()
            finally:
                leave(status)

        os._exit = flush_and_leave
        atexit.register(self.flush)
