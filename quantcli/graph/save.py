"""Write a model so that its name never holds a partial or unchecked file.

External data is named after its content. It can therefore move in beside an earlier output's data
without harming it, and the rename of the model file switches from one whole output to the other.
In a folder, whose loaders look for one name, the data gets that name and the folder is switched.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from quantcli.graph import maps, storage, wire
from quantcli.graph.load import Source, checker_objection
from quantcli.graph.opset import lowest_ir_version
from quantcli.graph.shapes import conflict, dimensions, infer_shapes
from quantcli.system import files
from quantcli.system.errors import QuantcliError
from quantcli.system.files import file_hash
from quantcli.system.scratch import locked, working_folder
from quantcli.system.signals import uninterrupted

MAX_FILE_BYTES = 2**31 - 1  # protobuf's limit
# The runtime maps external data, but loads a single file at twice its size. So those who keep
# their weights outside get a large result the same way.
EXTERNAL_FROM_BYTES = 128 << 20
_DIGEST_LETTERS = 16


@dataclass(frozen=True)
class Staged:
    """A written model, at `path`, that takes the name `destination` only on `commit`."""

    path: Path
    destination: Path
    stored_bytes: int
    data_file: Path | None = None
    inputs: tuple[Path, ...] = ()
    warnings: tuple[str, ...] = ()

    def commit(self) -> None:
        """Put the model in the place of the one of the same name, and remove that one's data.

        Data that a copy of the old model in the same folder still needs stays.
        """
        destination, folder = self.destination, self.destination.parent
        with files.writing(destination):
            folder.mkdir(parents=True, exist_ok=True)
            # The lock keeps another run from removing equal data before the model that needs it is
            # in place.
            with locked(folder), uninterrupted():
                earlier = data_files_of(destination)
                for file in filter(None, (self.data_file, self.path)):
                    files.copy_permissions(destination, file)
                    file.replace(folder / file.name)
                with suppress(OSError):
                    models = {destination, *folder.glob("*.onnx")}
                    for file in earlier:
                        is_input = any(files.same_file(file, kept) for kept in self.inputs)
                        if not is_input and not any(files.mentions(x, file.name) for x in models):
                            file.unlink()


def data_files_of(model: Path) -> list[Path]:
    """The external data that `model` refers to, as far as its name shows it to be quantcli's."""
    written = model.parent.glob(f"*.{'[0-9a-f]' * _DIGEST_LETTERS}.data")
    return sorted(file for file in written if files.mentions(model, file.name))


def check_destination(destination: Path, source: Source) -> None:
    """Refuse, before the work starts, an output that is an input or cannot be written."""
    files.check_writable(destination, (source.path, *source.data_files))


@contextmanager
def staged(
    model: ir.Model, destination: Path, source: Source, data_name: str | None = None
) -> Iterator[Staged]:
    """Write and check `model` beside `destination`; whatever is not committed is removed."""
    check_destination(destination, source)
    storage.spill(model)
    model = model.clone()
    if source.has_new_shapes:
        infer_shapes(model, outputs=True)
    _drop_inferable_types(model)
    model.ir_version = lowest_ir_version(model)
    warnings = (*_check(model, source), *_redeclared(model, source))
    with ExitStack() as cleanup:
        with files.writing(destination):
            parent = files.nearest_existing(destination.parent)
            folder = cleanup.enter_context(working_folder(parent))
            path = folder / destination.name
            data_file = _write(model, path, data_name, prefer_external=bool(source.data_files))
        size = sum(file.stat().st_size for file in folder.iterdir())
        inputs = (source.path, *source.data_files)
        yield Staged(path, destination, size, data_file, inputs, warnings)


def _drop_inferable_types(model: ir.Model) -> None:
    """Keep only the annotations that a reader could not work out: those of unknown operators."""
    for graph in model.graphs():
        standard = (n for n in graph if n.domain == "" and onnx.defs.has(n.op_type))
        derived = (value for node in standard for value in node.outputs)
        for value in (*graph.initializers.values(), *derived):
            described = value.metadata_props or value.doc_string
            if not (described or value.is_graph_output() or value.is_graph_input()):
                value.shape = value.type = None


def _check(model: ir.Model, source: Source) -> tuple[str, ...]:
    objection = checker_objection(model)
    if objection is None:
        return ()
    if source.objection is None:
        raise QuantcliError(
            f"The result fails onnx's checker ({objection}), so nothing was written. "
            "This is a fault of quantcli; please report it."
        )
    if objection.startswith("No Op registered"):  # one of the runtime's own, which has run it
        return ()
    return (f"Like {source.path.name}, the result fails onnx's checker: {objection}.",)


def _redeclared(model: ir.Model, source: Source) -> Iterator[str]:
    for old, new in zip(source.model.graph.outputs, model.graph.outputs, strict=False):
        if conflict(dimensions(old), dimensions(new)):
            yield (
                f"{source.path.name} declares its output {old.name!r} as {old.shape}, which is "
                f"not what it gives. The result declares {new.shape}."
            )


def _write(
    model: ir.Model, path: Path, data_name: str | None, prefer_external: bool
) -> Path | None:
    """Write `model`, which is used up; return its data file if it has one."""
    tensors = [tensor for _, tensor in storage.initializers(model) if storage.is_large(tensor)]
    weight_bytes = sum(tensor.nbytes for tensor in tensors)
    parts, data_file = None, None
    if weight_bytes < (EXTERNAL_FROM_BYTES if prefer_external else MAX_FILE_BYTES):
        parts = _inline(model)
    if parts is None or wire.size(parts) > MAX_FILE_BYTES:
        data_file = _move_weights_out(model, path, data_name)
        parts = wire.model_parts(maps.serialize(model), {})
    with files.durable(path) as file:
        wire.write(file, parts)
    return data_file


def _inline(model: ir.Model) -> list[wire.Part]:
    streamed = {}
    for value, tensor in storage.initializers(model):
        if isinstance(tensor, storage.StoredTensor):
            if value.graph is model.graph:
                streamed[value.name or ""] = tensor
            else:
                value.const_value = storage.in_memory(tensor)
    return wire.model_parts(maps.serialize(model), streamed)


def _move_weights_out(model: ir.Model, path: Path, data_name: str | None) -> Path:
    partial = path.with_name(f"{path.name}.data")
    placed = []
    with files.durable(partial) as file:
        for value, tensor in storage.initializers(model):
            if storage.is_large(tensor):
                offset = storage.append_aligned(file, storage.raw_chunks(tensor))
                placed.append((value, tensor, offset))
            elif isinstance(tensor, storage.StoredTensor):
                value.const_value = storage.in_memory(tensor)
    data_name = data_name or f"{path.name}.{file_hash(partial)[:_DIGEST_LETTERS]}.data"
    data_file = partial.replace(path.with_name(data_name))
    for value, tensor, offset in placed:
        shape = ir.Shape(tensor.shape.numpy())
        reference = ir.ExternalTensor(
            data_file.name, offset, tensor.nbytes, tensor.dtype, shape=shape, name=""
        )
        value.const_value = storage.described_as(tensor, reference)
    return data_file
