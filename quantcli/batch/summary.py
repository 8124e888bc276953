"""A batch's one verdict, for people and for CI."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quantcli.batch.job import Job
from quantcli.batch.record import Outcome, Summary
from quantcli.batch.reuse import plan_hash
from quantcli.batch.shards import Shard, label
from quantcli.reports import html, junit, markdown
from quantcli.reports.blocks import Block, Cell, Note, Table, counted, number
from quantcli.reports.document import Page
from quantcli.system.files import write_atomic

COLUMNS = ("Job", "Verdict", "SQNR, dB", "Size", "Seconds")


def summarise(jobs: Sequence[Job], shard: Shard | None, outcomes: Sequence[Outcome]) -> Summary:
    """`jobs` are those of the whole file, whichever shard this is."""
    worst = max((outcome.exit_code for outcome in outcomes), default=0)
    return Summary(plan=plan_hash(jobs), shard=shard, exit_code=worst, jobs=tuple(outcomes))


def summary_files(output: Path, shard: Shard | None) -> list[Path]:
    names = ("summary{}.json", "summary{}.md", "junit{}.xml")
    return [output / name.format(label(shard)) for name in names]


def write_summary(summary: Summary, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".json":
        text = summary.model_dump_json(indent=2) + "\n"
    elif suffix == ".xml":
        text = junit.render([_suite(outcome) for outcome in summary.jobs])
    else:
        text = (html if suffix == ".html" else markdown).render(page_of(summary))
    write_atomic(path, text)


def verdict_of(outcome: Outcome) -> Cell:
    text = outcome.status.replace("_", " ") + (" (unchanged)" if outcome.reused else "")
    return Cell(text, tone="bad" if outcome.exit_code else "warn" if outcome.alerts else "good")


def row_of(outcome: Outcome) -> list[str | Cell]:
    measures = number(outcome.sqnr_db, ".1f"), number(outcome.size_ratio, ".3f")
    return [outcome.name, verdict_of(outcome), *measures, number(outcome.seconds, ".1f")]


def page_of(summary: Summary) -> Page:
    jobs = summary.jobs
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
        cases += [replace(junit.case_of(gate), name=prefix + gate.title) for gate in step.gates]
    return junit.Suite(outcome.name, cases, outcome.seconds, outcome.warnings)
