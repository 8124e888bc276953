"""Running jobs on the workers of a Dask scheduler, over shared storage."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from quantcli.batch.attempt import attempt
from quantcli.batch.job import Job
from quantcli.batch.record import Outcome
from quantcli.system.errors import InputError
from quantcli.system.files import writing
from quantcli.system.scratch import working_folder
from quantcli.system.threads import cores

CONNECT_SECONDS = 30
_POLL_SECONDS = 0.5


@contextmanager
def connected(
    address: str, output: Path, stop: threading.Event
) -> Iterator[Callable[[Job], Outcome]]:
    """A function that runs one job on the cluster and waits for it."""
    try:
        import distributed
    except ImportError as error:
        raise InputError(
            "--scheduler needs Dask. Install quantcli with the extra: pip install '.[dask]'."
        ) from error
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # outcomes tell of each fault
    library: Any = distributed
    try:
        client = library.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address} ({error}). Check the address."
        ) from error
    with client:
        with writing(output):
            output.mkdir(parents=True, exist_ok=True)
        with working_folder(output) as marker:
            yield partial(_submit, client, output, marker, stop)


def _submit(client: Any, output: Path, marker: Path, stop: threading.Event, job: Job) -> Outcome:
    """When a worker dies, the scheduler gives its job to another."""
    try:
        future = client.submit(
            partial(_on_worker, job, output / job.name, marker.absolute()), pure=False
        )
        staffed = time.monotonic()
        while not stop.is_set() and time.monotonic() - staffed < job.timeout:
            with suppress(TimeoutError):
                outcome: Outcome = future.result(timeout=_POLL_SECONDS)
                return outcome
            staffed = time.monotonic() if client.nthreads() else staffed
        future.cancel()
        message = f"The scheduler had no worker for {job.timeout:g} s. Start one."
        return Outcome(name=job.name, status="timed_out", message=message)
    except Exception as error:  # lost workers, a lost scheduler, or whatever a worker raised
        message = (
            f"Dask could not run the job ({type(error).__name__}: {error}). "
            "Check the cluster, and that each machine of it has this version of quantcli."
        )
        return Outcome(name=job.name, status="crashed", message=message)


def _on_worker(job: Job, folder: Path, marker: Path) -> Outcome:
    from distributed import get_worker

    worker = get_worker()
    if not marker.is_dir():
        message = (
            f"The worker {worker.address} does not see {folder.parent}. "
            "Put the models, data and output on storage that has the same path everywhere."
        )
        return Outcome(name=job.name, status="refused", message=message)
    return attempt(job, folder, max(1, cores() // worker.state.nthreads), threading.Event())
