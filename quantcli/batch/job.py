"""A job with everything decided, and the files that it leaves in its folder."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from quantcli.config.paths import with_paths
from quantcli.config.schema import Config
from quantcli.system.hub_names import hub_name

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
    """Paths are as the user gave them, and lead from `current_folder`."""

    name: str
    model: Path
    data: Path | None
    eval_data: Path | None
    steps: tuple[Step, ...]
    timeout: float
    keep_failed: bool
    current_folder: Path = field(default_factory=Path.cwd)

    def anchored(self) -> "Job":
        """With absolute paths, for a process that has another current folder."""
        anchor = self.current_folder.joinpath
        return replace(
            self,
            model=self.model if hub_name(self.model) else anchor(self.model),
            data=self.data and anchor(self.data),
            eval_data=self.eval_data and anchor(self.eval_data),
            steps=tuple(replace(x, config=with_paths(x.config, anchor)) for x in self.steps),
        )

    def showing_samples(self) -> "Job":
        update = {"show_samples": bool(self.data or self.eval_data)}
        steps = (replace(x, config=x.config.model_copy(update=update)) for x in self.steps)
        return replace(self, steps=tuple(steps))

    @property
    def result(self) -> str:
        """The name of what it writes: a file for a file, and a folder for a folder."""
        return MODEL_FOLDER if self.model.is_dir() or hub_name(self.model) else MODEL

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
        model = [MODEL] if self.result == MODEL else []
        return [*model, RECEIPT, LOG, *reports, *self.tuned_configs().values()]


def is_of_model(name: str) -> bool:
    """Whether a file in a job's folder belongs to the model, as its data and tuned config do."""
    return name.startswith(MODEL_FOLDER)
