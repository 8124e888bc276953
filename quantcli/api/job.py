"""The start of every command: whatever can be refused is refused before the work."""

import os
import platform
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from threadpoolctl import ThreadpoolController

from quantcli import __version__
from quantcli.api.overwrite import check_not_input
from quantcli.config.schema import Config
from quantcli.core.errors import ConfigError
from quantcli.core.files import check_writable
from quantcli.core.progress import step
from quantcli.core.spelling import did_you_mean
from quantcli.drift.baseline import Baseline, read_baseline
from quantcli.drift.gates import needs_data
from quantcli.drift.metric import Metric, load_metrics
from quantcli.graph.load import Source, load
from quantcli.graph.save import check_destination
from quantcli.graph.session import Runtime

PathLike = str | os.PathLike[str]

VERSIONS = {
    "quantcli": __version__,
    "onnxruntime": ort.__version__,
    "onnx": onnx.__version__,
    "numpy": np.__version__,
    "python": platform.python_version(),
}


@dataclass(frozen=True)
class Job:
    """One command on one model, with everything that its config names loaded."""

    command: str
    config: Config
    source: Source
    output: Path | None
    runtime: Runtime
    metrics: tuple[Metric, ...]
    baseline: Baseline | None
    started: float


@contextmanager
def open_job(
    command: str,
    model: PathLike,
    output: PathLike | None,
    config: Config,
    has_data: bool = True,
    inputs: Iterable[object] = (),
) -> Iterator[Job]:
    """Load `model` and check the request. Inside the block, `threads` limits numpy too.

    `inputs` are the caller's data and config arguments, which `output` must not replace.
    """
    started = time.monotonic()
    runtime = Runtime(config.threads, _provider(config.provider))
    gates = config.gates
    if not has_data and (unmet := needs_data(gates)):
        raise ConfigError(f"The gate {unmet[0]} needs data. Give --data, or remove the gate.")
    baseline = read_baseline(gates.baseline) if gates.baseline else None
    if baseline is None and "tolerance" in gates.model_fields_set:
        raise ConfigError("gates.tolerance has no effect without a baseline. Add --baseline.")
    with step("Reading the model"):
        source = load(Path(model))
    destination = None if output is None else Path(output)
    if destination is not None:
        check_destination(destination, source)
        check_not_input(destination, inputs, config)
    if config.cache:
        check_writable(config.cache / "statistics")
    _check_output_names(config, source)
    metrics = load_metrics(gates)
    with _blas_limit(command, config):
        yield Job(command, config, source, destination, runtime, metrics, baseline, started)


def _blas_limit(command: str, config: Config) -> AbstractContextManager[object]:
    """At most `threads`; a lower limit from the environment stands.

    BLAS adds in another order on each number of threads, which would move the rounding of weights.
    So `calibrate` gives it one, and works on several layers at once instead.
    """
    threads = 1 if command == "calibrate" else config.threads
    if not threads:
        return nullcontext()
    if command == "calibrate" and (config.effort != "fast" or config.methods.rounding):
        import_module("scipy.linalg")  # its own copy of BLAS can be limited only once loaded
    pools = ThreadpoolController()
    counts = [pool["num_threads"] for pool in pools.select(user_api="blas").info()]
    limit: AbstractContextManager[object] = pools.limit(limits=min([threads, *counts]))
    return limit


def _provider(name: str) -> str:
    """The runtime's name for `name`; on its own it would fall back to the CPU."""
    # Azure's provider calls remote endpoints and runs no operator itself.
    usable = [p for p in ort.get_available_providers() if p != "AzureExecutionProvider"]
    for provider in usable:
        if name.lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return str(provider)
    raise ConfigError(
        f"The provider {name!r} is not in this onnxruntime, which has {', '.join(usable)}. "
        "Choose one of those, or install the build of onnxruntime that has it."
    )


def _check_output_names(config: Config, source: Source) -> None:
    known = [value.name or "" for value in source.model.graph.outputs]
    named: list[tuple[tuple[str | int, ...], str | None]] = [
        *((("outputs", name), name) for name in config.gates.outputs),
        *((("metrics", i, "output"), gate.output) for i, gate in enumerate(config.gates.metrics)),
    ]
    for keys, name in named:
        if name is not None and name not in known:
            hint = did_you_mean(name, known) or f" It has {', '.join(known[:10])}."
            message = f"the model has no output {name!r}.{hint}"
            raise config._origin.error(("gates", *keys), message)
