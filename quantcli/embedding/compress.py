"""Compress every table of a model: find, survey, choose a coding, encode, rewrite the readers."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantcli.config.schema import Config
from quantcli.core.arithmetic import Grid, sqnr_db
from quantcli.core.errors import ModelError
from quantcli.embedding import codecs, quality
from quantcli.embedding.decoder import decode_lookup
from quantcli.embedding.finder import find_tables
from quantcli.embedding.head import rewrite_head
from quantcli.embedding.record import EmbeddingRecord, HeadRecord, TableRecord
from quantcli.embedding.stored import Stored, store_table, tensor_of
from quantcli.embedding.survey import survey
from quantcli.embedding.table import Table
from quantcli.embedding.verify import check_decoder
from quantcli.embedding.writer import MIN_OPSET, Writer
from quantcli.graph.edit import Editor, opset, remove_unused
from quantcli.graph.opset import raise_opset


def compress_tables(
    model: ir.Model, config: Config, *, head_grids: Mapping[str, Grid] | None = None
) -> tuple[ir.Model, EmbeddingRecord]:
    """The model with its tables as codes. `model` itself may be edited.

    A tied head whose name is in `head_grids` takes its input's range from that grid.
    """
    tables, skipped = find_tables(model, config)
    if tables and opset(model) < MIN_OPSET:
        model = raise_opset(model, MIN_OPSET)
        tables, skipped = find_tables(model, config)
    editor = Editor(model)
    records = tuple(_compress(editor, table, head_grids or {}) for table in tables)
    if tables:
        remove_unused(model)
    return model, EmbeddingRecord(tables=records, skipped=tuple(skipped))


def _compress(editor: Editor, table: Table, head_grids: Mapping[str, Grid]) -> TableRecord:
    surveyed = survey(table)
    with np.errstate(over="ignore", invalid="ignore"):
        coding = codecs.choose(table.settings.codec, surveyed)
        stored, tally = store_table(editor, table, coding, surveyed.peak)
    if not math.isfinite(tally.noise):
        raise ModelError(
            f"Table {table.name!r} reaches {surveyed.peak:.3g}, and overflows when decoded. "
            "Set `threshold`, or list the table under `exclude`."
        )
    for lookup, mask in zip(table.lookups, table.lookup_masks, strict=True):
        write = Writer(editor, lookup.node)
        decoded = decode_lookup(write, stored, lookup, mask)
        check_decoder(editor.model, stored, lookup, mask, decoded)
        write.replace_anchor(decoded)
    heads = tuple(
        rewrite_head(Writer(editor, head.node), stored, head, head_grids.get(head.node.name or ""))
        for head in table.tied
    )
    return _record(stored, tally, heads)


def _record(stored: Stored, tally: quality.Tally, heads: tuple[HeadRecord, ...]) -> TableRecord:
    table, coding = stored.table, stored.coding
    scales = None if stored.scales is None else tensor_of(stored.scales).numpy()
    return TableRecord(
        name=table.name,
        kind=table.kind,
        shape=table.shape,
        dtype=table.tensor.dtype.numpy().name,
        lookups=tuple(lookup.node.name or "" for lookup in table.lookups),
        heads=heads,
        codec=coding.codec,
        bits=coding.bits,
        block_size=None if scales is None else coding.block,
        standardised=coding.centre is not None,
        threshold=coding.threshold,
        clipped=tally.clipped / table.size,
        scales=quality.scale_spread(coding, scales),
        bytes_before=table.stored_bytes,
        bytes_after=stored.stored_bytes,
        bits_per_weight=8 * stored.stored_bytes / table.size,
        sqnr_db=sqnr_db(tally.signal, tally.noise),
        worst_row=tally.worst_row * (table.width if table.flat else 1),
        worst_row_cosine=tally.worst_cosine,
        neighbour_recall=quality.neighbour_recall(table, coding),
    )
