"""Statistics kept between runs: one file each, in a folder for each model and data set.

A file is a seal and then an `.npz` archive, which is not parsed unless the seal matches. Some
statistics are rows of a layer's input, and so parts of the samples: only the owner may read them.
"""

import hashlib
import io
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from quantcli.graph import storage
from quantcli.numerics.statistics import Statistic
from quantcli.quantize.record import CacheRecord
from quantcli.system.files import code_hash, open_atomic, writing

FORMAT_VERSION = 1
_SEAL_BYTES = _DIGEST_LETTERS = 32
_PRIVATE_FOLDER, _PRIVATE_FILE = 0o700, 0o600
S = TypeVar("S", bound=Statistic)


class Cache:
    """`identity` is the data and the runtime; a `scope` is the model and how it is observed."""

    def __init__(self, folder: Path, identity: Iterable[str]) -> None:
        user = os.getuid() if sys.platform != "win32" else 0  # who cannot read another's entries
        self._folder, self._identity = folder, repr((FORMAT_VERSION, code_hash(), user, *identity))
        self.hits = self.misses = self.rejected = 0
        for entries in folder.glob("[0-9a-f]" * _DIGEST_LETTERS):
            with suppress(OSError):  # a CI system may have restored them with other permissions
                if any(entries.glob("*.statistic")):
                    entries.chmod(_PRIVATE_FOLDER)

    def read(self, scope: str, key: str, kind: type[S]) -> S | None:
        """The stored statistic, unless it is missing, damaged or made for something else."""
        path = self._path(scope, key)
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            self.misses += 1
            return None
        except OSError:
            content = b""
        payload = memoryview(content)[_SEAL_BYTES:]
        if content[:_SEAL_BYTES] != _seal(path, payload):
            self.rejected += 1
            return None
        with np.load(io.BytesIO(payload), allow_pickle=False) as archive:
            arrays = dict(archive)
        self.hits += 1
        statistic = kind()
        statistic.restore(arrays)
        return statistic

    def write(self, scope: str, key: str, statistic: Statistic) -> None:
        arrays: dict[str, Any] = statistic.arrays()
        path, payload = self._path(scope, key), io.BytesIO()
        np.savez(payload, **arrays)
        with writing(path):
            for folder in (self._folder, path.parent):
                folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
            with open_atomic(path) as file:
                Path(file.name).chmod(_PRIVATE_FILE)
                file.write(_seal(path, payload.getbuffer()))
                file.write(payload.getbuffer())

    def record(self) -> CacheRecord:
        return CacheRecord(reused=self.hits, collected=self.misses, rebuilt=self.rejected)

    def _path(self, scope: str, key: str) -> Path:
        # Not .npz, or a cache inside a data folder would be taken for samples.
        return self._folder / _digest(self._identity + scope) / f"{_digest(key)}.statistic"


def model_digest(model: ir.Model) -> str:
    """A hash of the nodes and of every constant's content, wherever that is stored."""
    digest = hashlib.sha256(repr(sorted(model.opset_imports.items())).encode())
    for graph in model.graphs():
        digest.update(repr([[v.name for v in io] for io in (graph.inputs, graph.outputs)]).encode())
        for node in graph:
            ports = [[v and v.name for v in io] for io in (node.inputs, node.outputs)]
            digest.update(repr((node.op_identifier(), ports, list(node.attributes))).encode())
            for attr in node.attributes.values():
                if attr.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
                    digest.update(ir.serde.serialize_attribute(attr).SerializeToString())
    for value, tensor in storage.initializers(model):
        digest.update(repr((value.name, tensor.dtype, tensor.shape.numpy())).encode())
        if tensor.dtype == ir.DataType.STRING:
            digest.update(repr(tensor.numpy().tolist()).encode())
        else:
            for chunk in storage.raw_chunks(tensor):
                digest.update(chunk)
    return digest.hexdigest()


def _seal(path: Path, payload: memoryview) -> bytes:
    """The last two parts of `path` are hashes of all that its content was made from."""
    seal = hashlib.sha256(repr(path.parts[-2:]).encode())
    seal.update(payload)
    return seal.digest()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LETTERS]
