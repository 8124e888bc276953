"""Large tensors live in files, so that a model costs little memory until it is read.

A stored tensor's location is relative to the root of the file system. One runtime session can
then take weights from the user's folder and from scratch files at once, without copying either.
"""

import atexit
import math
import secrets
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from quantcli.graph import maps
from quantcli.numerics.arrays import Array
from quantcli.system.errors import ModelError
from quantcli.system.files import writing
from quantcli.system.scratch import working_folder

STORED_FROM_BYTES = 16 * 1024
ALIGNMENT = 4096
CHUNK_BYTES = 4 << 20
# A mapping holds a descriptor while its array lives, which small tensors are too many for.
_MAPPED_FROM_BYTES = 256 * 1024


def root() -> Path:
    """The folder that every stored tensor's location is relative to."""
    return Path(Path(tempfile.gettempdir()).resolve().anchor)


@cache
def _scratch_folder() -> Path:
    until_exit = ExitStack()
    atexit.register(until_exit.close)
    return until_exit.enter_context(working_folder(Path(tempfile.gettempdir()).resolve()))


class ScratchFile:
    """A temporary file that is deleted with the last tensor that lives in it."""

    def __init__(self) -> None:
        with writing("a temporary file (TMPDIR chooses the folder)"):
            self.path = _scratch_folder() / secrets.token_hex(8)
        weakref.finalize(self, self.path.unlink, missing_ok=True)
        _scratch_files[self.path] = self

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with (
            writing(f"a temporary file in {tempfile.gettempdir()} (TMPDIR chooses the folder)"),
            self.path.open("ab") as file,
        ):
            yield file


_scratch_files: weakref.WeakValueDictionary[Path, ScratchFile] = weakref.WeakValueDictionary()


def is_mapped(x: Array) -> bool:
    """Whether it lies in a file, and so takes no memory to keep."""
    return isinstance(x, np.memmap) or (isinstance(x.base, np.ndarray) and is_mapped(x.base))


class StoredTensor(ir.ExternalTensor):
    """A tensor in a file. Each read maps it anew, so no descriptor or page outlives its use."""

    def __init__(
        self, path: Path, offset: int, dtype: ir.DataType, shape: Iterable[int], name: str = ""
    ) -> None:
        dims = ir.Shape(shape)
        length = (math.prod(dims.numpy()) * dtype.bitwidth + 7) // 8
        location = path.relative_to(path.anchor).as_posix()
        super().__init__(
            location, offset, length, dtype, shape=dims, name=name, base_dir=path.anchor
        )
        self._keep_alive = _scratch_files.get(path)

    def numpy(self) -> Array:
        if self.nbytes < _MAPPED_FROM_BYTES:
            raw = np.frombuffer(self.tobytes(), np.uint8)
        else:
            raw = np.asarray(np.memmap(self.path, np.uint8, "r", self.offset or 0, self.nbytes))
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(raw, self.dtype, shape=self.shape).numpy()
        return raw.view(self.dtype.numpy()).reshape(self.shape.numpy())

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
            for start in range(0, self.nbytes, CHUNK_BYTES):
                wanted = min(CHUNK_BYTES, self.nbytes - start)
                chunk = file.read(wanted)
                if len(chunk) < wanted:
                    raise ModelError(f"{self.path} changed while it was being read. Run again.")
                yield chunk


def store(chunks: Iterable[Array], dtype: ir.DataType, shape: Iterable[int]) -> StoredTensor:
    """Write one tensor to a scratch file, from consecutive pieces of it."""
    scratch = ScratchFile()
    with scratch.open() as file:
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
    return StoredTensor(scratch.path, 0, dtype, shape)


def raw_chunks(tensor: ir.TensorProtocol) -> Iterable[bytes]:
    """A tensor's bytes as ONNX stores them."""
    return tensor.chunks() if isinstance(tensor, StoredTensor) else [tensor.tobytes()]


def append_aligned(file: BinaryIO, chunks: Iterable[bytes]) -> int:
    """Write at the next page boundary, from where a tensor can be mapped; return that offset."""
    file.write(bytes(-file.tell() % ALIGNMENT))
    offset = file.tell()
    file.writelines(chunks)
    return offset


def described_as(original: ir.TensorProtocol, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """`tensor`, given the name, description and metadata of `original`."""
    tensor.name, tensor.doc_string = original.name, original.doc_string
    tensor.metadata_props.update(original.metadata_props)
    return tensor


def in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The same tensor, tied to no file and to no parsed model."""
    if tensor.dtype == ir.DataType.STRING:
        strings = tensor.numpy().reshape(-1).tolist()
        return described_as(tensor, ir.StringTensor(strings, shape=ir.Shape(tensor.shape.numpy())))
    content = tensor.numpy()
    if isinstance(tensor, StoredTensor):
        content = content.copy()
    return described_as(tensor, ir.Tensor(content, tensor.dtype))


def initializers(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """Every initializer with its tensor, in subgraphs too."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value, value.const_value


def is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= STORED_FROM_BYTES


def spill(model: ir.Model) -> None:
    """Move the large initializers that are still in memory to one scratch file."""
    anchor = root().anchor
    pending = [
        value
        for value, tensor in initializers(model)
        if is_large(tensor) and not (isinstance(tensor, StoredTensor) and tensor.base_dir == anchor)
    ]
    if not pending:
        return
    scratch = ScratchFile()
    with scratch.open() as file:
        for value in pending:
            tensor = value.const_value
            assert tensor is not None
            offset = append_aligned(file, raw_chunks(tensor))
            stored = StoredTensor(scratch.path, offset, tensor.dtype, tensor.shape.numpy())
            value.const_value = described_as(tensor, stored)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with its large tensors as references, which hold for as long as `model` lives."""
    spill(model)
    return maps.serialize(model)


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """The inverse of `to_proto`."""
    model = maps.deserialize(proto)
    for value, tensor in initializers(model):
        if isinstance(tensor, ir.ExternalTensor):
            file = root() / tensor.location
            stored = StoredTensor(file, tensor.offset or 0, tensor.dtype, tensor.shape.numpy())
            value.const_value = described_as(tensor, stored)
        elif tensor.metadata_props:
            # onnx-ir would write each entry twice: once from the proto and once from its own copy.
            value.const_value = in_memory(tensor)
    return model
