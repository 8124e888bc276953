"""Bringing one job's folder up to date. Local runs and Dask workers both do just this."""

import shutil
import threading
import time
from pathlib import Path

from pydantic import ValidationError

from quantcli.batch.job import LOG, RECEIPT, Job, is_of_model
from quantcli.batch.process import run_apart
from quantcli.batch.record import Outcome, Receipt, Status
from quantcli.batch.reuse import earlier_outcome, inputs_hash
from quantcli.system.errors import InputError, QuantcliError
from quantcli.system.files import file_hash, write_atomic, writing
from quantcli.system.machine_paths import without_machine_paths
from quantcli.system.owned_folder import RECORD, OwnedFolder, Record


def attempt(job: Job, folder: Path, threads: int, stop: threading.Event) -> Outcome:
    """Run `job`, unless `folder` already holds its result."""
    started = time.monotonic()
    anchored, place = job.anchored(), job.current_folder / folder
    inputs = inputs_hash(anchored)
    if earlier := earlier_outcome(anchored, place, inputs):
        return earlier
    try:
        with writing(folder):
            owned = OwnedFolder(place, proof=_proof_in_receipt(place))
            owned.check(anchored.files())
            with owned.staging() as nothing:
                # An earlier model stays until a new one replaces it. No report outlives its run.
                owned.commit(nothing, keeps=is_of_model)
            with owned.staging() as staged:
                receipt, log = run_apart(job, folder, staged, threads, stop)
                outcome = _completed(receipt.outcome, place / anchored.result, started)
                if stop.is_set():
                    return outcome
                if not receipt.outputs:  # what a job has staged before it broke off is no result
                    shutil.rmtree(staged)
                receipt = receipt.model_copy(update={"inputs": inputs, "outcome": outcome})
                write_atomic(staged / LOG, log)
                write_atomic(staged / RECEIPT, receipt.model_dump_json(indent=2) + "\n")
                owned.commit(staged, keeps=lambda name: not outcome.written and is_of_model(name))
    except QuantcliError as error:
        message = (
            str(error)
            if folder.is_absolute()
            else without_machine_paths(str(error), job.current_folder)
        )
        status: Status = "refused" if isinstance(error, InputError) else "crashed"
        return Outcome(name=job.name, status=status, message=message)
    return outcome


def _proof_in_receipt(folder: Path) -> Record | None:
    """In a folder of version 1, which has no record, the receipt tells which files are ours."""
    if (folder / RECORD).exists():
        return None
    try:
        receipt = Receipt.model_validate_json((folder / RECEIPT).read_bytes())
    except (OSError, ValidationError):
        return None
    unlisted = {
        name: file_hash(folder / name) for name in (RECEIPT, LOG) if (folder / name).is_file()
    }
    return {name: [digest] for name, digest in (receipt.outputs | unlisted).items()}


def _completed(outcome: Outcome, result: Path, started: float) -> Outcome:
    warnings, seconds = outcome.warnings, time.monotonic() - started
    if not outcome.written and result.exists():
        warnings += (f"The {result.name} in this job's folder is from an earlier run.",)
    return outcome.model_copy(update={"seconds": round(seconds, 1), "warnings": warnings})
