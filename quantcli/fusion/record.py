"""What a fusion did, declined and measured."""

from typing import Literal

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
