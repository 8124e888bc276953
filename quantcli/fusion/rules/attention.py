"""softmax(scale * Q K' + mask) V over several heads, as one of onnxruntime's attention nodes."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.core.samples import Array
from quantcli.fusion.contrib import DOMAIN
from quantcli.fusion.layers import read_layer
from quantcli.fusion.matching import (
    either_order,
    followed_by,
    made_by,
    require_float32,
    require_private,
)
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Declined, Edit, Rule, Stage
from quantcli.fusion.rules.tidy import permutation
from quantcli.fusion.steps import per_channel, read_step
from quantcli.graph.edit import attribute, sole_consumer
from quantcli.graph.symbols import Dim, dimensions, rank, same_dimensions

_HEADS_FIRST, _KEYS_LAST = [0, 2, 1, 3], [0, 2, 3, 1]


@dataclass(frozen=True)
class _Heads:
    """`source`, [batch, steps, count * size], cut into heads and multiplied by `scale`."""

    source: ir.Value
    count: int
    size: int
    scale: float
    nodes: list[ir.Node]


@dataclass(frozen=True)
class _Projection:
    source: ir.Value
    weight: ir.TensorProtocol
    bias: Array


def _attention(softmax: ir.Node) -> Edit | None:
    mixing, scores = followed_by(softmax, "MatMul"), _read_scores(softmax)
    if mixing is None or scores is None or mixing.inputs[0] is not softmax.outputs[0]:
        return None
    product, scale, mask, nodes = scores
    query = _read_heads(product.inputs[0], _HEADS_FIRST)
    key = _read_heads(product.inputs[1], _KEYS_LAST)
    value = _read_heads(mixing.inputs[1], _HEADS_FIRST)
    back = followed_by(mixing, "Transpose")
    if not (query and key and value and back) or permutation(back) != _HEADS_FIRST:
        raise Declined("the heads are not split and joined by a Reshape and a Transpose each")
    if attribute(softmax, "axis", _default_axis(softmax)) not in (-1, 3):
        raise Declined("the Softmax does not run over the keys")
    scale *= query.scale * key.scale
    if {(h.count, h.size) for h in (key, value)} != {(query.count, query.size)}:
        raise Declined("queries, keys and values differ in the number or size of their heads")
    if value.scale != 1 or scale == 0:
        raise Declined("the values are scaled, or the scores are scaled by zero")
    if mask is not None and not 2 <= (rank(mask) or 0) <= 4:
        raise Declined("the mask does not have two to four axes")
    require_private([*query.nodes, *key.nodes, *value.nodes, *nodes, softmax, mixing], back)
    require_float32(softmax.outputs[0], "Attention")
    projections = _shared_projections([query, key, value])
    return Edit(
        lambda rewriter: _write(
            rewriter, softmax, back, [query, key, value], projections, scale, mask
        )
    )


def _default_axis(softmax: ir.Node) -> int:
    graph = softmax.graph
    return -1 if graph is not None and graph.opset_imports.get("", 0) >= 13 else 1


def _unscaled(value: ir.Value | None) -> tuple[ir.Value | None, float, list[ir.Node]]:
    """What `value` is a scalar multiple of."""
    node = made_by(value, "Mul", "Div")
    step = read_step(node)
    if node is None or step is None or step.scale.size != 1 or step.scale.ndim > 1:
        return value, 1.0, []
    return step.source, step.scale.item(), [node]


def _read_scores(softmax: ir.Node) -> tuple[ir.Node, float, ir.Value | None, list[ir.Node]] | None:
    add = made_by(softmax.inputs[0], "Add")
    for scores, mask in either_order(add) if add else [(softmax.inputs[0], None)]:
        source, scale, nodes = _unscaled(scores)
        product = made_by(source, "MatMul")
        if product is not None and rank(source) == 4 and read_layer(product) is None:
            return product, scale, mask, [product, *nodes, *([add] if add else [])]
    return None


def _read_heads(value: ir.Value | None, order: list[int]) -> _Heads | None:
    value, scale, nodes = _unscaled(value)
    transpose = made_by(value, "Transpose")
    reshape = None if transpose is None else made_by(transpose.inputs[0], "Reshape")
    if transpose is None or reshape is None or permutation(transpose) != order:
        return None
    source = reshape.inputs[0]
    whole, cut = dimensions(source) or [], dimensions(reshape.outputs[0]) or []
    if source is None or len(whole) != 3 or len(cut) != 4:
        return None
    count, size = cut[2:]
    if not (isinstance(count, int) and isinstance(size, int)) or whole[2] != count * size:
        return None
    if not any(same_dimensions([whole[axis]], [cut[axis]]) for axis in (0, 1)):
        return None
    return _Heads(source, count, size, scale, [reshape, transpose, *nodes])


def _shared_projections(parts: list[_Heads]) -> list[_Projection]:
    """The three layers that make queries, keys and values from one input, or nothing."""
    found = []
    for part in parts:
        step = read_step(made_by(part.source, "Add"))
        product = part.source if step is None else step.source
        matmul = made_by(product, "MatMul")
        layer = None if matmul is None else read_layer(matmul)
        if layer is None or (x := layer.node.inputs[0]) is None or rank(x) != 3:
            return []
        owned = [part.source, product, layer.node.inputs[1]]
        bias = per_channel(step.shift if step else np.zeros(()), part.count * part.size, 0, 3)
        if bias is None or any(v is None or len(v.uses()) > 1 for v in owned):
            return []
        if sole_consumer(part.source) is None or sole_consumer(product) is None:
            return []
        found.append(_Projection(x, layer.weight, bias))
    return found if len({projection.source for projection in found}) == 1 else []


def _write(
    rewriter: Rewriter,
    softmax: ir.Node,
    back: ir.Node,
    parts: list[_Heads],
    projections: list[_Projection],
    scale: float,
    mask: ir.Value | None,
) -> None:
    name, query = softmax.name or "", parts[0]
    inputs: list[ir.Value | None] = [part.source for part in parts]
    if projections:
        weight = np.concatenate([p.weight.numpy() for p in projections], axis=1)
        bias = np.concatenate([p.bias for p in projections]).astype(weight.dtype)
        packed = rewriter.constant(weight, f"{name}_qkv"), rewriter.constant(bias, f"{name}_bias")
        inputs = [projections[0].source, *packed]
    if mask is not None:
        queries, keys = (inputs[0], inputs[0 if projections else 1])
        inputs += [None, None, _full_mask(rewriter, back, mask, queries, keys)]
    op_type = "Attention" if projections else "MultiHeadAttention"
    node = rewriter.node(
        op_type, inputs, f"{name}_heads", DOMAIN, num_heads=query.count, scale=scale
    )
    back.prepend(node)
    rewriter.model.opset_imports.setdefault(DOMAIN, 1)
    # Nothing can infer a custom operator's result, so it is declared.
    joined, source = node.outputs[0], query.source
    joined.type, joined.shape = source.type, source.shape
    shape = rewriter.constant([0, 0, query.count, query.size], f"{name}_shape")
    rewriter.replace(back, "Reshape", [joined, shape])
    node.name = name


def _full_mask(
    rewriter: Rewriter, anchor: ir.Node, mask: ir.Value, *sequences: ir.Value | None
) -> ir.Value:
    """The kernel broadcasts a bias over batch and heads, but not over queries or keys."""
    stem = f"{anchor.name}_mask"
    dims: list[Dim] = dimensions(mask) or []
    if len(dims) < 4:
        mask = rewriter.along(anchor, "Unsqueeze", mask, list(range(4 - len(dims))))
    if 1 not in dims[-2:]:
        return mask
    sources = [(value, 1) for value in sequences]
    if sequences[0] is sequences[1] and dims[-1] != 1:  # the same for all layers, so shared
        sources = [(mask, 3)] * 2
    sizes = []
    for value, axis in sources:
        shape = rewriter.before(anchor, "Shape", [value], stem)
        sizes.append(
            rewriter.before(anchor, "Gather", [shape, rewriter.constant([axis], stem)], stem)
        )
    target = rewriter.before(anchor, "Concat", sizes, stem, axis=0)
    return rewriter.before(anchor, "Expand", [mask, target], stem)


RULES = (
    Rule(
        "attention",
        "Self-attention into Attention, or into MultiHeadAttention without its projections",
        Stage.RUNTIME,
        ("Softmax",),
        _attention,
    ),
)
