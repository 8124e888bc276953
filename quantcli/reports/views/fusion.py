"""What was fused, what was declined and why, and how the result was checked."""

from collections import defaultdict

from quantcli.fusion.record import Check, FusionRecord
from quantcli.reports.blocks import Block, Cell, Facts, Note, Table, counted, number

_BRIEF_RULES, _BRIEF_REASONS = 12, 5


def blocks(record: FusionRecord) -> list[Block]:
    """The rules that applied most come first; every near match is listed only in full reports."""
    opset = f"{record.opset_before}, unchanged"
    if record.opset_after != record.opset_before:
        needed = ", ".join(record.opset_raised_by)
        opset = f"{record.opset_before} -> {record.opset_after}, raised for {needed}"
    facts: list[tuple[str, str | Cell]] = [
        ("Nodes", f"{record.nodes_before:,} -> {record.nodes_after:,}"),
        ("Opset", opset),
    ]
    if record.check is not None:
        facts.append(("Check", _check(record.check)))
    return [Facts(facts), *_applied(record), *_declined(record)]


def _check(check: Check) -> Cell:
    if check.status == "not_run":
        return Cell("NOT RUN", tone="bad")
    if check.stepwise and check.status == "equal":
        return Cell("same step by step; the outputs amplify rounding", tone="warn")
    text = "same outputs" if check.status == "equal" else "DIFFERENT outputs"
    text += f" on {check.batches} batch{'' if check.batches == 1 else 'es'}"
    if check.largest_difference is not None:
        text += f", largest difference {check.largest_difference:.2g}"
    return Cell(text, tone="good" if check.status == "equal" else "bad")


def _applied(record: FusionRecord) -> list[Block]:
    ranked = sorted(record.rules, key=lambda entry: -entry.count)
    used: list[list[str | Cell]]
    used = [[entry.rule, number(entry.count, ",d")] for entry in ranked if entry.count]
    idle = [[entry.rule] for entry in ranked if not entry.count]
    summary = Table("Rules applied", ["rule", "count"], used, _BRIEF_RULES)
    return [
        summary if used else Note("Found nothing to fuse."),
        Table("Rules that found nothing", ["rule"], idle, brief=0),
    ]


def _declined(record: FusionRecord) -> list[Block]:
    nodes = defaultdict(list)
    for match in record.declined:
        nodes[match.rule, match.reason].append(match.node)
    ranked = sorted(nodes.items(), key=lambda item: -len(item[1]))
    found: list[Block] = [
        Note(f"Declined {rule} at {_places(names)}: {reason}.")
        for (rule, reason), names in ranked[:_BRIEF_REASONS]
    ]
    if rest := sum(len(names) for _, names in ranked[_BRIEF_REASONS:]):
        found.append(Note(f"Declined at {counted(rest, 'more node')} for other reasons."))
    rows = [[match.node, match.rule, match.reason] for match in record.declined]
    return [*found, Table("Near matches declined", ["node", "rule", "why"], rows, brief=0)]


def _places(names: list[str]) -> str:
    return names[0] if len(names) == 1 else counted(len(names), "node")
