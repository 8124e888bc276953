"""Folding a transform's Mul and Add into the nodes before them, wherever that is exact."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import Editor, attribute, constant, is_op, operand
from quantcli.numerics.arrays import Array

# Replace input `index` of `node`, a constant, with new content.
_Edits = list[tuple[ir.Node, int, Array]]


def absorb_transforms(editor: Editor, nodes: Iterable[ir.Node]) -> None:
    """Remove each of these Mul or Add nodes that its producers can stand in for."""
    for node in nodes:
        value, factor = node.inputs[0], constant(node.inputs[1])
        assert value is not None and factor is not None and node.graph is not None
        edits = (_scaled if node.op_type == "Mul" else _shifted)(value, factor)
        if edits is None:
            continue
        for target, index, content in edits:
            target.replace_input_with(index, editor.constant(content, f"{target.name}_equalised"))
        node.outputs[0].replace_all_uses_with(value)
        node.graph.remove(node, safe=True)


def _private_producer(value: ir.Value | None) -> ir.Node | None:
    if value is None or len(value.uses()) != 1 or value.is_graph_output():
        return None
    return value.producer()


def _constant_operand(node: ir.Node) -> tuple[int, Array] | None:
    found = ((index, constant(value)) for index, value in enumerate(node.inputs))
    return next(((index, content) for index, content in found if content is not None), None)


def _normalisation(node: ir.Node | None, factor: Array) -> tuple[Array, Array | None] | None:
    """The constant scale and bias of a normalisation over the channels that `factor` runs along."""
    if node is None or len(node.outputs) > 1:
        return None
    shape = node.outputs[0].shape
    if is_op(node, "LayerNormalization", "RMSNormalization"):
        aligned = factor.ndim == 1 and attribute(node, "axis", -1) in (-1, shape and len(shape) - 1)
    else:
        aligned = is_op(node, "BatchNormalization", "InstanceNormalization") and (
            shape is not None and len(shape) == factor.ndim + 1
        )
    scale, bias = constant(operand(node, 1)), constant(operand(node, 2))
    if not aligned or scale is None or (bias is None and operand(node, 2) is not None):
        return None
    return (scale, bias) if scale.shape == (factor.size,) else None


def _scaled(value: ir.Value | None, gain: Array) -> _Edits | None:
    """The edits that multiply `value` by a non-negative `gain` for each channel."""
    node = _private_producer(value)
    if node is None:
        return None
    if (found := _normalisation(node, gain)) is not None:
        return [(node, i + 1, x * gain.reshape(-1)) for i, x in enumerate(found) if x is not None]
    if is_op(node, "Relu", "LeakyRelu"):
        return _scaled(node.inputs[0], gain)
    if is_op(node, "Gemm", "MatMul") and gain.ndim == 1:
        return _all([_rescaled_codes(x, gain) for x in node.inputs[1:]])
    if not is_op(node, "Mul", "Add"):
        return None
    if (given := _constant_operand(node)) is not None:
        own = [(node, given[0], given[1] * gain)]
        if node.op_type == "Mul":
            return own
        return _all([own, _scaled(node.inputs[1 - given[0]], gain)])
    if node.op_type == "Add" and gain.ndim == 1:  # a MatMul and its integer bias
        product = _private_producer(node.inputs[0])
        if is_op(product, "MatMul"):
            return _all([_scaled(node.inputs[0], gain), _rescaled_codes(node.inputs[1], gain)])
    return None


def _rescaled_codes(value: ir.Value | None, gain: Array) -> _Edits | None:
    """A quantized weight or bias with a scale for each output channel takes the gain in those."""
    node = _private_producer(value)
    if node is None or not is_op(node, "DequantizeLinear"):
        return None
    scale = constant(node.inputs[1])
    if scale is None or scale.shape != gain.shape or not gain.all():
        return None
    return [(node, 1, scale * gain)]


def _shifted(value: ir.Value, offset: Array) -> _Edits | None:
    """The edits that add `offset` to each channel of `value`."""
    node = _private_producer(value)
    if node is None:
        return None
    if (found := _normalisation(node, offset)) is not None and found[1] is not None:
        return [(node, 2, found[1] + offset.reshape(-1))]
    if is_op(node, "Add") and (given := _constant_operand(node)) is not None:
        return [(node, given[0], np.asarray(given[1] + offset))]
    return None


def _all(parts: list[_Edits | None]) -> _Edits | None:
    if any(part is None for part in parts):
        return None
    return [change for part in parts for change in part or ()]
