"""Read a model file, trusting nothing in it."""

import hashlib
import logging
import warnings
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from quantcli.graph import maps, storage, wire
from quantcli.graph.external import ExternalData
from quantcli.graph.opset import FREE_INITIALIZERS
from quantcli.system.errors import ModelError, QuantcliError
from quantcli.system.files import file_hash

# What onnx-ir logs about a damaged graph is said once, by the error that follows.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())

_OTHER_FORMATS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`.",
    b"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint. Export the model to ONNX.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    b"<!DOCTYPE": "is a web page, not an ONNX model. Download the raw file.",
}


@dataclass(frozen=True)
class Source:
    """A model as the user gave it. Edit `model.clone()`, which shares the weights."""

    model: ir.Model
    path: Path
    data_files: tuple[Path, ...]
    objection: str | None = None
    """What onnx's checker has against the model."""
    data_locations: tuple[str, ...] = ()
    """The data files as the model names them."""
    has_new_shapes: bool = False
    """Whether the user has fixed the shapes of inputs."""

    def digest(self) -> str:
        """A short hash of the files, to tell one model from another."""
        hashes = "".join(map(file_hash, (self.path, *self.data_files)))
        return hashlib.sha256(hashes.encode()).hexdigest()[:16]

    @property
    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in (self.path, *self.data_files))


def read(path: Path) -> Source:
    """Read `path`, with Constant nodes lifted and large tensors left on disk."""
    scratch = storage.ScratchFile()
    proto = _parse(path, scratch)
    _refuse_sparse(proto, path)
    data = ExternalData(path, scratch)
    try:
        # onnx only warns of a garbled key such as "offset", and would then read the wrong bytes.
        with warnings.catch_warnings(action="error", category=UserWarning):
            model = maps.deserialize(proto)
        _check_references(model)
        normalise(model)
        _settle_tensors(model, data)
        if objection := checker_objection(model):
            model.graph.sort()  # the runtime takes nodes in any order
            objection = checker_objection(model)
    except (QuantcliError, MemoryError):
        raise
    except Exception as error:  # a damaged file can trip any line of the libraries
        raise damaged(path, _root_cause(error)) from error
    return Source(model, path, data.files, objection, data.locations)


def _parse(path: Path, scratch: storage.ScratchFile) -> onnx.ModelProto:
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"{path} is not a file. Give the path of the .onnx file itself.")
        with path.open("rb") as file:
            start = file.read(32)
            file.seek(0)
            try:
                proto = wire.read_model(file, path.stat().st_size, scratch)
            except DecodeError as error:
                raise _not_onnx(path, start) from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not proto.graph.output or not proto.opset_import:
        raise _not_onnx(path, start)
    return proto


def _refuse_sparse(proto: onnx.ModelProto, path: Path) -> None:
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    while pending:
        graph = pending.pop()
        names = [tensor.values.name for tensor in getattr(graph, "sparse_initializer", ())]
        for node in graph.node:
            for attr in node.attribute:
                if attr.type in (attr.SPARSE_TENSOR, attr.SPARSE_TENSORS):
                    names += node.output
                pending += [attr.g] if attr.type == attr.GRAPH else attr.graphs
        if names:
            raise ModelError(
                f"{path} stores {names[0]!r} as a sparse tensor, which quantcli does not support. "
                "Export the model with dense weights."
            )


def _check_references(model: ir.Model) -> None:
    for graph in _all_graphs(model):
        read = [value for node in graph for value in node.inputs if value is not None]
        for value in (*read, *graph.outputs):
            if not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise ValueError(f"nothing produces {value.name!r}")
    for value in (*model.graph.inputs, *model.graph.outputs):
        if not value.name:
            raise ValueError("an input or output has no name")
    for value in model.graph.inputs:
        if value.dtype in (None, ir.DataType.UNDEFINED):
            raise ValueError(f"input {value.name!r} has no type")


def normalise(model: ir.Model) -> None:
    """Give one form to what exporters write in several."""
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    for graph in model.graphs():
        graph.name = graph.name or "graph"
    # Old exporters list every initializer as an input, not meaning any to be fed. This can be
    # told only before the Constant nodes have joined them.
    main = model.graph
    if all(value.is_graph_input() for value in main.initializers.values()):
        for value in main.initializers.values():
            main.inputs.remove(value)
    model.ir_version = max(model.ir_version, FREE_INITIALIZERS)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def _settle_tensors(model: ir.Model, data: ExternalData) -> None:
    """Leave large initializers on disk, and free every other tensor from the parsed file."""

    def checked(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if any(size < 0 for size in tensor.shape.numpy()):
            raise ValueError(f"{tensor.name!r} has a negative size")
        return data.resolve(tensor)

    main = set(model.graphs())
    for graph in _all_graphs(model):
        for value in graph.initializers.values():
            assert value.const_value is not None
            tensor = checked(value.const_value)
            stays = isinstance(tensor, storage.StoredTensor) and storage.is_large(tensor)
            value.const_value = tensor if stays and graph in main else storage.in_memory(tensor)
    for attributes in _all_attributes(model):
        for name, attr in list(attributes.items()):
            if attr.type == ir.AttributeType.TENSOR and attr.value is not None:
                one = storage.in_memory(checked(attr.value))
                attributes[name] = ir.AttrTensor(name, one, attr.doc_string)
            elif attr.type == ir.AttributeType.TENSORS and attr.value is not None:
                many = [storage.in_memory(checked(each)) for each in attr.value]
                attributes[name] = ir.AttrTensors(name, many, attr.doc_string)


def _all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def _all_attributes(model: ir.Model) -> Iterator[MutableMapping[str, ir.Attr]]:
    yield from (function.attributes for function in model.functions.values())
    yield from (node.attributes for graph in _all_graphs(model) for node in graph)


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def damaged(path: Path, reason: str) -> ModelError:
    printable = "".join(letter if letter.isprintable() else "?" for letter in reason)
    return ModelError(f"{path} is not a valid ONNX model: {printable}. Export or copy it again.")


def _not_onnx(path: Path, start: bytes) -> ModelError:
    for magic, advice in _OTHER_FORMATS.items():
        if start.startswith(magic):
            return ModelError(f"{path} {advice}")
    return ModelError(f"{path} is not an ONNX model, or is cut short. Export or copy it again.")


def checker_objection(model: ir.Model) -> str | None:
    """What `onnx.checker`'s full check finds wrong with `model`, if anything."""
    storage.spill(model)
    large = [pair for pair in storage.initializers(model) if storage.is_large(pair[1])]
    try:
        for value, tensor in large:
            # The checker looks for no file behind a location that starts with "#".
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor("#", 0, 0, tensor.dtype, shape=shape, name="")
        content = maps.serialize(model).SerializeToString()
    finally:
        for value, tensor in large:
            value.const_value = tensor
    try:
        onnx.checker.check_model(content, full_check=True)
    except Exception as error:  # the errors of its C++ side share no base class
        return " ".join(str(error).split())[:300].rstrip(".")
    return None
