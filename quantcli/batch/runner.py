"""Running many jobs at once, here or on a cluster."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from quantcli.batch import cluster
from quantcli.batch.attempt import attempt
from quantcli.batch.job import Job
from quantcli.batch.record import Outcome
from quantcli.system.errors import InputError
from quantcli.system.files import check_writable
from quantcli.system.threads import cores

Watcher = Callable[[Job, Outcome | None], None]
"""Told of a job as it starts, and with its outcome as it ends."""

_AT_ONCE_ON_A_CLUSTER = 256


def check_outputs(jobs: Sequence[Job], output: Path, summaries: Sequence[Path]) -> None:
    """Refuse, before any job starts, to write where that is impossible or would harm an input."""
    inputs = {path.resolve() for job in jobs for path in _inputs(job)}
    for path in (*summaries, *(output / job.name / name for job in jobs for name in job.files())):
        check_writable(path)
        if inputs & {path.resolve(), *path.resolve().parents}:
            raise InputError(f"{path} is an input, or among the data. Choose another output.")
    for folder in ((output / job.name / job.result).resolve() for job in jobs):
        if any(folder in (path, *path.parents) for path in inputs):
            raise InputError(f"{folder} is an input, or holds one. Choose another output.")


def _inputs(job: Job) -> Iterator[Path]:
    baselines = (step.config.gates.baseline for step in job.steps)
    return (path for path in (job.model, job.data, job.eval_data, *baselines) if path)


def run_jobs(
    jobs: Sequence[Job], output: Path, at_once: int | None, scheduler: str | None, watcher: Watcher
) -> list[Outcome]:
    """The outcomes, in the order of `jobs`. An interrupt ends the local jobs that are running."""
    at_once = max(1, min(at_once or (_AT_ONCE_ON_A_CLUSTER if scheduler else 1), len(jobs)))
    threads = max(1, cores() // at_once)
    stop = threading.Event()
    with ExitStack() as stack:
        submit = scheduler and stack.enter_context(cluster.connected(scheduler, output, stop))

        def run(job: Job) -> Outcome:
            watcher(job, None)
            outcome = submit(job) if submit else attempt(job, output / job.name, threads, stop)
            if not stop.is_set():
                watcher(job, outcome)
            return outcome

        pool = ThreadPoolExecutor(at_once)
        try:
            return list(pool.map(run, jobs))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
