"""Running a program again and again on the same input, with some of its models swapped."""

import json
import os
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from quantcli.program import launch
from quantcli.system.errors import InputError, QuantcliError
from quantcli.system.scratch import working_folder

MAX_PRINTED_BYTES = 256 << 20
_CHUNK, _LAST_WORDS = 1 << 16, 400
# A process's peak memory starts at its parent's, so a small one stands in between.
_MEASURER = """
import json, resource, subprocess, sys
try:
    code = subprocess.call(sys.argv[2:])
except OSError as error:
    sys.exit(error.strerror)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
with open(sys.argv[1], "w") as file:
    json.dump([code, usage.ru_utime + usage.ru_stime, peak], file)
"""


@dataclass(frozen=True)
class Run:
    lines: list[bytes]
    # Negative if a signal ended it.
    code: int
    cpu_seconds: float
    peak_bytes: int
    # The digests of the models that it asked for, and if there are none, why.
    loaded: frozenset[str]
    why_no_model: str
    # The end of what it printed on stderr.
    last_words: str


class Program:
    def __init__(self, command: Sequence[str]) -> None:
        if sys.platform == "win32":
            raise InputError("replay needs Linux or macOS.")
        launch.check_command(command)
        self._command, self._input, self.runs = command, _Input(), 0

    def run(self, replacements: Mapping[str, Path]) -> Run:
        """`replacements` has the file to load for a model, by the model's digest."""
        self.runs += 1
        with working_folder(Path(tempfile.gettempdir())) as scratch:
            (shared := scratch / "shared").mkdir()
            files = {digest: str(path.absolute()) for digest, path in replacements.items()}
            environment = launch.environment_for(shared, replacements=files)
            # Or the order of a set, and with it the program's lines, would differ in every run.
            environment.setdefault("PYTHONHASHSEED", "0")
            printed = self._printed(environment, scratch)
            last_words = _end_of(scratch / "stderr")
            if not (scratch / "usage").exists():
                raise InputError(f"Cannot run {self._command[0]}: {last_words or 'it was killed'}.")
            if fault := launch.fault_in(shared):
                raise QuantcliError(f"The models could not be swapped in the program: {fault}.")
            code, seconds, peak = json.loads((scratch / "usage").read_bytes())
            loaded = frozenset(path.name for path in shared.iterdir())
            why = launch.why_no_model(shared) if not any(len(x) == 64 for x in loaded) else ""
            return Run(printed.splitlines(), code, seconds, peak, loaded, why, last_words)

    def _printed(self, environment: Mapping[str, str], scratch: Path) -> bytes:
        command = [sys.executable, "-I", "-S", "-c", _MEASURER, str(scratch / "usage")]
        with self._input.anew() as stdin, (scratch / "stderr").open("wb") as stderr:
            process = subprocess.Popen(
                [*command, *self._command],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=environment,
                start_new_session=True,
            )
        with process:
            try:
                assert process.stdout is not None
                printed: bytes = process.stdout.read(MAX_PRINTED_BYTES + 1)
                if len(printed) > MAX_PRINTED_BYTES:
                    limit = f"{MAX_PRINTED_BYTES >> 20} MiB"
                    raise InputError(f"The program prints over {limit}. Give it less input.")
                process.wait()
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
        return printed


def _end_of(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _LAST_WORDS, 0))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return lines[-1].rstrip(".") if lines else ""


class _Input:
    """Our own standard input, from its start for every run. A terminal gives the program none."""

    def __init__(self) -> None:
        self._mode = 0 if os.isatty(0) else os.fstat(0).st_mode
        self._start = os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(self._mode) else 0
        # A pipe may never end, so it is read only as far as the program reads.
        self._chunks: list[bytes] = []
        self._reading = threading.Lock()

    @contextmanager
    def anew(self) -> Iterator[int]:
        """A descriptor for the next run."""
        if stat.S_ISREG(self._mode):
            os.lseek(0, self._start, os.SEEK_SET)
            yield 0
        elif stat.S_ISFIFO(self._mode) or stat.S_ISSOCK(self._mode):
            theirs, ours = os.pipe()
            threading.Thread(target=self._feed, args=(ours,), daemon=True).start()
            try:
                yield theirs
            finally:
                os.close(theirs)
        else:
            yield subprocess.DEVNULL

    def _feed(self, descriptor: int) -> None:
        with suppress(OSError), os.fdopen(descriptor, "wb") as pipe:  # the program may end first
            for index in count():
                if index == len(self._chunks):
                    with self._reading:
                        if index == len(self._chunks):
                            self._chunks.append(os.read(0, _CHUNK))
                if not self._chunks[index]:
                    return
                pipe.write(self._chunks[index])
                pipe.flush()
