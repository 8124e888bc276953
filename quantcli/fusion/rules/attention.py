"""softmax(scale * Q K' + mask) V over several heads, as one of onnxruntime's attention nodes."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantcli.fusion.heads import (
    HEADS_FIRST,
    KEYS_LAST,
    Heads,
    Projection,
    read_heads,
    shared_projections,
    unscaled,
)
from quantcli.fusion.matching import (
    either_order,
    followed_by,
    made_by,
    permutation,
    require_float32,
    require_private,
    scalar,
)
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Declined, Edit, Rule, Stage
from quantcli.fusion.weights import foldable
from quantcli.graph.edit import RUNTIME_DOMAIN, attribute, constant, is_op
from quantcli.graph.symbols import dimensions, rank

_MOST_MASKS = 2  # a padding mask and a position bias


@dataclass(frozen=True)
class _Scores:
    """`product * scale + sum(masks)`."""

    product: ir.Node
    scale: float
    masks: list[ir.Value]
    nodes: list[ir.Node]


@dataclass(frozen=True)
class _Attention:
    softmax: ir.Node
    back: ir.Node
    """The Transpose that ends the pattern."""
    parts: list[Heads]
    projections: list[Projection]
    scale: float
    masks: list[ir.Value]
    guarded: bool


def _attention(softmax: ir.Node) -> Edit | None:
    guard = _nan_guard(softmax)
    weighing = guard[-1] if guard else softmax
    mixing, scores = followed_by(weighing, "MatMul"), _read_scores(softmax.inputs[0])
    if mixing is None or scores is None or mixing.inputs[0] is not weighing.outputs[0]:
        return None
    query = read_heads(scores.product.inputs[0], HEADS_FIRST)
    key = read_heads(scores.product.inputs[1], KEYS_LAST)
    value = read_heads(mixing.inputs[1], HEADS_FIRST)
    back = followed_by(mixing, "Transpose")
    if not (query and key and value and back) or permutation(back) != HEADS_FIRST:
        raise Declined("the heads are not split and joined by a Reshape and a Transpose each")
    if attribute(softmax, "axis", _default_axis(softmax)) not in (-1, 3):
        raise Declined("the Softmax does not run over the keys")
    parts, scale = [query, key, value], scores.scale * query.scale * key.scale
    if {(h.count, h.size) for h in (key, value)} != {(query.count, query.size)}:
        raise Declined("queries, keys and values differ in the number or size of their heads")
    if value.scale != 1 or scale == 0:
        raise Declined("the values are scaled, or the scores are scaled by zero")
    if not all(2 <= (rank(mask) or 0) <= 4 for mask in scores.masks):
        raise Declined("the mask does not have two to four axes")
    inner = [node for part in parts for node in part.nodes]
    require_private([*inner, *scores.nodes, softmax, *guard, mixing], back)
    require_float32(softmax.outputs[0], "Attention")
    found = _Attention(softmax, back, parts, _projections(parts), scale, scores.masks, bool(guard))
    return Edit(lambda rewriter: _write(rewriter, found))


def _default_axis(softmax: ir.Node) -> int:
    graph = softmax.graph
    return -1 if graph is not None and graph.opset_imports.get("", 0) >= 13 else 1


def _nan_guard(softmax: ir.Node) -> list[ir.Node]:
    """Where(IsNaN(p), 0, p), by which torch zeroes a query that is masked from every key."""
    weights = softmax.outputs[0]
    for where in weights.consumers():
        test = made_by(where.inputs[0], "IsNaN") if is_op(where, "Where") else None
        same = test is not None and test.inputs[0] is weights is where.inputs[2]
        if test is not None and same and scalar(where.inputs[1], weights) == 0:
            return [test, where]
    return []


def _read_scores(value: ir.Value | None, masks: int = _MOST_MASKS) -> _Scores | None:
    source, scale, nodes = unscaled(value)
    product = made_by(source, "MatMul")
    if product is not None and rank(source) == 4 and foldable(product) is None:
        return _Scores(product, scale, [], [product, *nodes])
    add = made_by(value, "Add") if masks else None
    for rest, mask in either_order(add):
        if add is not None and (found := _read_scores(rest, masks - 1)) is not None:
            return replace(found, masks=[*found.masks, mask], nodes=[*found.nodes, add])
    return None


def _projections(parts: list[Heads]) -> list[Projection]:
    projections, thirds = shared_projections(parts), [part.third for part in parts]
    in_order = thirds == [0, 1, 2] and len({part.source for part in parts}) == 1
    if thirds != [None] * 3 and not (in_order and projections):
        raise Declined("queries, keys and values are packed, but not in that order by one MatMul")
    return projections


def _write(rewriter: Rewriter, found: _Attention) -> None:
    name, back = found.softmax.name or "", found.back
    query, projections = found.parts[0], found.projections
    inputs: list[ir.Value | None] = [part.source for part in found.parts]
    if projections:
        weight = projections[0].weight
        if len(projections) > 1:
            columns = [np.asarray(constant(p.weight)) for p in projections]
            weight = rewriter.constant(np.concatenate(columns, axis=1), f"{name}_qkv")
        bias = np.concatenate([p.bias for p in projections]).astype(np.float32)
        inputs = [projections[0].source, weight, rewriter.constant(bias, f"{name}_bias")]
    if found.masks:
        queries, keys = (inputs[0], inputs[0 if projections else 1])
        inputs += [None, None, _full_mask(rewriter, back, found.masks, queries, keys)]
    op_type = "Attention" if projections else "MultiHeadAttention"
    node = rewriter.node(
        op_type, inputs, f"{name}_heads", RUNTIME_DOMAIN, num_heads=query.count, scale=found.scale
    )
    back.prepend(node)
    rewriter.model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
    # Nothing can infer a custom operator's result, so it is declared.
    joined = node.outputs[0]
    joined.type = query.source.type
    joined.shape = ir.Shape([*(dimensions(query.source) or [])[:2], query.count * query.size])
    if found.guarded:  # a row of NaN weights gives a head of NaN, as one of zeros gives zeros
        test = rewriter.before(back, "IsNaN", [joined], f"{name}_IsNaN")
        zero = rewriter.constant(np.zeros((), np.float32), f"{name}_zero")
        joined = rewriter.before(back, "Where", [test, zero, joined], f"{name}_Where")
    shape = rewriter.constant([0, 0, query.count, query.size], f"{name}_shape")
    rewriter.replace(back, "Reshape", [joined, shape])
    node.name = name


def _full_mask(
    rewriter: Rewriter, anchor: ir.Node, masks: list[ir.Value], *sequences: ir.Value | None
) -> ir.Value:
    """The kernel broadcasts a bias over batch and heads, but not over queries or keys."""
    stem, shapes = f"{anchor.name}_mask", [dimensions(mask) or [] for mask in masks]
    mask = masks[0] if len(masks) == 1 else rewriter.before(anchor, "Add", masks, stem)
    if missing := 4 - max(map(len, shapes)):
        mask = rewriter.along(anchor, "Unsqueeze", mask, list(range(missing)))
    one_query, one_key = (all(dims[axis] == 1 for dims in shapes) for axis in (-2, -1))
    if not (one_query or one_key):
        return mask
    sources = [(value, 1) for value in sequences]
    if sequences[0] is sequences[1] and not one_key:  # the same for all layers, so shared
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
