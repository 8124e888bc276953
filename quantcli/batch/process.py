"""Watching over a job's process, so that a hang or a crash costs that job alone."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from quantcli.batch.job import LOG, Job
from quantcli.batch.record import Outcome, Receipt, Status
from quantcli.program.launch import ending
from quantcli.system.machine_paths import without_machine_paths
from quantcli.system.scratch import working_folder
from quantcli.system.threads import NO_TELEMETRY, SERIAL_BLAS

_POLL_SECONDS = 0.1
_PROGRAM = "quantcli.batch.child"


def kill_group(pid: int) -> None:
    """End a job's process and whatever it has started."""
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def run_apart(
    job: Job, folder: Path, staged: Path, threads: int, stop: threading.Event
) -> tuple[Receipt, str]:
    """Run `job` in a new process until it ends, its time is up, or `stop` is set.

    It leaves the files for `folder` in `staged`. Returns its receipt, and what it printed.
    """
    here = job.current_folder if job.current_folder.is_dir() else None  # a worker may lack it
    if here and not folder.is_absolute():
        staged = staged.relative_to(here)
    with working_folder(Path(tempfile.gettempdir())) as scratch, (scratch / LOG).open("wb") as log:
        answer = scratch / "receipt.json"
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-X", "faulthandler", "-m", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=here,
            # Serial, so that a job gives one model whatever share of the cores it has.
            env={**NO_TELEMETRY, **os.environ, **SERIAL_BLAS, "TMPDIR": str(scratch)},
            start_new_session=True,
        )
        with suppress(BrokenPipeError), process:
            try:
                assert process.stdin is not None
                pickle.dump((job, folder, staged, threads, answer), process.stdin)
                process.stdin.flush()
                _wait(process, job.timeout, stop)
            finally:
                code = process.poll()
                kill_group(process.pid)
        printed = (scratch / LOG).read_text("utf-8", "replace")
        printed = without_machine_paths(printed, scratch, job.current_folder)
        if answer.exists():
            return Receipt.model_validate_json(answer.read_bytes()), printed
    status, message = _cause(job, code)
    return Receipt(outcome=Outcome(name=job.name, status=status, message=message)), printed


def _wait(process: "subprocess.Popen[bytes]", seconds: float, stop: threading.Event) -> None:
    deadline = time.monotonic() + seconds
    while process.poll() is None and not stop.is_set() and time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)


def _cause(job: Job, code: int | None) -> tuple[Status, str]:
    if code is None:
        return "timed_out", f"Stopped after {job.timeout:g} s. Raise the job's `timeout`."
    if code == -9:
        return "crashed", "Killed by SIGKILL, most likely for memory. Run fewer jobs at once."
    return "crashed", f"The job's process {ending(code)}. See {LOG}."
