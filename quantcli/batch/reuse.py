"""Whether a finished job still stands. Only content counts: no path, date or size does."""

import hashlib
import json
import platform
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quantcli.batch.job import RECEIPT, Job
from quantcli.batch.record import Outcome, Receipt
from quantcli.data.fingerprint import fingerprint_source
from quantcli.data.listing import files_under
from quantcli.system.errors import InputError
from quantcli.system.files import code_hash, file_hash
from quantcli.system.user_code import parse_reference

_LIBRARIES = ("onnx", "numpy", "scipy", "pillow", "transformers", "tokenizers", "soundfile")


def plan_hash(jobs: Sequence[Job]) -> str:
    """What the jobs ask for, equal in every checkout. It reads no file."""
    asked = (
        [job.name, *map(_name, (job.model, job.data, job.eval_data)), _settings(job, _name)]
        for job in jobs
    )
    return _hash(asked)


def _name(path: Path | None) -> str | None:
    return None if path is None else path.name


def inputs_hash(job: Job) -> str | None:
    """What decides the job's result, external data apart; None where that cannot be told."""
    reading = job.steps[-1].config.data
    try:
        data = [
            fingerprint_source(path, reading, job.model) if path else ""
            for path in (job.data, job.eval_data)
        ]
        if None in data:
            return None
        return _hash([_versions(), _model_hash(job.model), data, _settings(job, file_hash)])
    except (OSError, InputError):
        return None  # the job itself will say what is wrong


def _model_hash(model: Path) -> str:
    if not model.is_dir():
        return file_hash(model)
    return _hash([x.relative_to(model).as_posix(), file_hash(x)] for x in files_under(model))


def earlier_outcome(job: Job, folder: Path, inputs: str | None) -> Outcome | None:
    """The outcome in `folder`, if it is for these inputs and its files are untouched."""
    try:
        receipt = Receipt.model_validate_json((folder / RECEIPT).read_bytes())
        stands = (
            inputs is not None
            and receipt.inputs == inputs
            and _is_repeatable(receipt.outcome)
            and all(file_hash(folder / name) == was for name, was in receipt.outputs.items())
            and external_hashes(job.model, receipt.external_data) == receipt.external_data
        )
    except (OSError, InputError, ValidationError):
        return None
    return receipt.outcome.model_copy(update={"name": job.name, "reused": True}) if stands else None


def external_hashes(model: Path, locations: Iterable[str]) -> dict[str, str]:
    """The content behind each of a model's external locations."""
    if not locations:
        return {}
    from quantcli.graph.external import find_data  # slow to import, and seldom needed

    return {location: file_hash(find_data(model, location)) for location in locations}


def _is_repeatable(outcome: Outcome) -> bool:
    gates = (gate for step in outcome.steps for gate in step.gates)
    too_slow = any(gate.gate == "max_latency_ratio" and not gate.passed for gate in gates)
    return outcome.status in ("passed", "failed") and not too_slow


def _settings(job: Job, stand_in: Callable[[Path], Any]) -> list[Any]:
    """The steps as plain data, with `stand_in(file)` for each file that a config names."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, str) and (function := parse_reference(value)):
            return [stand_in(function[0]), function[1]]
        return stand_in(value) if isinstance(value, Path) else value

    # Setting a key to its default can differ from leaving it out, so only set keys are dumped.
    configs = (step.config.model_dump(exclude_unset=True, exclude={"cache"}) for step in job.steps)
    return [[step.command for step in job.steps], plain(list(configs)), job.keep_failed]


@cache
def _versions() -> list[str]:
    libraries = {
        f"{name} {found.version}"
        for found in distributions()
        if (name := (found.name or "").lower()).startswith(_LIBRARIES)
    }
    return [code_hash(), platform.python_version(), *sorted(libraries)]


def _hash(items: Iterable[Any]) -> str:
    return hashlib.sha256(json.dumps(list(items), sort_keys=True).encode()).hexdigest()
