"""Repeating each head of a cache, for attention with grouped queries."""

import numpy as np
import onnx_ir as ir

from quantcli.fusion.matching import made_by, require_private
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Edit, Rule, Stage
from quantcli.graph.symbols import dimensions, elements, integers, same_dimensions


def _repeated_heads(node: ir.Node) -> Edit | None:
    """[.., H, ..] to [.., H, 1, ..] to [.., H, R, ..] to [.., H R, ..] picks each head R times."""
    expand = made_by(node.inputs[0], "Expand")
    unsqueeze = made_by(expand.inputs[0], "Unsqueeze") if expand else None
    if expand is None or unsqueeze is None:
        return None
    source, axes = dimensions(unsqueeze.inputs[0]), integers(unsqueeze, 1, "axes")
    spread, target = elements(expand.inputs[1]), dimensions(node.outputs[0])
    if (
        not (source and axes and spread and target)
        or len(axes) > 1
        or len(spread) != len(source) + 1
    ):
        return None
    axis = axes[0] % len(spread) - 1
    heads, repeats = source[axis], spread[axis + 1]
    if axis < 0 or not (isinstance(heads, int) and isinstance(repeats, int)):
        return None
    others = zip(source, spread[: axis + 1] + spread[axis + 2 :], strict=True)
    wanted = [*source[:axis], heads * repeats, *source[axis + 1 :]]
    if not all(size in (1, own) for own, size in others) or not same_dimensions(target, wanted):
        return None
    require_private([unsqueeze, expand], node)

    def apply(rewriter: Rewriter) -> None:
        picked = rewriter.constant(np.arange(heads, dtype=np.int64).repeat(repeats), "heads")
        rewriter.replace(node, "Gather", [unsqueeze.inputs[0], picked], axis=axis)

    return Edit(apply)


RULES = (
    Rule(
        "repeated_heads",
        "Unsqueeze, Expand and Reshape that repeat each head, to one Gather",
        Stage.TIDY,
        ("Reshape",),
        _repeated_heads,
    ),
)
