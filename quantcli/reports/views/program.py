"""A program's models one by one, and what `replay` measured of the program itself."""

from collections.abc import Callable

from quantcli.api.report import ProgramRecord, Report
from quantcli.evaluate.record import ModelRecord
from quantcli.reports.blocks import Block, Cell, Note, Table, counted, number, size
from quantcli.reports.views.drift import decibels

_BRIEF_MODELS, _BRIEF_LINES = 12, 3
_WIDEST_LINE = 40


def facts(program: ProgramRecord) -> list[tuple[str, str | Cell]]:
    before, after = program.before, program.after
    time = f"{before.cpu_seconds:.3g} s -> {after.cpu_seconds:.3g} s"
    memory = f"{size(before.peak_bytes).text} -> {size(after.peak_bytes).text}"
    return [
        ("CPU time", f"{time} ({after.cpu_seconds / before.cpu_seconds:.2f} of the original's)"),
        ("Memory", f"{memory} at peak ({after.peak_bytes / before.peak_bytes:.2f})"),
        ("Runs", f"{program.runs}, of which the first printed {counted(before.lines, 'line')}"),
    ]


def blocks(report: Report) -> list[Block]:
    """The model that is most to blame comes first."""
    models = sorted(report.models, key=lambda model: -(model.changed_lines or 0))
    columns = {k: cell for k, cell in _COLUMNS.items() if any(cell(x).text != "-" for x in models)}
    rows: list[list[str | Cell]] = [
        [model.name, *(cell(model) for cell in columns.values())] for model in models
    ]
    found: list[Block] = [Table("Models", ["model", *columns], rows, _BRIEF_MODELS)]
    found += [
        Note(f"{model.name} is copied as it is: {model.unchanged.rstrip('.')}.")
        for model in models
        if model.unchanged
    ]
    if report.program and report.task:
        lines = [
            [x.source, _start(x.before.text), _start(x.after.text)] for x in report.task.changed
        ]
        shown = None if report.config.get("show_samples") else 1
        headings = ["line", "before", "after"][:shown]
        title = "Lines that changed" + (" (--show-samples quotes them)" if shown else "")
        found.append(Table(title, headings, [row[:shown] for row in lines], _BRIEF_LINES))
    return found


def _start(text: str) -> str:
    return text if len(text) <= _WIDEST_LINE else f"{text[:_WIDEST_LINE]}..."


def _worst_db(model: ModelRecord) -> Cell:
    results = (x for x in (model.drift.outputs if model.drift else ()) if not x.state)
    return decibels(min((x.worst_sqnr_db for x in results if x.worst_sqnr_db), default=None))


_COLUMNS: dict[str, Callable[[ModelRecord], Cell]] = {
    "size": lambda x: size(x.bytes_before),
    "new size": lambda x: Cell("-") if x.bytes_after is None else size(x.bytes_after),
    "calls": lambda x: number(x.calls if x.bytes_after is None else None, ","),
    "recorded": lambda x: number(x.recorded_calls if x.bytes_after is None else None, ","),
    "SQNR dB": _worst_db,
    "agreement": lambda x: number(x.task.agreement if x.task else None, ".1%"),
    "time": lambda x: number(x.latency.ratio if x.latency else None, ".2f"),
    "lines changed by it alone": lambda x: number(x.changed_lines, ","),
}
