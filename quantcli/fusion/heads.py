"""The queries, keys and values of an attention, traced back to the layers that make them."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantcli.fusion import weights
from quantcli.fusion.matching import made_by, permutation, scalar
from quantcli.fusion.steps import per_channel, read_step
from quantcli.fusion.weights import foldable
from quantcli.graph.edit import attribute, sole_consumer
from quantcli.graph.symbols import dimensions, integers, rank, same_dimensions
from quantcli.numerics.arrays import Array

HEADS_FIRST, KEYS_LAST = [0, 2, 1, 3], [0, 2, 3, 1]
_PARTS_FIRST, _LAST_TWO_SWAPPED = [2, 0, 3, 1, 4], [0, 1, 3, 2]


@dataclass(frozen=True)
class Heads:
    """`source`, [batch, steps, count * size], cut into heads and multiplied by `scale`."""

    source: ir.Value
    count: int
    size: int
    nodes: list[ir.Node]
    scale: float = 1.0
    third: int | None = None
    """Which third of `source` this is, where queries, keys and values lie side by side."""


@dataclass(frozen=True)
class Projection:
    """`source @ weight + bias`."""

    source: ir.Value
    weight: ir.Value
    bias: Array


def unscaled(value: ir.Value | None) -> tuple[ir.Value | None, float, list[ir.Node]]:
    """What `value` is a scalar multiple of."""
    node = made_by(value, "Mul", "Div")
    step = read_step(node)
    if node is None or step is None or step.scale.size != 1 or step.scale.ndim > 1:
        return value, 1.0, []
    return step.source, step.scale.item(), [node]


def read_heads(value: ir.Value | None, order: list[int]) -> Heads | None:
    """`value` as [batch, steps, count, size] with its axes in this order."""
    value, scale, nodes = unscaled(value)
    transpose = made_by(value, "Transpose")
    if transpose is None:
        heads = _read_third(value) if order == HEADS_FIRST else None
    else:
        nodes, found = [*nodes, transpose], permutation(transpose)
        if (order, found) == (KEYS_LAST, _LAST_TWO_SWAPPED):
            heads = _read_third(transpose.inputs[0])
        else:
            heads = _read_cut(transpose.inputs[0], []) if found == order else None
    return heads and replace(heads, scale=scale, nodes=[*heads.nodes, *nodes])


def _read_cut(value: ir.Value | None, parts: list[int]) -> Heads | None:
    """A Reshape from [batch, steps, width] to [batch, steps, *parts, count, size]."""
    reshape = made_by(value, "Reshape")
    source = None if reshape is None else reshape.inputs[0]
    whole, cut = dimensions(source) or [], dimensions(value) or []
    if reshape is None or source is None or len(whole) != 3 or len(cut) != 4 + len(parts):
        return None
    count, size = cut[-2:]
    if not (isinstance(count, int) and isinstance(size, int)) or cut[2:-2] != parts:
        return None
    kept = any(same_dimensions([whole[axis]], [cut[axis]]) for axis in (0, 1))
    fits = whole[2] == math.prod([*parts, count, size])
    return Heads(source, count, size, [reshape]) if kept and fits else None


def _read_third(value: ir.Value | None) -> Heads | None:
    """One of the three in [3, batch, count, steps, size], as timm and PaddleOCR write it."""
    third, nodes = _picked(value) or (None, [])
    transpose = made_by(nodes[0].inputs[0], "Transpose") if nodes else None
    if transpose is None or permutation(transpose) != _PARTS_FIRST:
        return None
    heads = _read_cut(transpose.inputs[0], [3])
    return heads and replace(heads, third=third, nodes=[*heads.nodes, transpose, *nodes])


def _picked(value: ir.Value | None) -> tuple[int, list[ir.Node]] | None:
    """The i and the nodes of x[i]: a Gather, or a Slice or Split and then a Squeeze."""
    if (gather := made_by(value, "Gather")) is not None:
        index = scalar(gather.inputs[1]) if rank(gather.inputs[1]) == 0 else None
        return None if index is None or attribute(gather, "axis", 0) else (int(index), [gather])
    squeeze = made_by(value, "Squeeze")
    piece = None if squeeze is None else squeeze.inputs[0]
    cut = made_by(piece, "Slice", "Split")
    if squeeze is None or piece is None or cut is None or integers(squeeze, 1, "axes") != [0]:
        return None
    if cut.op_type == "Split":
        even = len(cut.outputs) == 3 and integers(cut, 1, "split") in (None, [1, 1, 1])
        along_first = even and not attribute(cut, "axis", 0)
        return (cut.outputs.index(piece), [cut, squeeze]) if along_first else None
    starts = integers(cut, 1, "starts")
    return (starts[0], [cut, squeeze]) if starts and integers(cut, 3, "axes") == [0] else None


def shared_projections(parts: list[Heads]) -> list[Projection]:
    """The layers, three or one, that make all the parts from one input; or nothing."""
    found = []
    for part in parts if parts[0].third is None else parts[:1]:
        step = read_step(made_by(part.source, "Add"))
        product = part.source if step is None else step.source
        matmul = made_by(product, "MatMul")
        layer = None if matmul is None else foldable(matmul)
        if layer is None or (x := layer.node.inputs[0]) is None or rank(x) != 3:
            return []
        weight, width = layer.node.inputs[1], weights.channels(layer, output=True)
        assert weight is not None
        # Three weights are copied into one, which must not leave them in the file as well.
        owned = [part.source, product, *([weight] if part.third is None else [])]
        bias = per_channel(step.shift if step else np.zeros(()), width, 0, 3)
        if bias is None or any(len(v.uses()) > 1 for v in owned):
            return []
        if sole_consumer(part.source) is None or sole_consumer(product) is None:
            return []
        found.append(Projection(x, weight, bias))
    return found if len({projection.source for projection in found}) == 1 else []
