"""Finding a model's external data, and only there where it may be."""

import os
from pathlib import Path

import onnx_ir as ir

from quantcli.graph import storage
from quantcli.system.errors import ModelError


class ExternalData:
    """Resolves the references of one model file, and remembers the files they lead to."""

    def __init__(self, model: Path, scratch: storage.ScratchFile) -> None:
        self._model, self._scratch = model, scratch
        self._found: dict[str, Path] = {}

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(sorted(set(self._found.values())))

    @property
    def locations(self) -> tuple[str, ...]:
        return tuple(sorted(self._found))

    def resolve(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """A reference as a `StoredTensor`, once all of it is known to be there; others as given."""
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location = os.fspath(tensor.location)
        file = self._scratch.path if location == str(self._scratch.path) else self._find(location)
        offset = tensor.offset or 0
        stored = storage.StoredTensor(file, offset, tensor.dtype, tensor.shape.numpy())
        if offset < 0 or tensor.length not in (None, stored.nbytes):
            raise ValueError(f"the data of {tensor.name!r} does not fit its shape")
        if (size := file.stat().st_size) < offset + stored.nbytes:
            raise ModelError(
                f"{self._model.parent / location} is cut short: it has {size:,} bytes, and tensor "
                f"{tensor.name!r} ends at {offset + stored.nbytes:,}. Copy or download it again."
            )
        return storage.described_as(tensor, stored)

    def _find(self, location: str) -> Path:
        if location not in self._found:
            self._found[location] = find_data(self._model, location)
        return self._found[location]


def find_data(model: Path, location: str) -> Path:
    """The readable file that `model` means by `location`."""
    # Data lies beside the model as it was named, or beside the file that this name links to.
    folders = [model.parent.resolve(), model.resolve().parent]
    folder = next((each for each in folders if os.path.lexists(each / location)), folders[0])
    file = Path(os.path.realpath(folder / location))
    allowed = [folder, *_cache_blobs(folder)]
    if Path(location).is_absolute() or not any(file.is_relative_to(each) for each in allowed):
        raise ModelError(
            f"{model} takes weights from {location!r}, which leads outside the model's folder, "
            "and quantcli reads nothing there. Save the model again with its data beside it."
        )
    if not file.is_file():
        raise ModelError(
            f"{model} keeps its weights in {location!r}, which is missing. "
            "Copy that file into the model's folder."
        )
    if not os.access(file, os.R_OK):
        raise ModelError(f"Cannot read {folder / location}. Check its permissions.")
    return file


def _cache_blobs(folder: Path) -> list[Path]:
    """Where a Hugging Face cache keeps the content of REPOSITORY/snapshots/REVISION/..."""
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            return [parent.parent / "blobs", parent.parent.parent / "blobs"]
    return []
