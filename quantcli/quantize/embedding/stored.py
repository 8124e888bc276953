"""Encoding a table, a chunk at a time, and measuring how far its decoded form is from it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.graph import storage
from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding.coding import Coding
from quantcli.quantize.embedding.record import ScalesRecord
from quantcli.quantize.embedding.survey import sample_ids
from quantcli.quantize.embedding.table import Table
from quantcli.system.progress import step

_NEIGHBOURS, _QUERIES, _SEARCHED_ROWS, _SEARCHED_VALUES = 10, 128, 4096, 1 << 21
_MEDIAN_OF = 1 << 20


@dataclass
class Tally:
    threshold: float | None
    rows: int = 0
    signal: float = 0.0
    noise: float = 0.0
    clipped: int = 0
    worst_row: int = 0
    worst_cosine: float = 1.0

    def add(self, original: Array, decoded: Array) -> None:
        want, got = original.astype(np.float64), decoded.astype(np.float64)
        ww, wg, gg = np.vecdot(want, want), np.vecdot(want, got), np.vecdot(got, got)
        got -= want
        self.signal += float(ww.sum())
        self.noise += float(np.vecdot(got, got).sum())
        if self.threshold is not None:
            self.clipped += int(np.count_nonzero(np.abs(original) > self.threshold))
        lengths = np.sqrt(ww * gg)
        cosines = np.divide(wg, lengths, out=(ww == gg).astype(np.float64), where=lengths > 0)
        if cosines.min() < self.worst_cosine:
            self.worst_row = self.rows + int(cosines.argmin())
            self.worst_cosine = float(cosines.min())
        self.rows += len(original)


def scale_spread(coding: Coding, scales: Array | None) -> ScalesRecord | None:
    """The steps in use; None for a codec that has only a dictionary, or a table of zeros."""
    steps = coding.gain if scales is None else scales
    if steps is None or not steps.any():
        return None
    used = np.abs(steps[steps != 0])
    median = np.median(used[:: 1 + len(used) // _MEDIAN_OF].astype(np.float64))
    low, high = float(used.min()), float(used.max())
    return ScalesRecord(count=steps.size, min=low, median=float(median), max=high)


def neighbour_recall(table: Table, decoded: Callable[[Array], Array], seed: int) -> float | None:
    """The share of sampled rows' nearest neighbours that are still their nearest once decoded."""
    ids = sample_ids(table, min(_SEARCHED_ROWS * table.width, _SEARCHED_VALUES), seed)
    ids = ids[table.rows(ids).any(axis=1)]
    if table.flat or len(ids) <= 2 * _NEIGHBOURS:
        return None
    before, after = _similarities(table.rows(ids)), _similarities(decoded(ids))
    found = np.argpartition(after, -_NEIGHBOURS, axis=1)[:, -_NEIGHBOURS:]
    # Judged by similarity and not by index, so that swapping two equal rows is no loss.
    needed = np.partition(before, -_NEIGHBOURS, axis=1)[:, -_NEIGHBOURS, None]
    return float(np.mean(np.take_along_axis(before, found, axis=1) >= needed))


def _similarities(rows: Array) -> Array:
    wide = rows.astype(np.float64)
    unit = wide / np.maximum(np.sqrt(np.vecdot(wide, wide)), np.finfo(np.float64).tiny)[:, None]
    queries = np.arange(0, len(rows), max(1, len(rows) // _QUERIES))
    cosines: Array = unit[queries] @ unit.T
    cosines[np.arange(len(queries)), queries] = -np.inf
    return cosines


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
        ir.DataType.INT8 if coding.bits == 8 and not coding.is_packed else ir.DataType.UINT8,
        _codes_shape(table, coding),
    )
    if codes.nbytes < storage.STORED_FROM_BYTES:
        codes = storage.in_memory(codes)
    if scales is not None and not coding.is_packed:
        scales = scales.reshape([-1] if coding.blocks == 1 else [-1, coding.blocks, 1])
    parts = {"levels": coding.stored_levels(), "scales": scales, "gain": coding.gain}
    parts |= {"shares": shares, "centre": coding.centre}
    tensors = {name: ir.Tensor(np.asarray(x)) for name, x in parts.items() if x is not None}
    return {**tensors, "codes": codes}, tally


def _codes_shape(table: Table, coding: Coding) -> tuple[int, ...]:
    if table.flat:
        return (-(-table.size * coding.bits // 8),)
    if coding.is_packed:
        return table.height, coding.blocks, coding.block * coding.bits // 8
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
