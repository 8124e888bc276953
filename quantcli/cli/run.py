"""What every command does around its work: check report files, show progress, tell the result."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quantcli.core import progress
from quantcli.core.errors import InputError
from quantcli.core.files import check_writable, same_file
from quantcli.reports.blocks import visible

if TYPE_CHECKING:
    from quantcli.api.report import Result

_GATE_FAILED = 1


def run(
    work: Callable[..., "Result"],
    *arguments: Any,
    reports: Sequence[Path] = (),
    quiet: bool = False,
    verbose: bool = False,
    min_sqnr: float | None = None,
    baseline: Path | None = None,
    **settings: Any,
) -> None:
    """Call a function of the API with a command's flags, report, and exit with its verdict."""
    # Imported here to keep `--help` quick.
    from quantcli.reports import formats, terminal

    if min_sqnr is not None or baseline is not None:
        gates = {"min_sqnr_db": min_sqnr, "baseline": baseline}
        settings["gates"] = settings.get("gates", {}) | gates
    if reports:
        _check_reports(reports, settings.get("config"))
    with showing_progress(quiet):
        report = work(*arguments, **settings).report
    # Files first: they must not depend on someone reading the other end of a pipe.
    try:
        for path in reports:
            formats.write_report(report, path)
    finally:
        try:
            terminal.show_report(report, verbose, quiet)
        except BrokenPipeError:
            sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
    if not report.passed:
        click.get_current_context().exit(_GATE_FAILED)


def _check_reports(reports: Sequence[Path], config: Path | None) -> None:
    from quantcli.config.loader import load_config
    from quantcli.reports.formats import check_format

    flags = dict(click.get_current_context().params, reports=None)
    output = flags.pop("output", None)
    inputs = [Path(value) for value in flags.values() if isinstance(value, str | Path)]
    if config is not None:
        inputs += _paths_in(load_config(config).model_dump())
    for path in reports:
        check_format(path)
        if output is not None and same_file(path, output):
            raise InputError(f"{path} is both the model to write and a report. Rename one.")
        check_writable(path, inputs)


def _paths_in(settings: Any) -> Iterator[Path]:
    if isinstance(settings, Path):
        yield settings
    elif isinstance(settings, dict):
        for value in settings.values():
            yield from _paths_in(value)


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
