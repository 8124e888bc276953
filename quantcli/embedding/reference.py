"""The float model in a form that onnxruntime can run without a copy of its tables."""

import numpy as np
import onnx_ir as ir

from quantcli.config.schema import Config
from quantcli.embedding.finder import find_tables
from quantcli.embedding.table import Reader, Table
from quantcli.embedding.writer import Writer
from quantcli.graph.edit import Editor, remove_unused


def with_lookups_first(model: ir.Model, config: Config) -> ir.Model | None:
    """An equal copy that casts and masks rows after their lookup; None if no table needs it.

    The runtime maps a table that is only looked up, but computes any other view of it whole.
    """
    model = model.clone()
    tables = [table for table in find_tables(model, config)[0] if _has_movable(table)]
    if not tables:
        return None
    editor = Editor(model)
    for table in tables:
        raw = editor.constant(table.tensor, table.name)
        for lookup, own_mask in zip(table.lookups, table.lookup_masks, strict=True):
            if not _is_movable(table, lookup):
                continue
            write, ids = Writer(editor, lookup.node), lookup.node.inputs[1]
            rows = write.cast(write.op("Gather", raw, ids), table.tensor.dtype, lookup.dtype)
            if (mask := table.mask if own_mask is None else own_mask) is not None:
                factors = np.expand_dims(mask, tuple(range(1, len(table.shape))))
                picked = write.op("Gather", factors.astype(lookup.dtype.numpy()), ids)
                rows = write.op("Mul", rows, picked)
            write.replace_anchor(rows)
    remove_unused(model)
    return model


def _has_movable(table: Table) -> bool:
    return any(_is_movable(table, lookup) for lookup in table.lookups)


def _is_movable(table: Table, lookup: Reader) -> bool:
    as_stored = table.axis == 0 and list(lookup.order) == sorted(lookup.order)
    return as_stored and (bool(lookup.masks) or lookup.dtype != table.tensor.dtype)
