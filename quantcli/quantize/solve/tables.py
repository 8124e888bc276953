"""Choosing a table's coding, and encoding it."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.numerics.arithmetic import sqnr_db
from quantcli.quantize.embedding import codecs
from quantcli.quantize.embedding.coding import Coding
from quantcli.quantize.embedding.head import needs_float
from quantcli.quantize.embedding.record import HeadForm, HeadRecord, TableRecord
from quantcli.quantize.embedding.stored import encode_table, neighbour_recall, scale_spread
from quantcli.quantize.embedding.survey import survey
from quantcli.quantize.plan.plan import TablePlan
from quantcli.system.errors import ModelError


@dataclass(frozen=True, eq=False)
class SolvedTable:
    coding: Coding
    peak: float
    parts: dict[str, ir.TensorProtocol]
    record: TableRecord


def solve_table(planned: TablePlan) -> SolvedTable:
    """It needs no statistics of activations."""
    table, surveyed = planned.table, survey(planned.table, planned.settings)
    with np.errstate(over="ignore", invalid="ignore"):
        coding = codecs.choose(planned.settings.codec, surveyed)
        parts, tally = encode_table(table, coding)
    if not math.isfinite(tally.noise):
        raise ModelError(
            f"Table {table.name!r} reaches {surveyed.peak:.3g}, and overflows when decoded. "
            "Set `threshold`, or list the table under `exclude`."
        )
    heads = []
    for head in table.tied:
        name, reason = head.node.name or "", needs_float(table, coding, head)
        form: HeadForm = "static_integer" if name in planned.static_heads else "integer"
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
        codec=coding.codec,
        bits=coding.bits,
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
        neighbour_recall=neighbour_recall(table, coding, planned.settings.seed),
    )
    return SolvedTable(coding, surveyed.peak, parts, record)
