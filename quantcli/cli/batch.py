"""`quantcli batch`."""

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from quantcli.cli import options, stale

if TYPE_CHECKING:
    from quantcli.batch.record import Summary


def _shard(ctx: click.Context, _: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("write it as I/N with I from 1 to N, such as 2/4.")
    return int(match[1]), int(match[2])


@click.command(
    "batch",
    epilog=options.example(
        "quantcli batch jobs.yaml -o out --jobs 4",
        "quantcli batch jobs.yaml -o out --shard 1/2",
        "quantcli batch jobs.yaml -o out --merge out",
    ),
)
@click.argument("jobs_file", metavar="JOBS.yaml", type=options.PATH)
@options.output("Gets the summary, and a folder for each job.", "DIR")
@click.option(
    "-j",
    "--jobs",
    "at_once",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Jobs at a time; they share the cores.  [default: 1, or what the cluster takes]",
)
@click.option("--shard", metavar="I/N", callback=_shard, help="Run only the Ith of N shares.")
@click.option(
    "--merge",
    "shard_folders",
    type=options.PATH,
    metavar="DIR",
    multiple=True,
    help="Run nothing; join the summaries that shards left in DIR. Repeatable.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run the jobs on this Dask scheduler.")
@click.option(
    "--report",
    "reports",
    type=options.PATH,
    metavar="FILE",
    multiple=True,
    help="Also write the summary as .json, .html, .md or .xml (JUnit). Repeatable.",
)
@options.show_samples
@options.verbosity
def command(
    jobs_file: Path,
    output: Path,
    at_once: int | None,
    shard: tuple[int, int] | None,
    shard_folders: tuple[Path, ...],
    scheduler: str | None,
    reports: tuple[Path, ...],
    show_samples: bool | None,
    quiet: bool,
    verbose: bool,
) -> None:
    """Run many jobs, and give one verdict.

    Each job has its own process and time limit. A job whose model, data, config and versions are
    unchanged since it last finished is not run again. The exit code is the worst of the jobs'.
    """
    # Imported here to keep `--help` quick.
    from quantcli.batch import expand, live, runner, summary
    from quantcli.reports import formats, terminal
    from quantcli.system.files import check_writable, settled
    from quantcli.system.seals import check_replaceable

    if shard_folders and (shard or scheduler or at_once or show_samples):
        raise click.UsageError(
            "--merge runs no job; drop --shard, --scheduler, --jobs and --show-samples."
        )
    every = expand.read_jobs(jobs_file)
    output = settled(output)
    files = [*summary.summary_files(output, shard), *map(settled, reports)]
    for file in files:
        formats.check_format(file)
        check_writable(file, [jobs_file])
    runner.check_outputs(every, output, files)
    for file in files:
        check_replaceable(file)
    context = click.get_current_context()
    if shard_folders:
        outcomes = summary.merge(every, shard_folders)
    else:
        for file in files:  # a run that is killed must not leave an old verdict standing
            stale.remove_report(file, context)
        jobs = summary.share(every, shard)
        if show_samples:
            jobs = [job.showing_samples() for job in jobs]
        with live.watching(len(jobs), terminal.console(stderr=True), quiet) as watcher:
            outcomes = runner.run_jobs(jobs, output, at_once, scheduler, watcher)
    result = summary.summarise(every, shard, outcomes)
    for file in files:
        summary.write_summary(result, file)
        stale.restore_permissions(file, context)
    _show(result, quiet, verbose)
    context.exit(result.exit_code)


def _show(result: "Summary", quiet: bool, verbose: bool) -> None:
    from quantcli.batch.summary import page_of
    from quantcli.reports import terminal
    from quantcli.reports.blocks import Note

    page, errors = page_of(result), terminal.console(stderr=True)
    terminal.show_blocks([Note(f"Warning: {n.text}", n.tone) for n in page.warnings], errors)
    if not quiet:
        with suppress(BrokenPipeError):
            terminal.show_page(page, terminal.console(), verbose)
    elif result.exit_code:
        faults = [block for block in page.blocks if isinstance(block, Note)]
        terminal.show_blocks([*faults, page.verdict], errors)
