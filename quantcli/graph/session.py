"""Running a model in onnxruntime."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from quantcli.core.errors import ModelError, QuantcliError
from quantcli.core.samples import Array, Batch, InputSpec
from quantcli.core.threads import cores
from quantcli.graph import storage

_FATAL_ONLY = 4
# Packing weights for speed makes a private copy of them, which a large model cannot afford.
_UNPACKED_FROM_BYTES = 1 << 30


@dataclass(frozen=True)
class Runtime:
    """Where models run. Zero threads means one for each core."""

    threads: int = 0
    provider: str = "CPUExecutionProvider"

    @property
    def cores(self) -> int:
        """How many threads quantcli's own work may use."""
        return self.threads or cores()


def session_options(
    runtime: Runtime, optimize: bool = True, packed: bool = True
) -> ort.SessionOptions:
    """Options under which the runtime is quiet and finds stored tensors."""
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = runtime.threads
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if not packed:
        options.add_session_config_entry("session.disable_prepacking", "1")
    # Idle workers would otherwise spin on the cores that numpy needs between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def options_for(model: ir.Model, runtime: Runtime, timed: bool = False) -> ort.SessionOptions:
    """The options that suit the size of `model`. One that is `timed` runs as users would run it."""
    weight_bytes = sum(tensor.nbytes for _, tensor in storage.initializers(model))
    return session_options(runtime, packed=timed or weight_bytes < _UNPACKED_FROM_BYTES)


class Session:
    """A loaded model whose failures are `ModelError`s."""

    def __init__(
        self,
        model: ir.Model | Path,
        runtime: Runtime,
        optimize: bool = True,
        options: ort.SessionOptions | None = None,
    ) -> None:
        options = options or session_options(runtime, optimize)
        content: bytes | Path
        if isinstance(model, Path):
            content = model
        else:
            content = storage.to_proto(model).SerializeToString()
            self._keep_alive = [t for _, t in storage.initializers(model)]
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(storage.root())
            )
        try:
            self._session = ort.InferenceSession(
                content, options, providers=[runtime.provider], enable_fallback=0
            )
        except Exception as error:  # the runtime's errors share no base class
            raise ModelError(f"onnxruntime cannot load the model: {_brief(error)}") from error
        if runtime.provider not in self._session.get_providers():
            raise QuantcliError(
                f"onnxruntime could not start {runtime.provider}. Check its drivers and libraries, "
                "or choose another --provider."
            )
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]

    def run(self, batch: Batch, outputs: Sequence[str] | None = None) -> dict[str, Array]:
        """The outputs for one batch, by name."""
        names = list(self.output_names if outputs is None else outputs)
        try:
            return dict(zip(names, self._session.run(names, dict(batch.feeds)), strict=True))
        except Exception as error:
            raise ModelError(
                f"The model fails on {batch.source}: {_brief(error)}. "
                "Check that the data suits the model."
            ) from error


def lean_session(model: ir.Model, runtime: Runtime, optimize: bool = False) -> Session:
    """A session that makes no private copy of the weights."""
    return Session(model, runtime, options=session_options(runtime, optimize, packed=False))


def input_specs(model: ir.Model) -> list[InputSpec]:
    """The inputs that a caller must, or may, feed."""
    specs = []
    for value in model.graph.inputs:
        if not isinstance(value.type, ir.TensorType):
            raise ModelError(f"Input {value.name!r} is not a tensor; quantcli feeds only tensors.")
        shape = None if value.shape is None else tuple(map(_dimension, value.shape))
        specs.append(
            InputSpec(value.name or "", value.type.dtype.numpy(), shape, value.is_initializer())
        )
    return specs


def _dimension(dim: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return dim.value


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:500].rstrip(".")
