"""Following a constant through casts, transposes and masks to the nodes that really read it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import attribute, is_constant, is_op, subgraphs
from quantcli.numerics.arrays import Array
from quantcli.quantize.embedding.record import Kind
from quantcli.quantize.embedding.table import Reader

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_POOLS = ("ReduceSum", "ReduceMean", "ReduceMax", "ArgMax")
_BEFORE_POOL = (
    *("Mul", "Where", "Cast", "Identity", "Dropout"),
    *("Unsqueeze", "Squeeze", "Reshape", "Slice", "Gather"),
)
_COMPARED_VALUES = 1 << 20


def origin(value: ir.Value | None) -> ir.Value | None:
    """The initializer that `value` is a cast, transposed or masked view of."""
    while value is not None and value.const_value is None:
        node = value.producer()
        if node is None:
            return None
        if is_op(node, "Mul"):
            sides = [side for side in node.inputs if side is not None]
            variable = [side for side in sides if not is_constant(side)]
            if len(variable) == 2:
                return None
            value = variable[0] if variable else max(sides, key=_claim_to_be_table)
        elif is_op(node, "Cast", "Identity", "Transpose"):
            value = node.inputs[0]
        else:
            return None
    return value


def constant_sources(value: ir.Value, steps: int) -> list[ir.Value] | None:
    """The constants that alone determine `value`, at most `steps` nodes back; or None."""
    if is_constant(value):
        return [value]
    node = value.producer()
    if node is None or not steps or any(subgraphs(node)):
        return None
    found = [constant_sources(v, steps - 1) for v in node.inputs if v is not None]
    return None if None in found else list(dict.fromkeys(v for part in found for v in part or ()))


def _claim_to_be_table(value: ir.Value) -> tuple[int, int]:
    """Of two constant factors the table is the larger, or else the one with more variety."""
    assert value.const_value is not None
    return value.const_value.size, len(np.unique(value.const_value.numpy().flat[:4096]))


def readers(root: ir.Value) -> tuple[list[Reader], bool]:
    """The nodes at the ends of all views of `root`, and whether a view is a graph output."""
    assert root.const_value is not None
    found, exposed = [], False
    order = tuple(range(len(root.const_value.shape)))
    pending = [Reader(node, i, order, root.const_value.dtype) for node, i in root.uses()]
    for reader in pending:
        onward = _through(reader, root)
        if onward is None:
            found.append(reader)
            continue
        view = reader.node.outputs[0]
        pending += [replace(onward, node=node, index=i) for node, i in view.uses()]
        exposed |= view.is_graph_output()
    return found, exposed or root.is_graph_output()


def _through(reader: Reader, root: ir.Value) -> Reader | None:
    node = reader.node
    if is_op(node, "Identity"):
        return reader
    if is_op(node, "Cast") and attribute(node, "to") in FLOATS:
        return replace(reader, dtype=ir.DataType(attribute(node, "to")))
    if is_op(node, "Transpose"):
        perm = attribute(node, "perm", range(len(reader.order))[::-1])
        return replace(reader, order=tuple(reader.order[axis] for axis in perm))
    if is_op(node, "Mul") and origin(node.outputs[0]) is root:
        other = node.inputs[1 - reader.index]
        if other is not None and other.const_value is not None and other is not root:
            return replace(reader, masks=(*reader.masks, (other.const_value, reader.order)))
    return None


def gathered_axis(lookup: Reader) -> int:
    return lookup.order[int(attribute(lookup.node, "axis", 0))]


def row_factors(reader: Reader, shape: tuple[int, ...], axis: int) -> Array | None:
    """The product of the reader's masks for each row; None if one does more than scale rows."""
    factors = np.ones(shape[axis], np.float32)
    for tensor, order in reader.masks:
        dims = (1,) * (len(order) - len(tensor.shape)) + tuple(tensor.shape.numpy())
        if len(dims) > len(order) or any(
            d not in (1, shape[a]) for d, a in zip(dims, order, strict=True)
        ):
            return None
        mask = np.moveaxis(tensor.numpy().reshape(dims), order.index(axis), 0)
        across = tuple(range(1, mask.ndim))
        if not np.array_equal(lowest := mask.min(across), mask.max(across)):
            return None
        factors *= lowest.astype(np.float32)
    return factors


def kind_of(lookup: Reader, flat: bool) -> Kind:
    """Which of Paddle's embedding operators this lookup amounts to."""
    if flat:
        return "pyramid_hash"
    pooled = _only_pooled(lookup.node.outputs[0], steps=6)
    return "fused_embedding_seq_pool" if pooled else "lookup_table"


def _only_pooled(value: ir.Value, steps: int) -> bool:
    consumers = [node for node in value.consumers() if not is_op(node, "Shape", "Size")]
    if value.is_graph_output() or not consumers or not steps:
        return False
    return all(
        is_op(node, *_POOLS)
        or (is_op(node, *_BEFORE_POOL) and _only_pooled(node.outputs[0], steps - 1))
        for node in consumers
    )


def is_product(reader: Reader) -> bool:
    """Whether the reader multiplies by the table as a matrix."""
    return is_op(reader.node, "MatMul", "Gemm") and reader.index < 2 and len(reader.order) == 2


def tied_copies(model: ir.Model, root: ir.Value) -> Iterator[tuple[ir.Value, list[Reader]]]:
    """Other constants that hold the same matrix and feed only heads, as exporters leave them."""
    assert root.const_value is not None
    if len(root.const_value.shape) != 2:
        return
    for value in (v for graph in model.graphs() for v in graph.initializers.values()):
        if value is root or value.const_value is None or value.is_graph_input():
            continue
        if sorted(value.const_value.shape.numpy()) != sorted(root.const_value.shape.numpy()):
            continue
        found, exposed = readers(value)
        if exposed or not found or not all(is_product(r) and not r.masks for r in found):
            continue
        if _equal(root.const_value.numpy(), value.const_value.numpy()):
            yield value, found
        elif _equal(root.const_value.numpy(), value.const_value.numpy().T):
            yield value, [replace(r, order=(1 - r.order[0], 1 - r.order[1])) for r in found]


def _equal(first: Array, second: Array) -> bool:
    count = max(1, _COMPARED_VALUES // max(first.shape[1], 1))
    return first.shape == second.shape and all(
        np.array_equal(first[start : start + count], second[start : start + count])
        for start in range(0, len(first), count)
    )
