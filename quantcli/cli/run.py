"""What every command does around its work: check report files, show progress, tell the result."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

import click

from quantcli.cli.stale import restore_permissions
from quantcli.reports.blocks import visible
from quantcli.system import progress
from quantcli.system.errors import InputError
from quantcli.system.files import same_file, settled
from quantcli.system.seals import check_replaceable

_GATE_FAILED = 1
_GATE_FLAGS = {
    "min_sqnr": "min_sqnr_db",
    "min_agreement": "min_agreement",
    "max_size": "max_size_ratio",
    "max_latency": "max_latency_ratio",
    "baseline": "baseline",
}


def run(
    function: str,
    *arguments: Any,
    reports: Sequence[Path] = (),
    quiet: bool = False,
    verbose: bool = False,
    **settings: Any,
) -> None:
    """Call a function of the API with a command's flags, report, and exit with its verdict."""
    # Imported here to keep `--help` quick.
    from quantcli.reports import formats, terminal

    settings["gates"] = {gate: settings.pop(flag, None) for flag, gate in _GATE_FLAGS.items()}
    home = "quantcli.api.replay" if function == "replay" else "quantcli.api.commands"
    reports = [settled(path) for path in reports]
    _check_destinations(reports, settings.get("config"))
    with showing_progress(quiet):
        report = getattr(import_module(home), function)(*arguments, **settings).report
    # Files first: they must not depend on someone reading the other end of a pipe.
    try:
        for path in reports:
            formats.write_report(report, path)
            restore_permissions(path, click.get_current_context())
    finally:
        try:
            terminal.show_report(report, verbose, quiet)
        except BrokenPipeError:
            abandon(sys.stdout)
        try:
            sys.stderr.flush()
        except OSError:
            abandon(sys.stderr)
    if not report.passed:
        click.get_current_context().exit(_GATE_FAILED)


def say(text: str, end: str = "\n") -> None:
    """On stderr. A closed one must not change the exit code."""
    try:
        click.echo(text + end, err=True, nl=False)
    except OSError:
        abandon(sys.stderr)


def abandon(stream: TextIO) -> None:
    """After a reader such as `head` has gone, keep Python from failing to flush at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _check_destinations(reports: Sequence[Path], config: Path | None) -> None:
    from quantcli.api.inputs import check_not_input
    from quantcli.config.loader import load_config
    from quantcli.config.schema import Config
    from quantcli.reports.formats import check_format

    context = click.get_current_context()
    paths = (flag.name for flag in context.command.params if isinstance(flag.type, click.Path))
    inputs = [context.params[name] for name in paths if name and name not in ("output", "reports")]
    settings = load_config(config) if config and reports else Config()
    output = context.params.get("output")
    for path in reports:
        check_format(path)
        if output and same_file(path, output):
            raise InputError(f"{path} is both the model to write and a report. Rename one.")
        check_not_input(path, inputs, settings)
        check_replaceable(path)


@contextmanager
def showing_progress(quiet: bool) -> Iterator[None]:
    """Draw a bar for each step of the engine, if someone is watching."""
    if quiet or not sys.stderr.isatty():
        yield
        return
    from rich import progress as rich
    from rich.console import Console

    bars = rich.Progress(
        rich.SpinnerColumn(),
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=5,
    )

    @contextmanager
    def display(description: str, total: int | None) -> Iterator[progress.Advance]:
        task = bars.add_task(visible(description), total=total)
        try:
            yield lambda count: bars.advance(task, count)
        finally:
            bars.remove_task(task)

    with bars, progress.displayed_by(display):
        yield
