"""The start of every command: whatever can be refused is refused before the work."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import onnx_ir as ir
from threadpoolctl import ThreadpoolController

from quantcli.api.inputs import check_not_input
from quantcli.config.schema import Config
from quantcli.evaluate.baseline import read_baseline
from quantcli.evaluate.gates import needs_data
from quantcli.evaluate.job import Job, Output
from quantcli.evaluate.metric import load_metrics
from quantcli.graph.load import Source
from quantcli.graph.save import check_destination
from quantcli.graph.symbols import Dim, dimensions
from quantcli.runtime.providers import CPU, PLUGINS, provider_named
from quantcli.runtime.session import Runtime, check_starts, load
from quantcli.runtime.states import name_states
from quantcli.system.errors import ConfigError, did_you_mean
from quantcli.system.files import check_writable, settled
from quantcli.system.progress import step
from quantcli.targets import target_named

PathLike = str | os.PathLike[str]


@contextmanager
def open_job(
    command: str,
    model: PathLike,
    output: Output | None,
    config: Config,
    has_data: bool = True,
    inputs: Iterable[object] = (),
) -> Iterator[Job]:
    """Load `model` and check the request. Inside the block, `threads` limits numpy too.

    `inputs` are the caller's data and config arguments, which `output` must not replace.
    """
    started = time.monotonic()
    foreign = config.target if target_named(config.target).is_foreign else None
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
    baseline = read_baseline(gates.baseline) if gates.baseline else None
    if baseline is None and "tolerance" in gates.model_fields_set:
        raise ConfigError("gates.tolerance has no effect without a baseline. Add --baseline.")
    with step("Reading the model"):
        source = _with_shapes(load(Path(model)), config)
    if output is not None:
        check_destination(output.path, source)
        check_not_input(output.path, (model, *inputs), config)
    if config.cache:
        check_writable(settled(config.cache) / "statistics")
    _check_output_names(config, source)
    _check_states(config, source)
    name_states(source.model, config.data.states)
    metrics = load_metrics(gates)
    with _blas_limit(command, config):
        yield Job(command, config, source, output, runtime, device, metrics, baseline, started)


def _blas_limit(command: str, config: Config) -> AbstractContextManager[object]:
    """At most `threads`; a lower limit from the environment stands.

    BLAS adds in another order on each number of threads, which would move the rounding of weights.
    So `calibrate` gives it one, and works on several layers at once instead.
    """
    threads = 1 if command == "calibrate" else config.threads
    if not threads:
        return nullcontext()
    if command == "calibrate" and (config.effort != "fast" or config.methods.model_fields_set):
        import_module("scipy.linalg")  # its own copy of BLAS can be limited only once loaded
    pools = ThreadpoolController()
    counts = [pool["num_threads"] for pool in pools.select(user_api="blas").info()]
    limit: AbstractContextManager[object] = pools.limit(limits=min([threads, *counts]))
    return limit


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


def _with_shapes(source: Source, config: Config) -> Source:
    """Fix the inputs that the config names, and whatever shares a symbol with them."""
    inputs, symbols = (
        {value.name or "": value for value in source.model.graph.inputs},
        dict[Dim, Dim](),
    )
    for name, sizes in config.shapes.items():
        if name not in inputs:
            hint = did_you_mean(name, list(inputs)) or f" It has {', '.join(list(inputs)[:10])}."
            raise config._origin.error(("shapes", name), f"the model has no such input.{hint}")
        dims = dimensions(inputs[name])
        dims = [None] * len(sizes) if dims is None else dims
        for dim, size in zip(dims, sizes, strict=False):
            known = symbols.setdefault(dim, size) if isinstance(dim, str) else dim
            if len(dims) != len(sizes) or known not in (None, size):
                message = f"does not fit {inputs[name].shape}, or another shape. Change it."
                raise config._origin.error(("shapes", name), message)
        inputs[name].shape = ir.Shape(sizes)
    for value in (*inputs.values(), *source.model.graph.outputs) if symbols else ():
        if (dims := dimensions(value)) is not None:
            value.shape = ir.Shape(symbols.get(dim, dim) for dim in dims)
    return replace(source, has_new_shapes=bool(config.shapes))


def _check_states(config: Config, source: Source) -> None:
    graph = source.model.graph
    for fed, made in config.data.states.items():
        for name, kind, values in ((fed, "input", graph.inputs), (made, "output", graph.outputs)):
            if name not in (known := [value.name or "" for value in values]):
                hint = did_you_mean(name, known) or f" It has {', '.join(known[:10])}."
                message = f"the model has no {kind} {name!r}.{hint}"
                raise config._origin.error(("data", "states", fed), message)
