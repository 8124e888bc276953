"""Questions that many rules ask of a graph."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from quantcli.fusion.prepare import is_protected
from quantcli.fusion.rule import Declined, Edit
from quantcli.graph.edit import attribute, is_constant, is_op, sole_consumer
from quantcli.graph.symbols import dimensions, rank
from quantcli.numerics.arrays import Array

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The producer of `value`, if it is one of these operators."""
    node = None if value is None else value.producer()
    return node if node is not None and is_op(node, *op_types) and not is_protected(node) else None


def require_private(inner: Sequence[ir.Node], last: ir.Node) -> None:
    """Decline unless the results of `inner` are read only within the pattern that `last` ends."""
    members = {*inner, last}
    for node in inner:
        what = f"the result of {node.op_type}"
        for value in node.outputs:
            if value.is_graph_output():
                raise Declined(f"{what} is also a graph output")
            if any(reader.graph is not node.graph for reader in value.consumers()):
                raise Declined(f"{what} is read inside a subgraph")
            if not members.issuperset(value.consumers()):
                raise Declined(f"{what} has a second consumer")


def require_kernel(value: ir.Value, op_type: str) -> None:
    """Decline in the types for which the runtime lacks the fused operator."""
    if value.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        kind = "an unknown type" if value.dtype is None else value.dtype.numpy().name
        raise Declined(f"onnxruntime has no {op_type} kernel for {kind}")


def bypass(old: ir.Value, new: ir.Value | None) -> Edit | None:
    """The edit that reads `new` for `old`; None if both have names that callers rely on."""
    if new is None:
        return None
    if old.is_graph_output():
        renamable = new.producer() is not None and not new.is_graph_output()
        if not renamable or new.graph is not old.graph:
            return None
    return Edit(lambda rewriter: rewriter.bypass(old, new))


def followed_by(node: ir.Node, *op_types: str) -> ir.Node | None:
    """The only reader of `node`'s result, if it is one of these operators."""
    reader = sole_consumer(node.outputs[0])
    return reader if reader and is_op(reader, *op_types) and not is_protected(reader) else None


def either_order(node: ir.Node | None) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The two operands of a commutative node, both ways round."""
    if node is not None and len(node.inputs) == 2:
        first, second = node.inputs
        if first is not None and second is not None:
            yield first, second
            yield second, first


def permutation(node: ir.Node | None) -> list[int] | None:
    if node is None:
        return None
    if "perm" in node.attributes:
        return list(attribute(node, "perm"))
    count = rank(node.inputs[0])
    return None if count is None else list(reversed(range(count)))


def scalar(value: ir.Value | None, beside: ir.Value | None = None) -> float | None:
    """The number in a one-element constant that adds no axis when broadcast with `beside`."""
    if value is None or value.const_value is None or not is_constant(value):
        return None
    tensor = value.const_value
    if tensor.size != 1 or len(tensor.shape) > (1 if beside is None else rank(beside) or 0):
        return None
    return float(tensor.numpy().reshape(()))


def fits_within(array: Array, value: ir.Value | None) -> bool:
    """Whether broadcasting `array` against `value` is sure to leave the latter's shape."""
    dims = dimensions(value) or []
    pairs = zip(reversed(array.shape), reversed(dims), strict=False)
    return array.ndim <= len(dims) and all(size in (1, dim) for size, dim in pairs)


def is_representable(array: Array, dtype: np.dtype[np.floating]) -> bool:
    return bool(np.all(np.abs(array) <= np.finfo(dtype).max))


def require_float32(value: ir.Value, op_type: str) -> None:
    """onnxruntime's own fused operators run on the CPU in float32 alone."""
    if value.dtype != ir.DataType.FLOAT:
        raise Declined(f"onnxruntime has a {op_type} kernel only for float32")
