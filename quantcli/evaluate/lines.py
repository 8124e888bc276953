"""The task of a whole program: to print the same lines."""

import hashlib
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import zip_longest

from quantcli.evaluate.record import (
    Answer,
    ChangedSample,
    DriftRecord,
    Measurements,
    OutputDrift,
    TaskRecord,
)
from quantcli.evaluate.tasks.meter import agreement_interval
from quantcli.evaluate.tasks.task import Task

_OUTPUT = "stdout"
_LINES_SHOWN, _LONGEST_SHOWN = 20, 1000
# Matching takes quadratic time where lines repeat, so in a longer output common lines anchor none.
_MOST_MATCHED_IN_FULL = 5000

Lines = Sequence[bytes]


class PrintedLines(Task):
    """No model is recognised as this. `replay` measures it, and it has the usual floor."""

    name = "program"
    least_sqnr_db = None


def changed_lines(before: Lines, after: Lines) -> list[tuple[int, bytes, bytes]]:
    """The place of each, and both its forms. A line that was lost or added has one empty."""
    if len(before) == len(after):
        return [(i, a, b) for i, (a, b) in enumerate(zip(before, after, strict=True)) if a != b]
    matcher = SequenceMatcher(None, before, after, autojunk=len(after) > _MOST_MATCHED_IN_FULL)
    changed = []
    for tag, start, stop, first, last in matcher.get_opcodes():
        if tag != "equal":
            pairs = zip_longest(before[start:stop], after[first:last], fillvalue=b"")
            changed += [(min(start + i, stop), a, b) for i, (a, b) in enumerate(pairs)]
    return changed


def compare_lines(before: Lines, after: Lines) -> Measurements:
    """Each line counts as a sample."""
    changed, total = changed_lines(before, after), max(len(before), len(after))
    agreement = max(1 - len(changed) / total, 0)
    task = TaskRecord(
        name=PrintedLines.name,
        reason="replay compares what it prints",
        outputs=(_OUTPUT,),
        measure="same lines",
        agreement=agreement,
        interval=agreement_interval(agreement, (agreement, agreement), total, total),
        changed=tuple(
            ChangedSample(source=f"line {place + 1}", before=_answer(old), after=_answer(new))
            for place, old, new in changed[:_LINES_SHOWN]
        ),
    )
    drift = DriftRecord(
        data="data",
        samples=len(before),
        digest=hashlib.sha256(b"\n".join(before)).hexdigest()[:16],
        outputs=(OutputDrift(name=_OUTPUT, kind="text", constant=len(set(before)) == 1),),
    )
    return Measurements(task=task, drift=drift)


def _answer(line: bytes) -> Answer:
    return Answer(text=line[:_LONGEST_SHOWN].decode(errors="replace"))
