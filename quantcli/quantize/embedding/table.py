"""An embedding table: where it is stored, who reads it, and its rows a chunk at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding.record import Kind

POOL_BLOCK = 32
# Below this, rescaling an integer head's output takes so much longer than computing it that the
# head is over twice as slow as in float.
INTEGER_HEAD_WIDTH = 192
# Small enough for a chunk and its temporaries to stay in the processor's cache.
_CHUNK_VALUES = 1 << 17


@dataclass(frozen=True)
class Reader:
    """A Gather, MatMul or Gemm, and the table as that node sees it."""

    node: ir.Node
    index: int
    """Which input of `node` the table is."""
    order: tuple[int, ...]
    """The stored axes, in the order in which they arrive."""
    dtype: ir.DataType
    masks: tuple[tuple[ir.TensorProtocol, tuple[int, ...]], ...] = ()
    """Constants it was multiplied by on the way, each with the axis order at that point."""


@dataclass(frozen=True, eq=False)
class Table:
    """A constant read along `axis`. Its rows are the slices along that axis, flattened."""

    name: str
    tensor: ir.TensorProtocol
    axis: int
    kind: Kind
    names: tuple[str, ...]
    """Those that a pattern can pick it by: its own and its lookups'."""
    types: tuple[str, ...]
    """The operator sections that concern it, the weakest first."""
    lookups: tuple[Reader, ...]
    tied: tuple[Reader, ...]
    mask: Array | None
    """A factor for each row that all readers apply, and that is therefore stored with the codes."""
    lookup_masks: tuple[Array | None, ...]
    """For each lookup, the factors that only it applies."""
    stored_bytes: int
    """Its own, and those of equal copies that heads read."""
    pool_block: int = POOL_BLOCK
    float_head: bool = False
    """Whether a head is to decode the table at load, whatever its width."""
    packed_block: int | None = None
    """The size of its blocks, if onnxruntime's operators for blocks are to read it."""

    @property
    def nodes(self) -> Iterator[ir.Node]:
        """Its readers, and the casts, transposes and masks on the way to them."""
        for reader in (*self.lookups, *self.tied):
            yield reader.node
            views = [reader.node.inputs[reader.index]]
            for view in views:
                if view is not None and (node := view.producer()) is not None:
                    yield node
                    views += node.inputs

    @property
    def integer_head(self) -> bool:
        """Whether it has a head, and rows wide enough for an integer kernel to pay."""
        is_wide = self.width >= INTEGER_HEAD_WIDTH
        return bool(self.tied) and is_wide and not (self.float_head or self.packed_block)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def flat(self) -> bool:
        """Whether an id picks one value. Blocks of neighbouring values then stand in for rows."""
        return self.size == self.shape[self.axis]

    @property
    def width(self) -> int:
        if self.flat:
            return self.pool_block
        return self.size // self.shape[self.axis]

    @property
    def height(self) -> int:
        return -(-self.size // self.width)

    def rows(self, picked: slice | Array) -> Array:
        """Some rows in float32. A flat table's last block is filled up with zeros."""
        stored = np.moveaxis(self.tensor.numpy(), self.axis, 0)
        if not self.flat:
            return self._entries(stored, picked).reshape(-1, self.width)
        blocks = np.arange(*picked.indices(self.height)) if isinstance(picked, slice) else picked
        positions = (blocks[:, None] * self.width + np.arange(self.width)).ravel()
        values = self._entries(stored, np.minimum(positions, self.size - 1)).ravel()
        return np.where(positions < self.size, values, np.float32(0)).reshape(-1, self.width)

    def chunks(self) -> Iterator[Array]:
        count = max(1, _CHUNK_VALUES // self.width)
        for start in range(0, self.height, count):
            yield self.rows(slice(start, start + count))

    def _entries(self, stored: Array, picked: slice | Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):  # the survey reports what is not finite
            entries = np.ascontiguousarray(stored[picked], np.float32)
            entries = entries.reshape(len(entries), self.size // len(stored))
            return entries if self.mask is None else entries * self.mask[picked, None]
