"""One command on one model: what it is asked and judged by, and what it hands in."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from quantcli import __version__
from quantcli.config.matching import config_for_graph
from quantcli.config.schema import Config
from quantcli.evaluate.baseline import Baseline
from quantcli.evaluate.metric import Metric
from quantcli.evaluate.record import Verdict
from quantcli.evaluate.tasks.task import Task
from quantcli.graph.load import Source
from quantcli.model.layout import WHOLE
from quantcli.model.model import Model
from quantcli.model.runner import Rewritten
from quantcli.runtime.samples import Batch, Origin
from quantcli.runtime.session import Runtime

VERSIONS = {
    "quantcli": __version__,
    "onnxruntime": ort.__version__,
    "onnx": onnx.__version__,
    "numpy": np.__version__,
    "python": platform.python_version(),
}


@dataclass(frozen=True)
class Output:
    """Where a graph is written, and where the user will find it: a folder is moved afterwards."""

    path: Path
    final: Path
    # The name for any external data. By default it follows from the content.
    data_name: str | None = None
    # The result's folder, if it is one.
    folder: Path | None = None


@dataclass(frozen=True)
class Request:
    """A command, and what its result is held to."""

    command: str
    config: Config
    baseline: Baseline | None
    started: float


@dataclass(frozen=True)
class Job(Request):
    """One command on one model, with everything that its config names loaded."""

    model: Model
    # Where each graph goes, by its part. It is empty for a command that writes none.
    outputs: Mapping[str, Output]
    runtime: Runtime
    # Where the result is measured.
    device: Runtime
    metrics: tuple[Metric, ...]

    @property
    def source(self) -> Source:
        """The graph that gives the model's answers."""
        return self.model.main

    def for_graph(self, part: str) -> "Job":
        """One graph as a model of its own, with the config as it applies there."""
        if not self.model.has_parts:
            return self
        source, driver = self.model.graphs[part], self.model.driver
        files = [driver.name_of(each) for each in self.model.graphs]
        config = config_for_graph(self.config, driver.name_of(part), files)
        if task := driver.task_of(part):
            config = config.model_copy(update={"task": task})
        model = Model.of(source.path, {WHOLE: source}, config.data)
        return replace(self, config=config, model=model, outputs={})


@dataclass(frozen=True)
class Draft:
    """`sections` go into the report as they are."""

    graphs: Rewritten
    batches: Sequence[Batch] = ()
    origin: Origin = "data"
    # Without it the model is only run and timed, on one batch.
    measure_drift: bool = True
    # Where the runtime cannot load the original, neither is loaded.
    runnable: bool = True
    task: Task | None = None
    # What drift is measured on, if the runtime would compute `graphs` more exactly than they say.
    rounded: Rewritten | None = None
    verdicts: Sequence[Verdict] = ()
    warnings: Sequence[str] = ()
    # About data other than `batches`.
    remarks: Sequence[str] = ()
    # The config that gives `graphs` again without a search.
    tuned: Config | None = None
    sections: dict[str, Any] = field(default_factory=dict)
    # For a recording, by part: each quantized model's own job and draft, and why the others are
    # copied as they are.
    members: Mapping[str, tuple[Job, "Draft"]] = field(default_factory=dict)
    unchanged: Mapping[str, str] = field(default_factory=dict)
