"""The start of every command: whatever can be refused is refused before the work."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path

from threadpoolctl import ThreadpoolController

from quantcli.api.inputs import check_not_input
from quantcli.config.schema import Config
from quantcli.evaluate.baseline import baseline_of
from quantcli.evaluate.gates import needs_data
from quantcli.evaluate.job import Job, Output
from quantcli.evaluate.metric import load_metrics
from quantcli.graph.save import check_destination
from quantcli.model.layout import Layout
from quantcli.model.model import Model
from quantcli.model.opening import open_model
from quantcli.model.recorded import Recorded
from quantcli.runtime.providers import CPU, PLUGINS, provider_named
from quantcli.runtime.session import Runtime, check_starts
from quantcli.system.errors import ConfigError, did_you_mean
from quantcli.system.files import check_writable, settled
from quantcli.system.progress import step
from quantcli.targets import target_named

PathLike = str | os.PathLike[str]


@contextmanager
def open_job(
    command: str,
    model: PathLike,
    layout: Layout,
    outputs: Mapping[str, Output],
    config: Config,
    has_data: bool = True,
    inputs: Iterable[object] = (),
) -> Iterator[Job]:
    """Load the graphs of `model` and check the request. In the block, `threads` limits numpy too.

    `inputs` are the caller's data and config arguments, which `outputs` must not replace.
    """
    started = time.monotonic()
    foreign = config.target if target_named(config.target).provider else None
    provider = provider_named(config.provider, config.provider_library)
    if provider == CPU and config.provider_options:
        raise config._origin.error(("provider_options",), "has no effect on the CPU. Remove it.")
    device = Runtime(config.threads, provider, foreign, tuple(config.provider_options.items()))
    if not device.is_cpu:
        check_starts(device)
    # A plugin compiles each graph for its device, which suits only a finished model.
    runtime = Runtime(config.threads, CPU, foreign) if provider in PLUGINS else device
    gates = config.gates
    if not has_data and (unmet := needs_data(gates)):
        raise ConfigError(f"The gate {unmet[0]} needs data. Give --data, or remove the gate.")
    baseline = baseline_of(gates)
    with step("Reading the model"):
        opened = open_model(Path(model), layout, config)
    for part, output in outputs.items():
        check_destination(output.path, opened.graphs[part])
        check_not_input(output.path, (layout[part], *inputs), config)
    if config.cache:
        check_writable(settled(config.cache) / "statistics")
    _check_output_names(config, opened)
    metrics = load_metrics(gates)
    with _blas_limit(command, config):
        yield Job(command, config, baseline, started, opened, outputs, runtime, device, metrics)


def _blas_limit(command: str, config: Config) -> AbstractContextManager[object]:
    """At most `threads`; a lower limit from the environment stands.

    BLAS adds in another order on each number of threads, which would move the rounding of weights.
    So `calibrate` gives it one, and works on several layers at once instead.
    """
    threads = 1 if command == "calibrate" else config.threads
    if not threads:
        return nullcontext()
    names_methods = config.methods.model_fields_set or config.graph_methods
    if command == "calibrate" and (config.effort != "fast" or names_methods):
        import_module("scipy.linalg")  # its own copy of BLAS can be limited only once loaded
    pools = ThreadpoolController()
    counts = [pool["num_threads"] for pool in pools.select(user_api="blas").info()]
    limit: AbstractContextManager[object] = pools.limit(limits=min([threads, *counts]))
    return limit


def _check_output_names(config: Config, model: Model) -> None:
    known = [value.name or "" for value in model.main.model.graph.outputs]
    if isinstance(model.driver, Recorded):
        known = [
            model.prefix(part) + (value.name or "")
            for part, source in model.graphs.items()
            for value in source.model.graph.outputs
        ]
    named: list[tuple[tuple[str | int, ...], str | None]] = [
        *((("outputs", name), name) for name in config.gates.outputs),
        *((("metrics", i, "output"), gate.output) for i, gate in enumerate(config.gates.metrics)),
    ]
    for keys, name in named:
        if name is not None and name not in known:
            hint = did_you_mean(name, known) or f" It has {', '.join(known[:10])}."
            message = f"the model has no output {name!r}.{hint}"
            raise config._origin.error(("gates", *keys), message)
