"""Bringing one job's folder up to date. Local runs and Dask workers both do just this."""

import threading
import time
from pathlib import Path

from quantcli.batch.job import MODEL, RECEIPT, Job
from quantcli.batch.process import run_apart
from quantcli.batch.record import Outcome
from quantcli.batch.reuse import earlier_outcome, inputs_hash
from quantcli.system.errors import QuantcliError
from quantcli.system.files import write_atomic, writing


def attempt(job: Job, folder: Path, threads: int, stop: threading.Event) -> Outcome:
    """Run `job`, unless `folder` already holds its result."""
    started = time.monotonic()
    inputs = inputs_hash(job)
    if earlier := earlier_outcome(job, folder, inputs):
        return earlier
    try:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            # An earlier model stays until a new one replaces it, but no report may outlive its run.
            for name in {*job.files()} - {MODEL}:
                (folder / name).unlink(missing_ok=True)
            receipt = run_apart(job, folder, threads, stop)
        outcome = _completed(receipt.outcome, folder / job.result, time.monotonic() - started)
        if not stop.is_set():
            receipt = receipt.model_copy(update={"inputs": inputs, "outcome": outcome})
            write_atomic(folder / RECEIPT, receipt.model_dump_json(indent=2) + "\n")
    except QuantcliError as error:
        return Outcome(name=job.name, status="crashed", message=str(error))
    return outcome


def _completed(outcome: Outcome, result: Path, seconds: float) -> Outcome:
    warnings = outcome.warnings
    if not outcome.written and result.exists():
        warnings += (f"The {result.name} in this job's folder is from an earlier run.",)
    return outcome.model_copy(update={"seconds": round(seconds, 1), "warnings": warnings})
