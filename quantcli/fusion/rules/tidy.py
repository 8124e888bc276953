"""Nodes that do nothing, or that undo the node before them."""

import numpy as np
import onnx_ir as ir

from quantcli.fusion.matching import bypass, made_by, permutation
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Declined, Edit, Rule, Stage
from quantcli.graph.edit import attribute, constant, operand, sole_consumer
from quantcli.graph.symbols import dimensions, integers, rank, same_dimensions

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_NUMBERS = "biuf"


def _identity(node: ir.Node) -> Edit | None:
    source, result = node.inputs[0], node.outputs[0]
    if node.op_type == "Expand":
        idle = not result.is_graph_output() and same_dimensions(*map(dimensions, (source, result)))
    else:
        idle = len(node.inputs) == 1
    return bypass(result, source) if idle else None


def _dropout(node: ir.Node) -> Edit | None:
    if (switch := operand(node, 2)) is not None:
        training = constant(switch)
        if training is None or training.any():
            raise Declined("it can run in training mode")
    if any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:]):
        raise Declined("its mask is used")
    return bypass(node.outputs[0], node.inputs[0])


def _casts(node: ir.Node) -> Edit | None:
    source, result = node.inputs[0], node.outputs[0]
    if source is None or source.dtype is None or result.dtype is None:
        return None
    if source.dtype == result.dtype:
        return bypass(result, source)
    if node.op_type == "CastLike":  # as a Cast, that of a constant can be folded
        settings = {**node.attributes, "to": int(result.dtype)}
        return Edit(lambda rewriter: rewriter.replace(node, "Cast", [source], None, "", **settings))
    inner = made_by(source, "Cast")
    origin = None if inner is None else inner.inputs[0]
    if origin is None or origin.dtype is None or result.dtype.numpy().kind not in _NUMBERS:
        return None
    if _holds_exactly(origin.dtype, source.dtype):
        return Edit(lambda rewriter: rewriter.rewire(node, 0, origin))
    if origin.dtype == result.dtype and result.dtype.is_floating_point():
        raise Declined(f"the round trip through {source.dtype.numpy().name} changes values")
    return None


def _holds_exactly(narrow: ir.DataType, wide: ir.DataType) -> bool:
    first, second = narrow.numpy(), wide.numpy()
    if first.kind not in _NUMBERS or second.kind not in _NUMBERS:
        return False
    return first.kind in ("b", second.kind) and bool(np.can_cast(first, second))


def _transposes(node: ir.Node) -> Edit | None:
    if (outer := permutation(node)) is None:
        return None
    if outer == sorted(outer):
        return bypass(node.outputs[0], node.inputs[0])
    before = made_by(node.inputs[0], "Transpose")
    if before is None or (inner := permutation(before)) is None:
        return None
    order = [inner[axis] for axis in outer]
    if order != sorted(order) and sole_consumer(before.outputs[0]) is None:
        return None

    def apply(rewriter: Rewriter) -> None:
        node.attributes["perm"] = ir.AttrInt64s("perm", order)
        rewriter.rewire(node, 0, before.inputs[0])

    return Edit(apply)


def _reshapes(node: ir.Node) -> Edit | None:
    result, before = node.outputs[0], made_by(node.inputs[0], *_VIEWS)
    origin = None if before is None else before.inputs[0]
    for source in (origin, node.inputs[0]):
        if same_dimensions(dimensions(source), dimensions(result)):
            return bypass(result, source)
    if before is None:
        return None
    if node.op_type == before.op_type == "Unsqueeze":
        return _merge_unsqueezes(before, node)
    target = integers(node, 1, "shape") if node.op_type == "Reshape" else None
    if target is None:
        return None
    if 0 in target and not attribute(node, "allowzero", 0):  # a 0 copies a size from the input
        copied = len(target) - target[::-1].index(0)
        old, new = (dimensions(value) or [None] for value in (node.inputs[0], origin))
        if not same_dimensions(old[:copied], new[:copied]):
            return None
    return Edit(lambda rewriter: rewriter.rewire(node, 0, origin))


def _merge_unsqueezes(first: ir.Node, second: ir.Node) -> Edit | None:
    early, late = integers(first, 1, "axes"), integers(second, 1, "axes")
    count = rank(first.inputs[0])
    if not early or not late or count is None or sole_consumer(first.outputs[0]) is None:
        return None
    total = count + len(early) + len(late)
    added = {axis % total for axis in late}
    others = [axis for axis in range(total) if axis not in added]
    axes = sorted(added | {others[axis] for axis in early})

    def apply(rewriter: Rewriter) -> None:
        if "axes" in second.attributes:
            second.attributes["axes"] = ir.AttrInt64s("axes", axes)
        else:
            rewriter.set_constant(second, 1, np.array(axes, np.int64), "axes")
        rewriter.rewire(second, 0, first.inputs[0])

    return Edit(apply)


RULES = (
    Rule(
        "identity",
        "Identity, Concat or Sum of one tensor, and Expand to the same shape",
        Stage.TIDY,
        ("Identity", "Concat", "Sum", "Expand"),
        _identity,
    ),
    Rule("dropout", "Dropout outside training", Stage.TIDY, ("Dropout",), _dropout),
    Rule(
        "casts",
        "Casts to the same type or by way of a wider one, and CastLike",
        Stage.TIDY,
        ("Cast", "CastLike"),
        _casts,
    ),
    Rule("transposes", "Transposes that cancel or chain", Stage.TIDY, ("Transpose",), _transposes),
    Rule(
        "reshapes",
        "Reshape, Flatten, Squeeze and Unsqueeze that cancel or chain",
        Stage.TIDY,
        _VIEWS,
        _reshapes,
    ),
)
