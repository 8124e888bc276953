"""Write a model so that its name never holds a partial or unchecked file."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from quantcli.core.errors import InputError
from quantcli.graph import storage
from quantcli.graph.load import Source


@dataclass(frozen=True)
class Staged:
    """A written model, at `path`, that takes the name `destination` only on `commit`."""

    path: Path
    destination: Path

    @property
    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.path.parent.iterdir())

    def commit(self) -> None:
        self.path.replace(self.destination)


def check_destination(destination: Path, source: Source) -> None:
    """Refuse, before the work starts, an output that is an input or cannot be written."""
    if destination.resolve() in {source.path.resolve(), *source.data_files}:
        raise InputError(f"{destination} is an input. Choose another name for the output.")
    destination.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def staged(model: ir.Model, destination: Path, source: Source) -> Iterator[Staged]:
    """Write and check `model` beside `destination`; whatever is not committed is removed."""
    folder = Path(tempfile.mkdtemp(prefix=".quantcli-", dir=destination.parent))
    try:
        model = model.clone()
        for node in model.graph.all_nodes():
            for value in node.outputs:
                if node.domain == "" and not value.is_graph_output():
                    value.shape = value.type = None
        for value, tensor in storage.initializers(model):
            if isinstance(tensor, storage.StoredTensor):
                value.const_value = ir.Tensor(tensor.numpy(), tensor.dtype)
        path = folder / destination.name
        path.write_bytes(ir.serde.serialize_model(model).SerializeToString())
        onnx.checker.check_model(path, full_check=True)
        yield Staged(path, destination)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
