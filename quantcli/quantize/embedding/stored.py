"""Encoding a table, a chunk at a time, into the constants that its decoders read."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.graph import storage
from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding.coding import Coding
from quantcli.quantize.embedding.quality import Tally
from quantcli.quantize.embedding.table import Table
from quantcli.system.progress import step


@dataclass(frozen=True, eq=False)
class Stored:
    """The parts of `coding`, as initializers. Scales of blocks are shaped to broadcast."""

    table: Table
    coding: Coding
    peak: float
    codes: ir.Value
    levels: ir.Value | None = None
    scales: ir.Value | None = None
    gain: ir.Value | None = None
    shares: ir.Value | None = None
    centre: ir.Value | None = None


def tensor_of(part: ir.Value) -> ir.TensorProtocol:
    assert part.const_value is not None
    return part.const_value


def encode_table(table: Table, coding: Coding) -> tuple[dict[str, ir.TensorProtocol], Tally]:
    """The parts that `Stored` names, and the error measured on the way."""
    tally = Tally(coding.threshold)
    scale_type = coding.scale_type
    scales = None if scale_type is None else np.empty((table.height, coding.blocks), scale_type)
    shares = None if coding.centre is None else np.empty(table.height, np.float16)
    codes: ir.TensorProtocol = storage.store(
        _encode(table, coding, tally, scales, shares),
        ir.DataType.INT8 if coding.bits == 8 else ir.DataType.UINT8,
        _codes_shape(table, coding),
    )
    if codes.nbytes < storage.STORED_FROM_BYTES:
        codes = storage.in_memory(codes)
    if scales is not None:
        scales = scales.reshape([-1] if coding.blocks == 1 else [-1, coding.blocks, 1])
    parts = {"levels": coding.stored_levels(), "scales": scales, "gain": coding.gain}
    parts |= {"shares": shares, "centre": coding.centre}
    tensors = {name: ir.Tensor(np.asarray(x)) for name, x in parts.items() if x is not None}
    return {**tensors, "codes": codes}, tally


def _codes_shape(table: Table, coding: Coding) -> tuple[int, ...]:
    if table.flat:
        return (-(-table.size * coding.bits // 8),)
    if coding.bits == 4:
        return table.height, coding.blocks * coding.stored_block // 2
    return table.height, *coding.layout


def _encode(
    table: Table, coding: Coding, tally: Tally, scales: Array | None, shares: Array | None
) -> Iterator[Array]:
    """Yield the packed codes, while filling in the other arguments."""
    with step(f"Compressing {table.name}", table.height) as advance:
        for rows in table.chunks():
            encoded, start = coding.encode(rows), tally.rows
            if scales is not None:
                scales[start : start + len(rows)] = encoded.scales
            if shares is not None:
                shares[start : start + len(rows)] = encoded.shares
            decoded = coding.decode(encoded)
            if table.flat:  # neighbours share a byte; the filling is neither stored nor judged
                left = table.size - start * table.width
                decoded.flat[left:] = 0
                packed = coding.pack(encoded.codes.reshape(-1, 2)).ravel()
                yield packed[: -(-left * coding.bits // 8)]
            else:
                yield coding.pack(encoded.codes)
            tally.add(rows, decoded)
            advance(len(rows))
