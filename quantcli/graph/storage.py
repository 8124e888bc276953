"""Large tensors live in files, so that a model costs little memory until it is read.

A stored tensor's location is relative to the root of the file system. One runtime session can
then take weights from the user's folder and from scratch files at once, without copying either.
"""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from quantcli.core.samples import Array

STORED_FROM_BYTES = 16 * 1024
ALIGNMENT = 4096
_CHUNK_BYTES = 8 << 20


def root() -> Path:
    """The folder that every stored tensor's location is relative to."""
    return Path(Path(tempfile.gettempdir()).resolve().anchor)


class ScratchFile:
    """A temporary file that is deleted with the last tensor that lives in it."""

    def __init__(self) -> None:
        folder = Path(tempfile.mkdtemp(prefix="quantcli-")).resolve()
        self.path = folder / "tensors"
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        _scratch_files[self.path] = self


_scratch_files: weakref.WeakValueDictionary[Path, ScratchFile] = weakref.WeakValueDictionary()


class StoredTensor(ir.ExternalTensor):
    """A tensor in a file. Each read maps it anew, so no descriptor or page outlives its use."""

    def __init__(
        self, path: Path, offset: int, dtype: ir.DataType, shape: Iterable[int], name: str = ""
    ) -> None:
        dims = ir.Shape(shape)
        length = (int(np.prod(dims.numpy(), dtype=object)) * dtype.bitwidth + 7) // 8
        location = path.relative_to(path.anchor).as_posix()
        super().__init__(
            location, offset, length, dtype, shape=dims, name=name, base_dir=path.anchor
        )
        self._keep_alive = _scratch_files.get(path)

    def numpy(self) -> Array:
        shape, dtype = self.shape.numpy(), self.dtype.numpy()
        if self.size == 0:
            return np.empty(shape, dtype)
        if self.dtype.bitwidth < 8:
            packed = np.frombuffer(self.tobytes(), np.uint8)
            return ir.PackedTensor(packed, self.dtype, shape=self.shape).numpy()
        mapped = np.memmap(self.path, dtype, "r", self.offset or 0, (self.size,))
        return np.asarray(mapped).reshape(shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def tobytes(self) -> bytes:
        return b"".join(self.chunks())

    def tofile(self, file: BinaryIO) -> None:
        file.writelines(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        """The raw bytes, a few megabytes at a time."""
        with Path(self.path).open("rb") as file:
            file.seek(self.offset or 0)
            for start in range(0, self.nbytes, _CHUNK_BYTES):
                yield file.read(min(_CHUNK_BYTES, self.nbytes - start))


def store(chunks: Iterable[Array], dtype: ir.DataType, shape: Iterable[int]) -> StoredTensor:
    """Write one tensor to a scratch file, from consecutive pieces of it."""
    scratch = ScratchFile()
    with scratch.path.open("wb") as file:
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
    return StoredTensor(scratch.path, 0, dtype, shape)


def append_aligned(file: BinaryIO, tensor: ir.TensorProtocol) -> int:
    """Write `tensor` at the next page boundary, where it can be mapped; return its offset."""
    file.write(bytes(-file.tell() % ALIGNMENT))
    offset = file.tell()
    file.writelines(tensor.chunks() if isinstance(tensor, StoredTensor) else [tensor.tobytes()])
    return offset


def initializers(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """Every initializer with its tensor, in subgraphs too."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value, value.const_value


def spill(model: ir.Model) -> None:
    """Move the large initializers that are still in memory to one scratch file."""
    anchor = root().anchor
    pending = [
        (value, tensor)
        for value, tensor in initializers(model)
        if tensor.dtype != ir.DataType.STRING
        and tensor.nbytes >= STORED_FROM_BYTES
        and not (isinstance(tensor, StoredTensor) and tensor.base_dir == anchor)
    ]
    if not pending:
        return
    scratch = ScratchFile()
    with scratch.path.open("wb") as file:
        for value, tensor in pending:
            offset = append_aligned(file, tensor)
            value.const_value = StoredTensor(
                scratch.path, offset, tensor.dtype, tensor.shape.numpy(), value.name or ""
            )


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with its large tensors as references, which hold for as long as `model` lives."""
    spill(model)
    return ir.serde.serialize_model(model)


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """The inverse of `to_proto`."""
    model = ir.serde.deserialize_model(proto)
    for value, tensor in initializers(model):
        if isinstance(tensor, ir.ExternalTensor):
            value.const_value = StoredTensor(
                root() / tensor.location,
                tensor.offset or 0,
                tensor.dtype,
                tensor.shape.numpy(),
                value.name or "",
            )
    return model
