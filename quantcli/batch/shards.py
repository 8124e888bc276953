"""Splitting a batch across CI runners, and putting their summaries together again."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from quantcli.batch.job import Job
from quantcli.batch.record import Outcome, Summary
from quantcli.batch.reuse import plan_hash
from quantcli.system.errors import InputError

Shard = tuple[int, int]


def share(jobs: Sequence[Job], shard: Shard | None) -> Sequence[Job]:
    """Jobs are dealt in turn, so that the configs of one large model go to different runners."""
    return jobs if shard is None else jobs[shard[0] - 1 :: shard[1]]


def label(shard: Shard | None) -> str:
    """What a shard adds to the names of its summary files, so that all fit in one folder."""
    return "" if shard is None else f"-{shard[0]}-of-{shard[1]}"


def merge(jobs: Sequence[Job], folders: Sequence[Path]) -> list[Outcome]:
    """Every job's outcome, from the shards' summaries in `folders` or one level below."""
    patterns = ("summary-*-of-*.json", "*/summary-*-of-*.json")
    found = {
        file.resolve() for folder in folders for each in patterns for file in folder.glob(each)
    }
    if not found:
        names = ", ".join(map(str, folders))
        raise InputError(f"There is no shard's summary in {names}. Run --shard I/N first.")
    plan = plan_hash(jobs)
    outcomes: dict[str, tuple[Outcome, Path]] = {}
    for file in sorted(found):
        for outcome in _read(file, plan).jobs:
            other = outcomes.setdefault(outcome.name, (outcome, file))[1]
            if other != file:
                raise InputError(
                    f"{other} and {file} both report on {outcome.name!r}. "
                    "Remove the one from an earlier run."
                )
    message = "No shard reported on this job. Check that every shard ran and was collected."
    return [
        outcomes[job.name][0]
        if job.name in outcomes
        else Outcome(name=job.name, status="missing", message=message)
        for job in jobs
    ]


def _read(file: Path, plan: str) -> Summary:
    try:
        summary = Summary.model_validate_json(file.read_bytes())
    except (OSError, ValidationError) as error:
        raise InputError(
            f"{file} is damaged, or from another version of quantcli. Run that shard again."
        ) from error
    if summary.plan != plan:
        raise InputError(f"{file} is from a different jobs file. Run that shard again.")
    return summary
