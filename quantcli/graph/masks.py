"""The huge negative constants with which attention hides positions from a Softmax."""

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import Editor, attribute, constant, is_op
from quantcli.graph.layers import read_layer
from quantcli.numerics.arrays import Array

_MASK_FROM = -1e4
_NEAR = 12  # nodes between the constant and its Softmax


def clamp_masks(editor: Editor, floor: float) -> None:
    """Raise each to `floor`, which has to be far below the scores that it is added to."""
    for node in list(editor.model.graph.all_nodes()):
        if is_op(node, "ConstantOfShape") and (fill := attribute(node, "value")) is not None:
            if _is_mask(content := fill.numpy(), node, floor):
                raised = ir.tensor(np.full_like(content, floor))
                node.attributes["value"] = ir.AttrTensor("value", raised)
        elif is_op(node, "Add", "Mul", "Where", "Expand", "Max", "Slice", "Trilu"):
            for index, value in enumerate(node.inputs):
                if (content := constant(value)) is not None and _is_mask(content, node, floor):
                    clamped = np.where(content <= _MASK_FROM, content.dtype.type(floor), content)
                    node.replace_input_with(index, editor.constant(clamped, f"{node.name}_mask"))


def _is_mask(content: Array, reader: ir.Node, floor: float) -> bool:
    least = content.min(initial=0) if content.dtype.kind == "f" else 0
    if not (least <= _MASK_FROM and least < floor):
        return False
    nodes = {reader}
    for _ in range(_NEAR):
        following = {x for node in nodes for value in node.outputs for x in value.consumers()}
        nodes = {node for node in following if not (read_layer(node) or is_op(node, "Shape"))}
        if any(is_op(node, "Softmax") for node in nodes):
            return True
    return False
