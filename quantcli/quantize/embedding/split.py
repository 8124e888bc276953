"""A tied table whose common rows are stored in 8 bits, and all others in a little over 5.

The runtime joins the two parts into one table of 8-bit codes when it loads the model, so lookups
and the head are as fast as without the split.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.graph import storage
from quantcli.graph.edit import attribute, is_op
from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding.coding import Coding, Encoded
from quantcli.quantize.embedding.stored import Tally
from quantcli.quantize.embedding.table import Table
from quantcli.quantize.embedding.writer import Writer, ints

# What the 40 codes of a rare row stand for. Three of them are the digits of one uint16.
LEVELS = np.arange(-39, 40, 2, dtype=np.int8)
_PLACES = len(LEVELS) ** np.arange(3, dtype=np.int32)


@dataclass(frozen=True, eq=False)
class Split:
    """The ids of the common rows, and every row as 8-bit codes. A rare one has only `LEVELS`."""

    common: Array
    codes: ir.TensorProtocol
    scales: Array
    shares: Array | None

    def encoded(self, ids: Array) -> Encoded:
        shares = None if self.shares is None else self.shares[ids]
        return Encoded(self.codes.numpy()[ids, None], self.scales[ids, None], shares)


def head_input(table: Table) -> str | None:
    """The tensor that the table's rows are multiplied by, if it can be split."""
    if not table.integer_head:
        return None
    head = table.tied[0]
    x, transposed = head.node.inputs[0], is_op(head.node, "Gemm") and attribute(head.node, "transB")
    plain = head.index == 1 and not attribute(head.node, "transA", 0)
    suits = plain and head.order[0 if transposed else 1] == table.axis
    return x.name if x and suits and x.producer() and head.dtype == ir.DataType.FLOAT else None


def encode_split(
    table: Table, coding: Coding, split: Split
) -> tuple[dict[str, ir.TensorProtocol], Tally]:
    """The parts that `joined` takes, and their error."""
    tally, codes = Tally(coding.threshold), split.codes.numpy()
    for rows in table.chunks():
        tally.add(rows, coding.decode(split.encoded(np.arange(len(rows)) + tally.rows)))
    rare = np.setdiff1d(np.arange(table.height), split.common)
    digits = np.pad((codes[rare] - LEVELS[0]).view(np.uint8) // 2, ((0, 0), (0, -table.width % 3)))
    parts = {
        "common": codes[split.common],
        "rare": digits.reshape(len(rare), -1, 3) @ _PLACES.astype(np.uint16),
        "places": np.argsort(np.concatenate([split.common, rare])).astype(np.int32),
        "scales": split.scales,
        "shares": split.shares,
        "gain": coding.gain,
        "centre": coding.centre,
    }
    return {name: _tensor(x) for name, x in parts.items() if x is not None}, tally


def _tensor(x: Array) -> ir.TensorProtocol:
    if x.nbytes < storage.STORED_FROM_BYTES:
        return ir.Tensor(x)
    return storage.store([x], ir.DataType.from_numpy(x.dtype), x.shape)


def joined(write: Writer, parts: dict[str, ir.Value], width: int) -> dict[str, ir.Value]:
    """The parts of a plain table, whose codes are computed from constants."""
    parts = dict(parts)
    packed = write.op("Cast", parts.pop("rare"), to=int(ir.DataType.INT32))
    base = np.array(len(LEVELS), np.int32)
    numbers = write.op("Range", *(np.array(x, np.int32) for x in (0, base**3, 1)))
    digits = write.op("Mod", write.op("Div", write.along("Unsqueeze", numbers, 1), _PLACES), base)
    rare = write.op("Gather", write.op("Gather", LEVELS, digits), packed)
    rare = write.op("Reshape", rare, ints([0, -1]))
    if width % 3:
        rare = write.op("Slice", rare, ints([0]), ints([width]), ints([1]))
    both = write.op("Concat", parts.pop("common"), rare, axis=0)
    return {"codes": write.op("Gather", both, parts.pop("places")), **parts}
