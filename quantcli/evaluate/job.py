"""One command on one model: what it is asked and judged by, and what it hands in."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from quantcli import __version__
from quantcli.config.schema import Config
from quantcli.evaluate.baseline import Baseline
from quantcli.evaluate.metric import Metric
from quantcli.evaluate.record import Verdict
from quantcli.evaluate.tasks.task import Task
from quantcli.graph.load import Source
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


@dataclass(frozen=True)
class Job:
    """One command on one model, with everything that its config names loaded."""

    command: str
    config: Config
    source: Source
    output: Output | None
    runtime: Runtime
    # Where the result is measured.
    device: Runtime
    metrics: tuple[Metric, ...]
    baseline: Baseline | None
    started: float
    # The other graphs of its model.
    siblings: tuple[ir.Model, ...] = ()


@dataclass(frozen=True)
class Draft:
    """`sections` go into the report as they are."""

    model: ir.Model
    batches: Sequence[Batch] = ()
    origin: Origin = "data"
    # Without it the model is only run and timed, on one batch.
    measure_drift: bool = True
    # Where the runtime cannot load the original, neither is loaded.
    runnable: bool = True
    task: Task | None = None
    # What drift is measured on, if the runtime would compute `model` more exactly than it says.
    rounded: ir.Model | None = None
    verdicts: Sequence[Verdict] = ()
    warnings: Sequence[str] = ()
    # About data other than `batches`.
    remarks: Sequence[str] = ()
    # The config that gives `model` again without a search.
    tuned: Config | None = None
    sections: dict[str, Any] = field(default_factory=dict)
