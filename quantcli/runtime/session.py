"""Running a model in onnxruntime."""

import copy
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from quantcli.graph import storage
from quantcli.graph.load import Source, damaged, read
from quantcli.numerics.arrays import Array
from quantcli.runtime.providers import CPU, PLUGINS
from quantcli.runtime.samples import Batch, Feeds, InputSpec
from quantcli.system import memory
from quantcli.system.errors import ConfigError, DataError, ModelError
from quantcli.system.threads import cores

_FATAL_ONLY = 4
# Packing weights for speed makes a private copy of them, which a large model cannot afford.
_UNPACKED_FROM_BYTES = 1 << 30
_HUGE_TENSOR_BYTES = 256 << 20
_RELEASING_FROM_BYTES = 16 << 20
_SIZE = 32


@dataclass(frozen=True)
class Runtime:
    """Where models run. Zero threads means one for each core."""

    threads: int = 0
    provider: str = CPU
    # The target that models are meant for, if this machine's integer kernels are not its own.
    foreign: str | None = None
    options: tuple[tuple[str, str], ...] = ()
    # Whether a session keeps the memory of one run for the next.
    keeps_memory: bool = True
    # Whether threads without work keep their cores during a run, to start on the next node sooner.
    spins: bool = True
    # Runs are timed by the CPU time of the calling thread, which has to be the only one.
    counts_cpu_time: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.provider == CPU

    @property
    def cores(self) -> int:
        """How many threads quantcli's own work may use."""
        return self.threads or cores()


def _options(runtime: Runtime, optimize: bool, entries: Mapping[str, str]) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Left to itself, the runtime takes each of the host's physical cores, whatever the limits.
    options.intra_op_num_threads = runtime.threads or cores() * (cores() < (os.cpu_count() or 1))
    options.enable_cpu_mem_arena = runtime.keeps_memory
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Idle workers would otherwise spin on the cores that numpy needs between runs.
    spinning = {"force_spinning_stop": "1", "intra_op.allow_spinning": str(int(runtime.spins))}
    for key, value in {**spinning, **entries}.items():
        options.add_session_config_entry(f"session.{key}", value)
    return options


class Session:
    """A loaded model whose failures are `ModelError`s.

    It is read from `path` if that is given, and leaves its optimized graph at `optimized`.
    With `as_written`, the runtime fuses no quantized operator. Unless it `quantizes`, it leaves a
    float layer between quantized tensors in float.
    """

    def __init__(
        self,
        model: ir.Model,
        runtime: Runtime,
        optimize: bool = True,
        packed: bool | None = None,
        path: Path | None = None,
        optimized: Path | None = None,
        as_written: bool = False,
        quantizes: bool = True,
    ) -> None:
        as_written, quantizes = (
            as_written or (bool(runtime.foreign) and runtime.is_cpu),
            quantizes and not runtime.foreign,
        )
        content = path or storage.to_proto(model).SerializeToString()
        self._tensors = [tensor for _, tensor in storage.initializers(model)]  # keeps their files
        sizes = [tensor.nbytes for tensor in self._tensors]
        packed = sum(sizes) < _UNPACKED_FROM_BYTES if packed is None else packed
        if is_large := sum(sizes) >= _RELEASING_FROM_BYTES:
            memory.release()
        entries = {
            "disable_prepacking": str(int(not packed)),
            "disable_quant_qdq": str(int(as_written)),
        }
        if path is None:
            entries["model_external_initializers_file_folder_path"] = str(storage.root())
        # With a side file the graph stays small, but the runtime copies each tensor whole to write
        # it. Without one it keeps references to external data, which suits a huge table.
        if optimized and max(sizes, default=0) < _HUGE_TENSOR_BYTES:
            entries["optimized_model_external_initializers_file_name"] = f"{optimized.name}.data"
        entries["record_ep_graph_assignment_info"] = str(int(not runtime.is_cpu))
        options, is_plugin = _options(runtime, optimize, entries), runtime.provider in PLUGINS
        options.optimized_model_filepath = str(optimized or "")
        try:
            if is_plugin:
                devices = [x for x in ort.get_ep_devices() if x.ep_name == runtime.provider]
                options.add_provider_for_devices(devices, dict(runtime.options))
            self._session = ort.InferenceSession(
                content,
                options,
                providers=None if is_plugin else [(runtime.provider, dict(runtime.options))],
                enable_fallback=0,
                disabled_optimizers=[] if quantizes else ["WeightBiasQuantization"],
            )
        except Exception as error:  # the runtime's errors share no base class
            reason = _brief(error).replace(str(path), path.name) if path else _brief(error)
            raise ModelError(f"onnxruntime cannot load the model: {reason}") from error
        if runtime.provider not in self._session.get_providers():
            raise _not_started(runtime, "it fell back to the CPU")
        if is_large:
            memory.release()
        self.threads, self.last_seconds = runtime.cores, 0.0
        self.clock = time.thread_time if runtime.counts_cpu_time else time.perf_counter
        self._further_feeds: Feeds = {}
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]
        self.optional_inputs = {x.name for x in self._session.get_overridable_initializers()}

    def placement(self) -> dict[str, int]:
        """How many nodes each provider runs. It is not recorded for the CPU's alone."""
        counts = Counter[str]()
        for part in self._session.get_provider_graph_assignment_info():
            counts[part.ep_name] += len(part.get_nodes())
        return dict(counts)

    def also_fed(self, feeds: Feeds) -> "Session":
        """The same loaded model, which gets these inputs too in every run."""
        session = copy.copy(self)
        session._further_feeds = {**self._further_feeds, **feeds}
        return session

    def run(self, batch: Batch, outputs: Sequence[str] | None = None) -> dict[str, Array]:
        names = list(self.output_names if outputs is None else outputs)
        try:
            start = self.clock()
            results = self._session.run(names, {**batch.feeds, **self._further_feeds})
            self.last_seconds = self.clock() - start
            return dict(zip(names, results, strict=True))
        except Exception as error:
            raise ModelError(
                f"The model fails on {batch.source}: {_brief(error)}. {batch.remedy}"
            ) from error


