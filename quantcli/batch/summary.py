"""A batch's one verdict, for people and for CI, and the shards that it may be joined from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from quantcli.batch.job import Job
from quantcli.batch.record import Outcome, Summary
from quantcli.batch.reuse import plan_hash
from quantcli.reports import html, junit, markdown
from quantcli.reports.blocks import Block, Cell, Note, Table, counted, number
from quantcli.reports.document import Page
from quantcli.system.errors import InputError
from quantcli.system.seals import BLANK, write_sealed

Shard = tuple[int, int]
_IN_ORDER_UP_TO = 40
COLUMNS = ("Job", "Verdict", "Agreement", "SQNR, dB", "Size", "Latency", "Seconds")


def share(jobs: Sequence[Job], shard: Shard | None) -> Sequence[Job]:
    """Jobs are dealt in turn, so that the configs of one large model go to different runners."""
    return jobs if shard is None else jobs[shard[0] - 1 :: shard[1]]


def label(shard: tuple[object, object] | None) -> str:
    """What a shard adds to the names of its summary files, so that all fit in one folder."""
    return "" if shard is None else f"-{shard[0]}-of-{shard[1]}"


def merge(jobs: Sequence[Job], folders: Sequence[Path]) -> list[Outcome]:
    """Every job's outcome, from the shards' summaries in `folders` or one level below."""
    patterns = ("summary-*-of-*.json", "*/summary-*-of-*.json")
    matches = (file for folder in folders for each in patterns for file in folder.glob(each))
    found = {file.resolve(): file for file in matches}.values()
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


def summarise(jobs: Sequence[Job], shard: Shard | None, outcomes: Sequence[Outcome]) -> Summary:
    """`jobs` are those of the whole file, whichever shard this is."""
    worst = max((outcome.exit_code for outcome in outcomes), default=0)
    return Summary(plan=plan_hash(jobs), shard=shard, exit_code=worst, jobs=tuple(outcomes))


def summary_files(output: Path, shard: tuple[object, object] | None) -> list[Path]:
    names = ("summary{}.json", "summary{}.md", "junit{}.xml")
    return [output / name.format(label(shard)) for name in names]


def write_summary(summary: Summary, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".json":
        text = summary.model_copy(update={"seal": BLANK}).model_dump_json(indent=2) + "\n"
    elif suffix == ".xml":
        text = junit.render([_suite(outcome) for outcome in summary.jobs])
    else:
        text = (html if suffix == ".html" else markdown).render(page_of(summary))
    write_sealed(path, text)


def verdict_of(outcome: Outcome) -> Cell:
    text = outcome.status.replace("_", " ") + (" (unchanged)" if outcome.reused else "")
    return Cell(text, tone="bad" if outcome.exit_code else "warn" if outcome.alerts else "good")


def row_of(outcome: Outcome) -> list[str | Cell]:
    measures = (
        number(outcome.agreement, ".1%"),
        number(outcome.sqnr_db, ".1f"),
        number(outcome.size_ratio, ".3f"),
        number(outcome.latency_ratio, ".2f"),
    )
    return [outcome.name, verdict_of(outcome), *measures, number(outcome.seconds, ".1f")]


def page_of(summary: Summary) -> Page:
    jobs = summary.jobs
    if len(jobs) > _IN_ORDER_UP_TO:  # a table that is cut short has to show the failures
        jobs = tuple(sorted(jobs, key=lambda job: (-job.exit_code, not job.alerts)))
    blocks: list[Block] = [Table("Jobs", COLUMNS, [row_of(job) for job in jobs])]
    blocks += [Note(f"{job.name}: {job.message}", "bad") for job in jobs if job.message]
    warnings = [
        Note(f"{job.name}: {text}", "bad" if text in job.alerts else "warn")
        for job in jobs
        for text in job.warnings
    ]
    counts = Counter(job.status.replace("_", " ") for job in jobs)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items()) or "nothing to do"
    text = f"{counted(len(jobs), 'job')}: {tally}."
    if unfit := sum(bool(job.exit_code or job.alerts) for job in jobs):
        text += f" {unfit:,} not fit to ship."
    elif warnings:
        text += f" Check {counted(len(warnings), 'warning')} before you ship."
    verdict = (
        Note(f"FAILED. {text}", "bad") if summary.exit_code else Note(f"PASSED. {text}", "good")
    )
    shard = f", shard {summary.shard[0]} of {summary.shard[1]}" if summary.shard else ""
    return Page(f"quantcli batch{shard}", verdict, blocks, warnings)


def _suite(outcome: Outcome) -> junit.Suite:
    """A case for the job's running to its end, and one for each gate."""
    finished = outcome.status in ("passed", "failed")
    cases = [junit.Case("finishes", error=None if finished else outcome.message)]
    for position, step in enumerate(outcome.steps, start=1):
        prefix = f"step {position}, {step.command}: " if len(outcome.steps) > 1 else ""
        share = step.seconds / max(len(step.gates), 1)
        cases += [
            replace(junit.case_of(x), name=prefix + x.title, seconds=share) for x in step.gates
        ]
    said = (
        [f"{outcome.task}: {outcome.agreement:.1%} agreement"]
        if outcome.agreement is not None
        else []
    )
    return junit.Suite(outcome.name, cases, outcome.seconds, outcome.warnings, said)
