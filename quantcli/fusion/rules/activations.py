"""Activations that exporters spell out, and chains of clamps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantcli.fusion.matching import FLOATS, made_by, require_kernel, require_private, scalar
from quantcli.fusion.polynomial import Terms, polynomials_after, polynomials_into
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Declined, Edit, Rule, Stage
from quantcli.graph.edit import attribute, constant, operand, opset
from quantcli.graph.symbols import rank

_CLAMPS = ("Relu", "Clip", "Min", "Max")
_ROOT = math.sqrt(2 / math.pi)
_GELU_ARGUMENTS: dict[str, Terms] = {
    "Erf": {(1, 0): math.sqrt(0.5)},
    "Tanh": {(1, 0): _ROOT, (3, 0): _ROOT * 0.044715},
}
_CLIP_TAKES_INPUTS = 11
# A PRelu that is written as two terms loses about as many bits as its slope has before the point.
_STEEPEST = 16


def bounds(node: ir.Node | None) -> tuple[float, float] | None:
    """The constant limits to which a node clamps its first input."""
    if node is None or node.op_type not in _CLAMPS:
        return None
    if node.op_type == "Relu":
        return 0.0, math.inf
    if node.op_type == "Clip":
        low, high = (
            attribute(node, name, default) if (v := operand(node, index)) is None else scalar(v)
            for index, name, default in ((1, "min", -math.inf), (2, "max", math.inf))
        )
    else:
        limit = scalar(node.inputs[1], node.inputs[0]) if len(node.inputs) == 2 else None
        low, high = (-math.inf, limit) if node.op_type == "Min" else (limit, math.inf)
    return (low, high) if low is not None and high is not None and low <= high else None


def _clip_chain(node: ir.Node) -> Edit | None:
    before = made_by(node.inputs[0], *_CLAMPS)
    inner, outer, dtype = bounds(before), bounds(node), node.outputs[0].dtype
    if before is None or inner is None or outer is None or dtype is None or dtype not in FLOATS:
        return None
    require_private([before], node)
    low, high = (min(max(limit, outer[0]), outer[1]) for limit in inner)
    if (low, high) != (0, math.inf):
        require_kernel(node.outputs[0], "Clip")

    def apply(rewriter: Rewriter) -> None:
        source = before.inputs[0]
        limits = {k: v for k, v in (("min", low), ("max", high)) if math.isfinite(v)}
        if (low, high) == (0, math.inf):
            rewriter.replace(node, "Relu", [source])
        elif opset(rewriter.model) < _CLIP_TAKES_INPUTS:
            rewriter.replace(node, "Clip", [source], None, "", **limits)
        else:
            inputs = {
                name: rewriter.constant(np.array(limit, dtype.numpy()), f"{node.name}_{name}")
                for name, limit in limits.items()
            }
            rewriter.replace(node, "Clip", [source, inputs.get("min"), inputs.get("max")])

    return Edit(apply)


def _ending(gate: ir.Node, x: ir.Value, terms: Terms) -> tuple[ir.Node, ...] | None:
    """The nodes after `gate` that compute these terms."""
    found = (p.nodes for p in polynomials_after(gate, x) if p.equals(terms, x.dtype))
    return next(found, None)


def _single(
    op_type: str, version: int, x: ir.Value, nodes: Sequence[ir.Node], **attributes: Any
) -> Edit:
    *inner, last = nodes
    require_private(inner, last)
    require_kernel(x, op_type)
    return Edit(lambda rewriter: rewriter.replace(last, op_type, [x], **attributes), version)


def _gelu(node: ir.Node) -> Edit | None:
    for x, argument in polynomials_into(node):
        if argument.equals(_GELU_ARGUMENTS[node.op_type], x.dtype) and (
            ending := _ending(node, x, {(1, 0): 0.5, (1, 1): 0.5})
        ):
            form = "none" if node.op_type == "Erf" else "tanh"
            return _single("Gelu", 20, x, [*argument.nodes, node, *ending], approximate=form)
    return None


def _ramp(node: ir.Node) -> tuple[ir.Value, float, float, tuple[ir.Node, ...]] | None:
    """Read `node` as top * clip(slope * x + 1/2, 0, 1): x, slope, top and the nodes."""
    source = node.inputs[0]
    if node.op_type == "HardSigmoid":
        centred = source is not None and attribute(node, "beta", 0.5) == 0.5
        return (source, attribute(node, "alpha", 0.2), 1.0, (node,)) if source and centred else None
    low, top = bounds(node) or (None, 0.0)
    if low != 0 or not 0 < top < math.inf:
        return None
    for x, argument in polynomials_into(node):
        slope = argument.terms.get((1, 0), 0.0)
        # A slope of 1 means that the Mul which sets it lies one step further back.
        if slope != top and argument.equals({(1, 0): slope, (0, 0): top / 2}, x.dtype):
            return x, slope / top, top, (*argument.nodes, node)
    return None


def _hard_swish(node: ir.Node) -> Edit | None:
    if (ramp := _ramp(node)) is None:
        return None
    x, slope, top, nodes = ramp
    if not math.isclose(slope, 1 / 6, rel_tol=2e-3 if x.dtype == ir.DataType.FLOAT16 else 2e-5):
        return None
    ending = _ending(node, x, {(1, 1): 1 / top})
    return None if ending is None else _single("HardSwish", 14, x, [*nodes, *ending])


def _hard_sigmoid(node: ir.Node) -> Edit | None:
    if (ramp := _ramp(node)) is None:
        return None
    x, slope, top, nodes = ramp
    ending = () if top == 1 else _ending(node, x, {(0, 1): 1 / top})
    if ending is None:
        return None
    return _single("HardSigmoid", 0, x, [*nodes, *ending], alpha=slope, beta=0.5)


def _prelu(node: ir.Node) -> Edit | None:
    """onnxruntime's PRelu is a slow loop, for which the maps have to leave their blocked layout."""
    x, slopes = node.inputs[0], constant(node.inputs[1])
    if slopes is None or slopes.dtype != np.float32 or not np.isfinite(slopes).all():
        return None
    if slopes.size == 1 and slopes.ndim <= (rank(x) or 0):
        return Edit(lambda rewriter: rewriter.replace(node, "LeakyRelu", [x], alpha=slopes.item()))
    if slopes.shape[-3:] != (slopes.size, 1, 1):
        return None
    if np.abs(slopes).max() > _STEEPEST:
        raise Declined("a slope is so steep that the two terms would cancel")

    def apply(rewriter: Rewriter) -> None:
        stem = f"{node.name}_term"
        factors = (rewriter.constant(each, stem) for each in (slopes, 1 - slopes))
        values = x, rewriter.before(node, "Relu", [x], stem)
        pairs = zip(values, factors, strict=True)
        rewriter.replace(node, "Add", [rewriter.before(node, "Mul", each, stem) for each in pairs])

    return Edit(apply)


RULES = (
    Rule(
        "prelu",
        "PRelu on maps into a * x + (1 - a) * Relu(x), or with one slope into LeakyRelu",
        Stage.FINISH,
        ("PRelu",),
        _prelu,
    ),
    Rule("clip_chain", "Relu, Clip, Min and Max in a row", Stage.TIDY, _CLAMPS, _clip_chain),
    Rule(
        "hard_swish",
        "x * clip(x + 3, 0, 6) / 6 into HardSwish (opset 14)",
        Stage.RECOGNISE,
        ("Clip", "HardSigmoid"),
        _hard_swish,
    ),
    Rule(
        "hard_sigmoid",
        "clip(x + 3, 0, 6) / 6, or another slope, into HardSigmoid",
        Stage.RECOGNISE,
        ("Clip",),
        _hard_sigmoid,
    ),
    Rule(
        "gelu",
        "The erf and tanh forms of Gelu into one node (opset 20)",
        Stage.RECOGNISE,
        ("Erf", "Tanh"),
        _gelu,
    ),
)
