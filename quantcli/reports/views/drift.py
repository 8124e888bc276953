"""Drift for each output."""

import math
from collections.abc import Callable

from quantcli.evaluate.floor import ALONE_DB, BAD_DB, POOR_DB, TYPICAL_DB
from quantcli.evaluate.record import DriftRecord, Interval, OutputDrift
from quantcli.reports.blocks import Block, Cell, Table, counted, number

_BRIEF_ROWS = 4
_SAMPLES = {
    "eval_data": "{} of --eval-data",
    "held_out": "{} held out from --data",
    "calibration": "{} that calibration also saw",
    "data": "{} of --data",
    "generated": "{}, made up",
}


def decibels(value: float | None) -> Cell:
    """An SQNR, coloured where it is low."""
    if value is None or value >= ALONE_DB:
        return number(value, ".1f")
    return number(value, ".1f", "warn" if value >= POOR_DB else "bad")


def span(interval: Interval | None, form: str) -> Cell:
    if interval is None:
        return Cell("-")
    low, high = interval
    return Cell(f"{low:{form}}..{high:{form}}", low)


def blocks(drift: DriftRecord) -> list[Block]:
    """The results, and apart from them any caches and states."""
    samples = counted(drift.samples, "sample")
    title = "Drift on " + _SAMPLES[drift.data].format(samples)
    if drift.independent < drift.samples:
        title += f", {drift.independent:,} of them independent"
    results, states = ([x for x in drift.outputs if x.state == side] for side in (False, True))
    return [_table(title, results, _BRIEF_ROWS), _table("Caches and states", states, 0)]


def _table(title: str, outputs: list[OutputDrift], brief: int) -> Table:
    """The worst first, with the columns that any of them fills."""
    outputs = sorted(outputs, key=_badness)
    columns = {
        heading: cell
        for heading, cell in _COLUMNS.items()
        if heading == "SQNR dB" or any(cell(output).value is not None for output in outputs)
    }
    rows: list[list[str | Cell]] = []
    for output in outputs:
        name = Cell(output.name, tone="bad" if output.problem else "plain")
        rows.append([name, *(cell(output) for cell in columns.values())])
        for part in output.parts:
            own = {"SQNR dB": decibels(part.sqnr_db), "cosine": number(part.cosine, ".5f")}
            rows.append([output.name + part.where, *(own.get(heading, "") for heading in columns)])
    return Table(title, ["output", *columns], rows, brief)


def _badness(output: OutputDrift) -> float:
    if output.problem:
        return -math.inf
    worst = output.worst_sqnr_db
    return math.inf if worst is None or output.kind != "float" else worst


def _by_sample(output: OutputDrift, measure: str, limit: float) -> Cell:
    """That of the worst part, in dB."""
    value = min((getattr(part, measure) for part in output.by_sample), default=None)
    return number(value, ".1f", "bad" if value is not None and value < limit else "plain")


def _accuracy(output: OutputDrift) -> Cell:
    if not output.classifier or output.accuracy_before is None:
        return Cell("-")
    text = f"{output.accuracy_before:.1%} -> {output.accuracy_after:.1%}"
    return Cell(text, output.accuracy_after)


_COLUMNS: dict[str, Callable[[OutputDrift], Cell]] = {
    "SQNR dB": lambda output: decibels(output.sqnr_db),
    "95% CI": lambda output: span(output.intervals.get("sqnr_db"), ".1f"),
    "typical": lambda output: _by_sample(output, "typical_db", TYPICAL_DB),
    "bad": lambda output: _by_sample(output, "bad_db", BAD_DB),
    "cosine": lambda output: number(output.cosine, ".5f"),
    "max error": lambda output: number(output.max_abs_error, ".3g"),
    "top-1": lambda output: number(output.top1_agreement if output.classifier else None, ".1%"),
    "accuracy": _accuracy,
}
