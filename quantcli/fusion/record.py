"""What a fusion did, declined and measured."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, Self

from quantcli.system.record import Record


class RuleCount(Record):
    """How often a rule that was switched on applied."""

    rule: str
    count: int


class NearMatch(Record):
    """A place that a rule recognised and left alone."""

    rule: str
    node: str
    reason: str


class Check(Record):
    """The fused model's outputs against the original's."""

    status: Literal["equal", "different", "not_run"]
    batches: int = 0
    largest_difference: float | None = None
    sqnr_db: float | None = None
    """Of the worst output; None where nothing differs, or nothing could be compared."""
    detail: str | None = None
    """What differs, why the check could not run, or why it went step by step."""
    stepwise: bool = False
    """Whether the verdict is on each rewritten part, since the outputs amplify any rounding."""
    rule_at_fault: str | None = None


class FusionRecord(Record):
    """One run of the rules. Node counts include subgraphs and leave out Constants."""

    rules: tuple[RuleCount, ...]
    declined: tuple[NearMatch, ...]
    nodes_before: int
    nodes_after: int
    opset_before: int
    opset_after: int
    opset_raised_by: tuple[str, ...] = ()
    check: Check | None = None

    @classmethod
    def joined_fields(cls, records: Sequence[Self]) -> dict[str, Any]:
        """The counts add up, and the worst check stands for all."""
        counts = Counter[str]()
        for record in records:
            counts.update({entry.rule: entry.count for entry in record.rules})
        checks = [record.check for record in records if record.check]
        return {
            "rules": tuple(RuleCount(rule=rule, count=count) for rule, count in counts.items()),
            "nodes_before": sum(x.nodes_before for x in records),
            "nodes_after": sum(x.nodes_after for x in records),
            "opset_before": max(x.opset_before for x in records),
            "opset_after": max(x.opset_after for x in records),
            "opset_raised_by": tuple(sorted({rule for x in records for rule in x.opset_raised_by})),
            "check": max(checks, key=_severity, default=None),
        }


def _severity(check: Check) -> tuple[int, float]:
    return ("equal", "not_run", "different").index(check.status), check.largest_difference or 0
