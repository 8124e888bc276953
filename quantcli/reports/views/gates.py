"""The verdict on each gate, and what changed since the baseline."""

from collections.abc import Sequence

from quantcli.evaluate.record import FLOOR, Change, Verdict
from quantcli.reports.blocks import Block, Cell, Note, Table, number
from quantcli.reports.views.drift import span

_BRIEF_ROWS = 4


def blocks(gates: Sequence[Verdict], changes: Sequence[Change] | None) -> list[Block]:
    """Failures first. Where the floor holds, only the full table shows it."""
    gates = sorted(gates, key=lambda gate: (gate.passed, not gate.undecided))
    failed = [gate for gate in gates if not gate.passed]
    columns = ["gate", "limit", "measured", "95% CI", "baseline", "verdict"]
    rows = [_row(gate) for gate in gates]
    used = [i for i in range(len(columns)) if any(row[i].text != "-" for row in rows)]
    rows = [[row[i] for i in used] for row in rows]
    noteworthy = sum(gate.gate != FLOOR or not gate.passed for gate in gates)
    brief = min(noteworthy, max(_BRIEF_ROWS, min(len(failed), 2 * _BRIEF_ROWS)))
    found: list[Block] = [Table("Gates", [columns[i] for i in used], rows, brief)]
    found += [Note(f"{g.title}: {g.note}", "bad") for g in failed[:_BRIEF_ROWS] if g.note]
    if changes is not None:
        differences = [[change.what, change.before, change.after] for change in changes]
        title = "Changed since the baseline"
        found.append(Table(title, ["what", "baseline", "now"], differences, _BRIEF_ROWS))
    return found


def _row(gate: Verdict) -> list[Cell]:
    form = _figure_form(gate)
    outcome = Cell("FAIL", tone="bad")
    if gate.passed:
        outcome = Cell("pass, unsure", tone="warn") if gate.undecided else Cell("pass", tone="good")
    return [
        Cell(gate.title),
        number(gate.limit, form),
        number(gate.value, form),
        span(gate.interval, form),
        number(gate.baseline, form),
        outcome,
    ]


def finding(gate: Verdict) -> str:
    """The figures behind a verdict, as a phrase."""
    form, parts = _figure_form(gate), []
    for label, value in (
        ("measured", gate.value),
        ("limit", gate.limit),
        ("baseline", gate.baseline),
    ):
        if value is not None:
            parts.append(f"{label} {value:{form}}")
    if gate.interval:
        parts.append(f"95% interval {gate.interval[0]:{form}} to {gate.interval[1]:{form}}")
    return ", ".join([*parts, gate.note] if gate.note else parts) or "no details"


def _figure_form(gate: Verdict) -> str:
    """A format with enough digits to tell the value from the limit."""
    if gate.value is None or gate.limit is None or gate.value == gate.limit:
        return ".6g" if "cosine" in gate.gate else ".4g"
    forms = (f".{digits}g" for digits in range(6 if "cosine" in gate.gate else 4, 18))
    return next(form for form in forms if format(gate.value, form) != format(gate.limit, form))