def load(path: Path) -> Source:
    """Read a model file. One that onnx's checker objects to is taken if the runtime takes it."""
    source = read(path)
    if source.objection:
        try:
            Session(source.model, Runtime(threads=1), optimize=False)
        except ModelError as error:
            raise damaged(path, source.objection) from error
    return source


def input_specs(model: ir.Model) -> list[InputSpec]:
    """The inputs that a caller must, or may, feed."""
    specs = []
    for value in model.graph.inputs:
        type_, optional = value.type, isinstance(value.type, ir.OptionalType)
        type_ = type_.elem_type if isinstance(type_, ir.OptionalType) else type_
        if not isinstance(type_, ir.TensorType):
            if optional:
                continue
            raise DataError(
                f"Input {value.name!r} is not a tensor, and only tensors can be fed. "
                "`calibrate --weight-only` and `--dynamic` need no data."
            )
        shape = None if value.shape is None else tuple(map(_dimension, value.shape))
        specs.append(
            InputSpec(
                value.name or "", type_.dtype.numpy(), shape, optional or value.is_initializer()
            )
        )
    return specs


def _dimension(dim: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return dim.value


def _brief(error: BaseException) -> str:
    return " ".join(str(error).split())[:500].rstrip(".")


def check_starts(runtime: Runtime) -> None:
    """Load a graph with no node, so that a failure is the provider's own."""
    x = ir.val("x", ir.DataType.FLOAT, (1,))
    graph = ir.Graph([x], [x], nodes=[], opset_imports={"": 13}, name="probe")
    try:
        Session(ir.Model(graph, ir_version=8), runtime)
    except ModelError as error:
        raise _not_started(runtime, _brief(error.__cause__ or error)) from error


def _not_started(runtime: Runtime, reason: str) -> ConfigError:
    return ConfigError(
        f"{runtime.provider} does not start: {reason}. Check its drivers and each "
        "--provider-option, or choose another --provider."
    )


def saturates(runtime: Runtime) -> bool:
    """Multiply the largest codes, and see whether the sum is right."""
    x, y = ir.val("x", ir.DataType.UINT8, (_SIZE, _SIZE)), ir.val("y", ir.DataType.INT32)
    weight = ir.val("w", const_value=ir.tensor(np.full((_SIZE, _SIZE), 127, np.int8)))
    node = ir.node("MatMulInteger", [x, weight], outputs=[y])
    graph = ir.Graph(
        [x], [y], nodes=[node], initializers=[weight], opset_imports={"": 13}, name="probe"
    )
    batch = Batch({"x": np.full((_SIZE, _SIZE), 255, np.uint8)}, _SIZE, "a probe")
    found = Session(ir.Model(graph, ir_version=8), runtime).run(batch)["y"]
    return bool((found != 255 * 127 * _SIZE).any())
