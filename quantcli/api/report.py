"""The report that every format is rendered from, and the result that carries it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from quantcli.evaluate.inspection.record import InspectionRecord
from quantcli.evaluate.record import (
    SCHEMA_VERSION,
    Change,
    DriftRecord,
    GenerationRecord,
    KernelRecord,
    LatencyRecord,
    ModelFile,
    ModelRecord,
    TaskRecord,
    Verdict,
)
from quantcli.fusion.record import FusionRecord
from quantcli.quantize.embedding.record import EmbeddingRecord
from quantcli.quantize.record import CalibrationRecord
from quantcli.system.record import Record
from quantcli.targets.target import Client


class LeftOut(Record):
    """A file or sub-folder of the model's folder that the result lacks."""

    name: str
    reason: str


class FolderRecord(Record):
    """What a result's folder has besides its graphs, and what it has not."""

    copied: tuple[str, ...]
    left_out: tuple[LeftOut, ...]


class ClientRecord(Record):
    """The options with which transformers.js loads the result."""

    dtype: str
    device: str
    model_file_name: str | None = None
    """Only where the graph is not called `model`."""
    suffix: str
    """What the client adds to that name for this `dtype`."""
    note: str = ""

    @classmethod
    def of(cls, client: Client, model_file_name: str | None = None) -> Self:
        return cls(**asdict(client), model_file_name=model_file_name)


class RunRecord(Record):
    """One run of a program, with any child processes that it waited for."""

    lines: int
    exit_code: int
    """Negative if a signal ended it."""
    cpu_seconds: float
    peak_bytes: int
    """The resident memory of its largest process."""


class ProgramRecord(Record):
    """The program that `replay` ran, with the original models and with the new ones."""

    before: RunRecord
    after: RunRecord
    runs: int


class Report(Record):
    """What one command did and measured. A section that does not apply is null."""

    schema_version: int = SCHEMA_VERSION
    command: str
    passed: bool
    """Whether the floor and every gate held."""
    thin_evidence: str | None = None
    """Why the samples are too few or too alike to go by, if they are."""
    written: bool = False
    """Whether the candidate was written to its path."""
    reference: ModelFile
    candidate: ModelFile | None = None
    size_ratio: float | None = None
    seconds: float
    alerts: tuple[str, ...] = ()
    """Those of the warnings that say why the model is under the floor, and what to try."""
    warnings: tuple[str, ...] = ()
    preprocessing: tuple[str, ...] = ()
    """What was taken from the model's own files to prepare the data."""
    gates: tuple[Verdict, ...] = ()
    changes: tuple[Change, ...] | None = None
    """What differs from the baseline, where there is one."""
    task: TaskRecord | None = None
    generation: GenerationRecord | None = None
    drift: DriftRecord | None = None
    kernels: KernelRecord | None = None
    placement: dict[str, int] | None = None
    """With another provider than the CPU's, how many nodes each one ran."""
    latency: LatencyRecord | None = None
    untimed: str | None = None
    """Why times are missing that this machine could have given."""
    models: tuple[ModelRecord, ...] = ()
    """For a recording or a program, each of its models."""
    program: ProgramRecord | None = None
    calibration: CalibrationRecord | None = None
    embedding: EmbeddingRecord | None = None
    fusion: FusionRecord | None = None
    inspection: InspectionRecord | None = None
    folder: FolderRecord | None = None
    client: ClientRecord | None = None
    config: dict[str, Any]
    versions: dict[str, str]
    seal: str | None = None
    """In a file, the hash by which a later run knows that it is quantcli's own and unchanged."""

    @property
    def tuned_config(self) -> str | None:
        """Where the choices of `--tune` have been saved."""
        tune = self.calibration.tune if self.calibration else None
        return tune.config_file if tune else None

    def with_tuned_config(self, path: Path) -> Self:
        """The report of a tuned model, whose choices have been saved at `path`."""
        assert self.calibration and self.calibration.tune
        tune = self.calibration.tune.model_copy(update={"config_file": str(path)})
        return self.model_copy(
            update={"calibration": self.calibration.model_copy(update={"tune": tune})}
        )


@dataclass(frozen=True)
class Result:
    """What a command returns. A failed gate is `passed == False`, not an exception."""

    report: Report
    """The same fields as the JSON report."""

    @property
    def passed(self) -> bool:
        """Whether the floor and every gate held."""
        return self.report.passed

    @property
    def output(self) -> Path | None:
        """The model that was written, if one was."""
        candidate = self.report.candidate
        return Path(candidate.path) if candidate and self.report.written else None

    def __repr__(self) -> str:
        return f"Result(passed={self.passed}, output={self.output!r})"
