"""The standard operators that look codes up and decode only what was looked up."""

import math

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import opset
from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding.coding import FLOAT16_MAX
from quantcli.quantize.embedding.packed import packed_rows
from quantcli.quantize.embedding.stored import Stored, tensor_of
from quantcli.quantize.embedding.table import Reader
from quantcli.quantize.embedding.writer import Writer, floats, ints

_FLOAT = ir.DataType.FLOAT
_RESHAPES_TO_EMPTY = 14  # the opset that added `allowzero`
Shape = tuple[int, ...]


def decode_lookup(write: Writer, stored: Stored, lookup: Reader, mask: Array | None) -> ir.Value:
    """What the Gather `lookup` gives, computed from the codes."""
    table, ids = stored.table, lookup.node.inputs[1]
    assert ids is not None
    values = (_pool_values if table.flat else decode_rows)(write, stored, ids)
    if mask is not None:
        factors = mask if table.flat else mask[:, None]
        values = write.op("Mul", values, write.op("Gather", factors, ids))
    row_axes = [axis for axis in range(len(table.shape)) if axis != table.axis]
    row_shape = tuple(table.shape[axis] for axis in row_axes)
    values = _reshape(write, values, ids, () if table.flat else (table.width,), row_shape)
    if list(lookup.order) != [table.axis, *row_axes]:
        values = write.op("Transpose", values, perm=_output_order(lookup, ids, row_axes))
    return narrowed(write, stored, values, lookup.dtype)


