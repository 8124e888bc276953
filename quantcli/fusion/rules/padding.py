"""Zero padding, moved into the Conv that reads it."""

import onnx_ir as ir

from quantcli.fusion.matching import made_by, require_private, scalar
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Declined, Edit, Rule, Stage
from quantcli.graph.edit import attribute, operand
from quantcli.graph.symbols import integers, rank


def zero_padding(pad: ir.Node, count: int) -> tuple[list[int], list[int]]:
    """The zeros that a Pad adds before and after each of `count` axes; declines any other Pad."""
    fill = attribute(pad, "value", 0) if operand(pad, 2) is None else scalar(pad.inputs[2])
    if attribute(pad, "mode", "constant") != "constant" or fill != 0:
        raise Declined("the Pad does not fill with zeros")
    amounts = integers(pad, 1, "pads")
    axes = list(range(count)) if operand(pad, 3) is None else integers(pad, 3, "axes")
    if amounts is None or axes is None or len(amounts) != 2 * len(axes):
        raise Declined("the amounts of padding are not constants")
    if min(amounts, default=0) < 0:
        raise Declined("the Pad crops")
    before, after = [0] * count, [0] * count
    for position, axis in enumerate(axes):
        before[axis], after[axis] = amounts[position], amounts[position + len(axes)]
    return before, after


def _pad_conv(node: ir.Node) -> Edit | None:
    pad, count = made_by(node.inputs[0], "Pad"), rank(node.inputs[1])
    if pad is None or count is None:
        return None
    before, after = zero_padding(pad, count)
    if any(before[:2] + after[:2]):
        raise Declined("the Pad adds samples or channels")
    if "SAME" in attribute(node, "auto_pad", ""):
        raise Declined("the Conv works out its own padding")
    require_private([pad], node)
    added = before[2:] + after[2:]
    pads = [a + b for a, b in zip(added, attribute(node, "pads", [0] * len(added)), strict=True)]

    def apply(rewriter: Rewriter) -> None:
        node.attributes.pop("auto_pad", None)
        node.attributes["pads"] = ir.AttrInt64s("pads", pads)
        rewriter.rewire(node, 0, pad.inputs[0])

    return Edit(apply)


RULES = (Rule("pad_conv", "A Pad of zeros into Conv", Stage.MERGE, ("Conv",), _pad_conv),)
