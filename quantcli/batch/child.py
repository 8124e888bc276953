"""The process of one job. It reads its order from stdin, and ends when stdin is closed."""

import gc
import os
import pickle
import sys
import threading
import traceback
from pathlib import Path

from quantcli.batch.job import LOG, Job
from quantcli.batch.process import kill_group
from quantcli.batch.record import Outcome, Receipt, Status
from quantcli.system.errors import InputError, QuantcliError
from quantcli.system.files import write_atomic


def main() -> None:
    """Run the job, and leave its receipt where the order says."""
    job, folder, staged, threads, answer = pickle.load(sys.stdin.buffer)
    lifeline = os.dup(sys.stdin.fileno())
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())  # user code must not wait on it
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
    write_atomic(answer, _receipt(job, folder, staged, threads).model_dump_json())


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    kill_group(os.getpid())


def _receipt(job: Job, folder: Path, staged: Path, threads: int) -> Receipt:
    status: Status = "crashed"
    try:
        from quantcli.batch.steps import run_steps  # slow, so only once the parent is watched

        return run_steps(job, folder, staged, threads)
    except InputError as error:
        status, message = "refused", str(error)
    except MemoryError:
        message = "Out of memory. Run fewer jobs at once, or use smaller batches."
    except Exception as error:
        traceback.print_exc()
        known = isinstance(error, QuantcliError)
        message = str(error) if known else f"{type(error).__name__}: {error}. See {LOG}."
    print(message, file=sys.stderr)
    return Receipt(outcome=Outcome(name=job.name, status=status, message=message))


if __name__ == "__main__":
    main()
    gc.freeze()  # or the interpreter would search everything once more as it exits