def narrowed(write: Writer, stored: Stored, values: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Decoded values in the reader's type, where rounding error must not make them infinite."""
    if dtype == ir.DataType.FLOAT16 and stored.peak > FLOAT16_MAX / 2:
        values = write.op("Clip", values, floats(-FLOAT16_MAX), floats(FLOAT16_MAX))
    return write.cast(values, _FLOAT, dtype)


def decode_rows(write: Writer, stored: Stored, ids: ir.Value | None) -> ir.Value:
    """Float32 rows [*ids, width]; the whole table if `ids` is None."""

    if stored.coding.is_packed:
        every = ints(range(stored.table.height))
        return packed_rows(write, stored, ids or write.editor.constant(every, "rows"))

    def picked(part: ir.Value) -> ir.Value:
        if len(tensor_of(part).shape) > 1:
            rows = part if ids is None else write.op("Gather", part, ids)
        else:
            rows = write.along("Unsqueeze", part if ids is None else _look_up(write, part, ids), -1)
        return write.cast(rows, tensor_of(part).dtype, _FLOAT)

    # onnxruntime starts with the branch that is written last, so a bad id gets Gather's own error.
    common = stored.shares and write.op("Mul", picked(stored.shares), stored.centre)
    scales = stored.scales and picked(stored.scales)
    values, dtype = row_levels(write, stored, ids)
    values = write.cast(values, dtype, _FLOAT)
    if scales is not None:
        values = write.op("Mul", values, scales)
    values = trimmed(write, stored, values, ids)
    if stored.gain is not None:
        values = write.op("Mul", values, stored.gain)
    return values if common is None else write.op("Add", values, common)


def row_levels(write: Writer, stored: Stored, ids: ir.Value | None) -> tuple[ir.Value, ir.DataType]:
    """The unscaled levels of the rows, in the coding's layout, and their type."""
    # This Gather has the table's own height, so an id out of range fails as it did before.
    codes = stored.codes if ids is None else write.op("Gather", stored.codes, ids)
    if stored.levels is None:
        return codes, ir.DataType.INT8
    codes, levels = write.op("Cast", codes, to=int(ir.DataType.INT32)), tensor_of(stored.levels)
    if stored.coding.bits == 8:
        return _look_up(write, stored.levels, codes), levels.dtype
    # Each half of a byte has a list of its own, since several runtimes have no sound BitShift.
    lists = (np.resize(levels.numpy(), 16)[half] for half in np.divmod(np.arange(256), 16)[::-1])
    halves = [_look_up(write, write.editor.constant(x, "levels"), codes) for x in lists]
    values, layout = write.op("Concat", *halves, axis=-1), stored.coding.layout
    return _reshape(write, values, ids, (math.prod(layout),), layout), levels.dtype


def trimmed(write: Writer, stored: Stored, values: ir.Value, ids: ir.Value | None) -> ir.Value:
    """Rows in the coding's layout as plain rows, without what filled up their last block."""
    layout, width = stored.coding.layout, stored.coding.width
    values = _reshape(write, values, ids, layout, (math.prod(layout),))
    if math.prod(layout) == width:
        return values
    return write.op("Slice", values, ints([0]), ints([width]), ints([-1]))


def _look_up(write: Writer, levels: ir.Value, codes: ir.Value) -> ir.Value:
    """levels[codes]. GatherElements is several times quicker than Gather, but wants a list."""
    if opset(write.editor.model) < _RESHAPES_TO_EMPTY:
        return write.op("Gather", levels, codes)
    values = write.op("GatherElements", levels, write.op("Reshape", codes, ints([-1])))
    return write.op("Reshape", values, write.op("Shape", codes), allowzero=1)


def _pool_values(write: Writer, stored: Stored, ids: ir.Value) -> ir.Value:
    """Single values [*ids] of a flat table, each under the scale of its block."""
    ids = write.op("Cast", ids, to=int(ir.DataType.INT64))
    position = write.op("Mod", ids, ints(stored.table.size))  # negative ids count from the end
    if stored.coding.bits == 8:
        values, dtype = row_levels(write, stored, ids)
    else:
        assert stored.levels is not None
        values = _look_up(write, stored.levels, _pool_nibbles(write, stored, ids, position))
        dtype = tensor_of(stored.levels).dtype
    values = write.cast(values, dtype, _FLOAT)
    if stored.scales is not None:
        block = write.op("Div", position, ints(stored.table.width))
        scales = _look_up(write, stored.scales, block)
        values = write.op("Mul", values, write.cast(scales, tensor_of(stored.scales).dtype, _FLOAT))
    return values if stored.gain is None else write.op("Mul", values, stored.gain)


def _pool_nibbles(write: Writer, stored: Stored, ids: ir.Value, position: ir.Value) -> ir.Value:
    size = stored.table.size
    bounds = write.op("Less", ids, ints(size)), write.op("Greater", ids, ints(-size - 1))
    # An id out of range is passed on unchanged, for the Gather to refuse.
    index = write.op("Where", write.op("And", *bounds), write.op("Div", position, ints(2)), ids)
    byte = write.op("Cast", write.op("Gather", stored.codes, index), to=int(ir.DataType.INT64))
    odd = write.op("Cast", write.op("Mod", position, ints(2)), to=int(ir.DataType.BOOL))
    return write.op("Where", odd, write.op("Div", byte, ints(16)), write.op("Mod", byte, ints(16)))


def _reshape(write: Writer, x: ir.Value, ids: ir.Value | None, old: Shape, new: Shape) -> ir.Value:
    """From [*ids, *old] to [*ids, *new]. A 0 in Reshape's operand keeps that dimension."""
    if old == new:
        return x
    if ids is None:
        return write.op("Reshape", x, ints([0, *new]))
    # Nothing enforces the shapes that a loop body declares, and a Gather never minded them.
    if ids.shape is not None and ids.graph is write.editor.model.graph:
        return write.op("Reshape", x, ints([0] * len(ids.shape) + list(new)))
    return write.op("Reshape", x, write.op("Concat", write.op("Shape", ids), ints(new), axis=0))


def _output_order(lookup: Reader, ids: ir.Value, row_axes: list[int]) -> list[int]:
    """The permutation from [*ids, *row] to Gather's result, which has the ids at its axis."""
    assert ids.shape is not None
    rank = len(ids.shape)
    order = [[rank + row_axes.index(a)] if a in row_axes else range(rank) for a in lookup.order]
    return [axis for axes in order for axis in axes]
