"""ONNX's `test_data_set_N/input_K.pb` folders."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from quantcli.data.piece import Piece, Reading, Rows
from quantcli.numerics.arrays import Array
from quantcli.system.errors import DataError


def read_test_sets(root: Path, files: Sequence[Path], reading: Reading) -> list[Piece]:
    """A piece for each folder. The expected outputs are not needed."""
    folders: dict[Path, dict[int, Path]] = defaultdict(dict)
    for file in files:
        if found := re.fullmatch(r"input_([0-9]+)", file.stem.lower()):
            folders[file.parent][int(found[1])] = file
    if not folders:
        raise DataError(f"{root} holds no input_K.pb files. Name a folder of test_data_set_N.")
    return [_piece(folder, inputs, reading) for folder, inputs in folders.items()]


def _piece(folder: Path, files: Mapping[int, Path], reading: Reading) -> Piece:
    in_order = [spec.name for spec in sorted(reading.inputs, key=lambda spec: spec.optional)]
    paths: dict[str, Path] = {}
    shapes = {}
    for position, path in files.items():
        name, array = _tensor(path)
        if name not in in_order:
            name = in_order[position] if position < len(in_order) else path.name
        if name in paths:
            raise DataError(f"{paths[name]} and {path} are both for {name!r}. Remove one.")
        paths[name], shapes[name] = path, array.shape

    def read(names: Sequence[str], rows: Rows) -> dict[str, Array]:
        return {name: _tensor(paths[name])[1][rows] for name in names}

    return Piece(str(folder), shapes, read)


def _tensor(path: Path) -> tuple[str, Array]:
    try:
        tensor = onnx.load_tensor(path, format="protobuf")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its values are in another file")
        array = onnx.numpy_helper.to_array(tensor)
    except (OSError, DecodeError, ValueError, TypeError, KeyError) as error:
        raise DataError(f"{path} is not an ONNX tensor ({error}). Save it again.") from error
    return tensor.name, array.astype(str) if array.dtype.hasobject else array
