"""Choosing a table's coding, and encoding it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantcli.numerics.arithmetic import sqnr_db
from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding import codecs
from quantcli.quantize.embedding.coding import Coding
from quantcli.quantize.embedding.head import needs_float
from quantcli.quantize.embedding.record import HeadForm, HeadRecord, TableRecord
from quantcli.quantize.embedding.split import encode_split
from quantcli.quantize.embedding.stored import encode_table, neighbour_recall, scale_spread
from quantcli.quantize.embedding.survey import survey
from quantcli.quantize.plan.plan import TablePlan
from quantcli.quantize.solve.split import Head, split_table
from quantcli.system.errors import ModelError


@dataclass(frozen=True, eq=False)
class SolvedTable:
    coding: Coding
    peak: float
    parts: dict[str, ir.TensorProtocol]
    record: TableRecord
    # What the rows with these ids decode to.
    decoded: Callable[[Array], Array]


def solve_table(planned: TablePlan, head: Head | None = None) -> SolvedTable:
    """With a `head`, the table is split. Otherwise it needs no statistics of activations."""
    table, surveyed = planned.table, survey(planned.table, planned.settings)

    def decoded(ids: Array) -> Array:
        return coding.decode(halves.encoded(ids) if halves else coding.encode(table.rows(ids)))

    with np.errstate(over="ignore", invalid="ignore"):
        if table.packed_block:
            in_blocks = codecs.choose("block", replace(surveyed, block_size=table.packed_block))
            coding = replace(in_blocks, is_packed=True)
        else:
            coding = codecs.choose("row" if head else planned.settings.codec, surveyed)
        halves = split_table(table, coding, head) if head else None
        parts, tally = (
            encode_split(table, coding, halves) if halves else encode_table(table, coding)
        )
    if not math.isfinite(tally.noise):
        raise ModelError(
            f"Table {table.name!r} reaches {surveyed.peak:.3g}, and overflows when decoded. "
            "Set `threshold`, or list the table under `exclude`."
        )
    heads = []
    for reader in table.tied:
        name, reason = reader.node.name or "", needs_float(table, coding, reader)
        form: HeadForm = "static_integer" if name in planned.static_heads else "integer"
        form = "packed" if coding.is_packed else form
        heads.append(HeadRecord(name=name, form="float" if reason else form, reason=reason))
    scales = parts["scales"].numpy() if "scales" in parts else None
    stored_bytes = sum(part.nbytes for part in parts.values())
    record = TableRecord(
        name=table.name,
        kind=table.kind,
        shape=table.shape,
        dtype=table.tensor.dtype.numpy().name,
        lookups=tuple(lookup.node.name or "" for lookup in table.lookups),
        heads=tuple(heads),
        codec="split" if halves else coding.codec,
        bits=5 if halves else coding.bits,
        wide_rows=len(halves.common) if halves else None,
        block_size=None if scales is None else coding.block,
        standardised=coding.centre is not None,
        threshold=coding.threshold,
        clipped=tally.clipped / table.size,
        scales=scale_spread(coding, scales),
        bytes_before=table.stored_bytes,
        bytes_after=stored_bytes,
        bits_per_weight=8 * stored_bytes / table.size,
        sqnr_db=sqnr_db(tally.signal, tally.noise),
        worst_row=tally.worst_row * (table.width if table.flat else 1),
        worst_row_cosine=tally.worst_cosine,
        neighbour_recall=neighbour_recall(table, decoded, planned.settings.seed),
    )
    return SolvedTable(coding, surveyed.peak, parts, record, decoded)
