"""Read a model file, trusting nothing in it."""

from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from quantcli.core.errors import ModelError
from quantcli.graph import storage


@dataclass(frozen=True)
class Source:
    """A model as the user gave it. Edit `model.clone()`, which shares the weights."""

    model: ir.Model
    path: Path
    data_files: tuple[Path, ...]

    @property
    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in (self.path, *self.data_files))


def load(path: Path) -> Source:
    """Read `path`, with Constant nodes lifted and large tensors left on disk."""
    try:
        proto = onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except DecodeError as error:
        raise _not_onnx(path) from error
    if not proto.graph.output or not proto.opset_import:
        raise _not_onnx(path)
    model = ir.serde.deserialize_model(proto)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    files = set()
    for value, tensor in storage.initializers(model):
        if isinstance(tensor, ir.ExternalTensor):
            file = (path.parent / tensor.location).resolve()
            files.add(file)
            stored = storage.StoredTensor(
                file, tensor.offset or 0, tensor.dtype, tensor.shape.numpy()
            )
            small = stored.nbytes < storage.STORED_FROM_BYTES
            value.const_value = ir.tensor(stored.numpy().copy()) if small else stored
    # Any part of the parsed file keeps all of it in memory, so start again from a slim copy.
    return Source(storage.from_proto(storage.to_proto(model)), path, tuple(sorted(files)))


def _not_onnx(path: Path) -> ModelError:
    return ModelError(f"{path} is not an ONNX model, or is cut short. Export or copy it again.")
