"""A job with everything decided, and the files that it leaves in its folder."""

from dataclasses import dataclass
from pathlib import Path

from quantcli.config.schema import Config

MODEL, MODEL_FOLDER = "model.onnx", "model"
REPORT = "report"
"""The stem of the report that judges the job; earlier steps have `step1-fuse` and so on."""
REPORT_FORMATS = (".json", ".html")
RECEIPT = "job.json"
LOG = "log.txt"
_TUNED = ".tuned.yaml"


@dataclass(frozen=True)
class Step:
    """One call of the API. `compare` sets the job's model against the step before it."""

    command: str
    config: Config


@dataclass(frozen=True)
class Job:
    """Paths are absolute, so that a job can run in any process that shares the storage."""

    name: str
    model: Path
    data: Path | None
    eval_data: Path | None
    steps: tuple[Step, ...]
    timeout: float
    keep_failed: bool

    @property
    def result(self) -> str:
        """The name of what it writes: a file for a file, and a folder for a folder."""
        return MODEL_FOLDER if self.model.is_dir() else MODEL

    def report_stems(self) -> list[str]:
        earlier = enumerate(self.steps[:-1], start=1)
        return [*(f"step{number}-{step.command}" for number, step in earlier), REPORT]

    def tuned_configs(self) -> dict[int, str]:
        """Where each step that tunes, by its index, keeps its choices."""
        stems = self.report_stems()
        last = max(index for index, step in enumerate(self.steps) if step.command != "compare")
        stems[last] = Path(MODEL).stem
        tuning = (index for index, step in enumerate(self.steps) if step.config.tune.enabled)
        return {index: stems[index] + _TUNED for index in tuning}

    def files(self) -> list[str]:
        """The names that the job may write, external data and a model's folder apart."""
        reports = (stem + suffix for stem in self.report_stems() for suffix in REPORT_FORMATS)
        return [MODEL, RECEIPT, LOG, *reports, *self.tuned_configs().values()]
