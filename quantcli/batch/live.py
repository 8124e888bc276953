"""Showing a batch as it runs: a table on a terminal, and a line for each job in a log."""

import io
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from quantcli.batch.job import Job
from quantcli.batch.record import Outcome
from quantcli.batch.runner import Watcher
from quantcli.batch.summary import COLUMNS, row_of, verdict_of
from quantcli.reports.blocks import Cell, Table, number
from quantcli.reports.terminal import show_blocks


class _Board:
    def __init__(self, total: int, console: Console) -> None:
        self._total, self._console = total, console
        self._running: dict[str, float] = {}
        self._finished: list[Outcome] = []
        self._lock = threading.Lock()

    def note(self, job: Job, outcome: Outcome | None) -> None:
        with self._lock:
            if outcome is None:
                self._running[job.name] = time.monotonic()
                return
            del self._running[job.name]
            self._finished.append(outcome)
            line = f"[{len(self._finished)}/{self._total}] {job.name}: {verdict_of(outcome).text}"
        if not self._console.is_terminal:
            self._console.print(line, soft_wrap=True)

    def __rich__(self) -> Text:
        """The running jobs, under as many of the latest finished ones as fit."""
        with self._lock:
            finished, running = list(self._finished), dict(self._running)
        room = max(1, self._console.height - 4)
        rows = [row_of(outcome) for outcome in finished[-room:]]
        for name, since in list(running.items())[:room]:
            elapsed = number(time.monotonic() - since, ".0f")
            rows.append([name, Cell("running", tone="warn"), *[""] * (len(COLUMNS) - 3), elapsed])
        table = Table(f"{len(finished)} of {self._total} jobs done", COLUMNS, rows[-room:])
        drawn = io.StringIO()
        show_blocks([table], Console(file=drawn, width=self._console.width, force_terminal=True))
        return Text.from_ansi(drawn.getvalue().rstrip("\n"), no_wrap=True)


@contextmanager
def watching(total: int, console: Console, quiet: bool) -> Iterator[Watcher]:
    board = _Board(total, console)
    if quiet:
        yield lambda job, outcome: None
    elif console.is_terminal:
        with Live(board, console=console, transient=True, redirect_stdout=False):
            yield board.note
    else:
        yield board.note
