"""The report that every format is rendered from, and the result that carries it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from quantcli.calibration.record import CalibrationRecord
from quantcli.drift.record import (
    SCHEMA_VERSION,
    Change,
    DriftRecord,
    KernelRecord,
    LatencyRecord,
    Verdict,
)
from quantcli.embedding.record import EmbeddingRecord
from quantcli.fusion.record import FusionRecord
from quantcli.graph.record import InspectionRecord


class ModelFile(BaseModel):
    """A model on disk; `bytes` includes its external data."""

    model_config = ConfigDict(frozen=True)

    path: str
    bytes: int


class Report(BaseModel):
    """What one command did and measured. A section that does not apply is null."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    schema_version: int = SCHEMA_VERSION
    command: str
    passed: bool
    """Whether every gate held."""
    written: bool = False
    """Whether the candidate was written to its path."""
    reference: ModelFile
    candidate: ModelFile | None = None
    size_ratio: float | None = None
    seconds: float
    alerts: tuple[str, ...] = ()
    """Those of the warnings that say the model may be unusable."""
    warnings: tuple[str, ...] = ()
    gates: tuple[Verdict, ...] = ()
    changes: tuple[Change, ...] | None = None
    """What differs from the baseline, where there is one."""
    drift: DriftRecord | None = None
    kernels: KernelRecord | None = None
    latency: LatencyRecord | None = None
    calibration: CalibrationRecord | None = None
    embedding: EmbeddingRecord | None = None
    fusion: FusionRecord | None = None
    inspection: InspectionRecord | None = None
    config: dict[str, Any]
    versions: dict[str, str]


@dataclass(frozen=True)
class Result:
    """What a command returns. A failed gate is `passed == False`, not an exception."""

    report: Report
    """The same fields as the JSON report."""

    @property
    def passed(self) -> bool:
        """Whether every gate held."""
        return self.report.passed

    @property
    def output(self) -> Path | None:
        """The model that was written, if one was."""
        candidate = self.report.candidate
        return Path(candidate.path) if candidate and self.report.written else None

    def __repr__(self) -> str:
        return f"Result(passed={self.passed}, output={self.output!r})"
