"""Sizes as numbers or symbols, and the small integer tensors that graphs compute from them."""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import attribute, constant, is_constant, is_op, operand
from quantcli.numerics.arrays import Array

Dim = int | str | None

# Exporters write these for "any size", so two of them say nothing about being equal.
_PLACEHOLDER = re.compile(r"\W*|-\d+|none|null|unk|unknown|dyn|dynamic", re.IGNORECASE)
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)
_LONGEST_SHAPE = 16
_DEEPEST_EXPRESSION = 10
_ARITHMETIC = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
}
_SAME_ELEMENTS = ("Identity", "Reshape", "Squeeze", "Unsqueeze")
SHAPE_OPS = ("Shape", "Gather", "Slice", "Concat", "Cast", "Equal", "Where", *_ARITHMETIC)
SHAPE_OPS += _SAME_ELEMENTS


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def dimensions(value: ir.Value | None) -> list[Dim] | None:
    """Each axis as a size, a symbol or None; or None where even the rank is unknown."""
    if value is None or value.shape is None:
        return None
    return [
        (dim if dim >= 0 else None) if isinstance(dim, int) else _symbol(dim.value)
        for dim in value.shape
    ]


@lru_cache(maxsize=4096)
def _symbol(name: str | None) -> str | None:
    return None if _PLACEHOLDER.fullmatch(name or "") else name


def same_dimensions(first: Sequence[Dim] | None, second: Sequence[Dim] | None) -> bool:
    """Whether two shapes are sure to be equal."""
    return first is not None and first == second and None not in first


def integers(node: ir.Node, index: int, name: str) -> list[int] | None:
    """A list that older opsets give as an attribute and newer ones as a constant input."""
    if name in node.attributes:
        return list(attribute(node, name))
    content = constant(operand(node, index))
    return None if content is None else [int(item) for item in content.ravel()]


def elements(value: ir.Value | None, depth: int = _DEEPEST_EXPRESSION) -> list[Dim] | None:
    """The content of a short integer vector or scalar, as far as shapes alone decide it."""
    if value is None or depth == 0 or value.dtype not in (*_INDEX_TYPES, ir.DataType.BOOL):
        return None
    dims = dimensions(value)
    length = None if dims is None or len(dims) > 1 else dims[0] if dims else 1
    if not isinstance(length, int) or length > _LONGEST_SHAPE:
        return None
    if is_constant(value) and value.const_value is not None:
        return [int(item) for item in value.const_value.numpy().ravel()]
    node = value.producer()
    found = None
    if node is not None and is_op(node, *SHAPE_OPS):
        found = _computed(node, lambda index: elements(operand(node, index), depth - 1))
    return found if found is not None and len(found) == length else [None] * length


def fixed_content(value: ir.Value) -> Array | None:
    """The same as an array, where no element depends on the input."""
    items = elements(value)
    if items is None or value.dtype is None or not all(isinstance(item, int) for item in items):
        return None
    return np.array(items, value.dtype.numpy()).reshape([len(items)] * (rank(value) or 0))


def _computed(node: ir.Node, read: Callable[[int], list[Dim] | None]) -> list[Dim] | None:
    if node.op_type == "Shape":
        dims = dimensions(node.inputs[0])
        return dims and dims[attribute(node, "start", 0) : attribute(node, "end")]
    if (first := read(0)) is None:
        return None
    if node.op_type in _SAME_ELEMENTS:
        return first
    if node.op_type == "Cast":
        fits = all(abs(item) < 2**31 for item in first if isinstance(item, int))
        return first if fits and attribute(node, "to") in _INDEX_TYPES else None
    if node.op_type == "Slice":
        starts, ends = integers(node, 1, "starts"), integers(node, 2, "ends")
        forward = operand(node, 4) is None or integers(node, 4, "steps") == [1]
        return first[starts[0] : ends[0]] if starts and ends and forward else None
    rest = [part for index in range(1, len(node.inputs)) if (part := read(index)) is not None]
    if len(rest) != len(node.inputs) - 1:
        return None
    if node.op_type == "Concat":
        return [item for part in (first, *rest) for item in part]
    if node.op_type == "Gather":
        valid = range(-len(first), len(first))
        return [first[i] if isinstance(i, int) and i in valid else None for i in rest[0]]
    length = max(map(len, (first, *rest)))
    columns = (part * length if len(part) == 1 else part for part in (first, *rest))
    return [_element(node.op_type, *items) for items in zip(*columns, strict=False)]


def _element(op_type: str, first: Dim, second: Dim, third: Dim = None) -> Dim:
    if op_type == "Where":
        return None if first is None else second if first else third
    if isinstance(first, int) and isinstance(second, int):
        if op_type == "Div" and (first < 0 or second <= 0):
            return None  # ONNX rounds towards zero
        result = int(first == second) if op_type == "Equal" else _ARITHMETIC[op_type](first, second)
        return result if abs(result) < 2**31 else None
    if op_type == "Equal" and isinstance(first, str) and isinstance(second, int) and second < 0:
        return 0  # a size is never negative
    return None


def reshaped(node: ir.Node) -> list[Dim] | None:
    source, target = dimensions(node.inputs[0]), elements(operand(node, 1))
    if target is None:
        return None
    copies = not attribute(node, "allowzero", 0)
    dims = [
        (source[axis] if source and axis < len(source) else None) if copies and dim == 0 else dim
        for axis, dim in enumerate(target)
    ]
    if -1 in dims:
        axis = dims.index(-1)
        dims[axis] = _quotient(source or [None], dims[:axis] + dims[axis + 1 :])
    return [None if isinstance(dim, int) and dim < 0 else dim for dim in dims]


def _quotient(whole: Sequence[Dim], part: Sequence[Dim]) -> Dim:
    if None in whole or None in part:
        return None
    above, below = (math.prod(d for d in dims if isinstance(d, int)) for dims in (whole, part))
    symbols = Counter(dim for dim in whole if isinstance(dim, str))
    symbols.subtract(dim for dim in part if isinstance(dim, str))
    left = list(symbols.elements())
    if below <= 0 or above % below or min(symbols.values(), default=0) < 0:
        return None
    if not left:
        return above // below
    return left[0] if len(left) == 1 and above == below else None


def expanded(node: ir.Node) -> list[Dim] | None:
    source, target = dimensions(node.inputs[0]), elements(operand(node, 1))
    if source is None or target is None:
        return None
    pairs = zip_longest(reversed(source), reversed(target), fillvalue=1)
    return [b if a == 1 else a if b in (1, a) else None for a, b in pairs][::-1]


def counted(node: ir.Node) -> list[Dim] | None:
    """The shape of a Range that counts from zero up to a size."""
    start, limit, step = (elements(value) for value in node.inputs)
    return limit if start == [0] and step == [1] and limit and isinstance(limit[0], str) else None


def convolved(node: ir.Node) -> list[Dim] | None:
    """The axes of a Conv's input that it leaves the same size."""
    source, weight = dimensions(node.inputs[0]), dimensions(node.inputs[1])
    if source is None or weight is None or len(source) != len(weight):
        return None
    count = len(source) - 2
    pads = attribute(node, "pads", [0] * 2 * count)
    strides, dilations = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
    spans = zip(source[2:], weight[2:], strides, dilations, pads, pads[count:], strict=False)
    kept = [
        size if stride == 1 and isinstance(k, int) and (k - 1) * gap == before + after else None
        for size, k, stride, gap, before, after in spans
    ]
    return [None, None, *kept]
