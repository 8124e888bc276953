"""What a batch stores: each job's receipt, and the summary."""

from typing import Literal

from pydantic import Field

from quantcli.evaluate.record import Verdict
from quantcli.system.record import Record

Status = Literal["passed", "failed", "refused", "timed_out", "crashed", "missing"]
_EXIT_CODES: dict[Status, int] = {"passed": 0, "failed": 1, "refused": 2}
_FAULT = 3


class StepOutcome(Record):
    """A step that ran to its end."""

    command: str
    report: str
    """Its JSON report, in the job's folder."""
    gates: tuple[Verdict, ...]
    seconds: float = 0.0


class Outcome(Record):
    """How one job ended."""

    name: str
    status: Status
    message: str = ""
    """Why the job did not pass."""
    seconds: float = 0.0
    reused: bool = False
    """Whether this is an earlier run's result, for the same inputs."""
    written: bool = False
    """Whether the model in the job's folder is this result."""
    sqnr_db: float | None = None
    """Of the worst output, or of its worst part."""
    task: str | None = None
    agreement: float | None = None
    latency_ratio: float | None = None
    size_ratio: float | None = None
    warnings: tuple[str, ...] = ()
    alerts: tuple[str, ...] = ()
    """Those of the warnings that say the model may be unusable."""
    steps: tuple[StepOutcome, ...] = ()

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES.get(self.status, _FAULT)


class Receipt(Record):
    """A finished job, with the hashes that tell whether it still stands."""

    schema_version: Literal[1] = 1
    outcome: Outcome
    inputs: str | None = None
    """Covers the model file, data, configs and versions; null where they cannot be told."""
    external_data: dict[str, str] = Field(default_factory=dict)
    """By location in the model."""
    outputs: dict[str, str] = Field(default_factory=dict)
    """By name in the job's folder."""


class Summary(Record):
    """A whole batch, or one shard of it."""

    schema_version: Literal[1] = 1
    plan: str
    """A hash of what the jobs file asks for, on which shards must agree."""
    shard: tuple[int, int] | None = None
    exit_code: int
    jobs: tuple[Outcome, ...]
    seal: str | None = None
