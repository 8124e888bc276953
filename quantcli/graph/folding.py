"""Multiplying or shifting a tensor's channels by editing the constants that it is computed from."""

import math

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import Editor, attribute, constant, is_op, operand
from quantcli.numerics.arrays import Array

# Input `index` of `node` is a constant, to be multiplied or shifted by the array.
Edits = list[tuple[ir.Node, int, Array]]
# f(s x) = s f(x) for s >= 0; the second kind only where s is the same over the spatial axes.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "Identity")
_SPATIAL = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")


def fold(editor: Editor, node: ir.Node) -> None:
    """Remove this Mul or Add of a constant, if the nodes before it can stand in for it exactly."""
    value, factor, scales = node.inputs[0], constant(node.inputs[1]), node.op_type == "Mul"
    assert value is not None and factor is not None and node.graph is not None
    if (edits := (scaling if scales else shifting)(value, factor)) is None:
        return
    for target, index, change in edits:
        old = np.asarray(constant(target.inputs[index]))
        new = editor.constant(old * change if scales else old + change, f"{target.name}_equalised")
        target.replace_input_with(index, new)
    node.outputs[0].replace_all_uses_with(value)
    node.graph.remove(node, safe=True)


def scaling(value: ir.Value | None, gain: Array, readers: int = 1) -> Edits | None:
    """The edits that multiply `value` by a non-negative `gain`, which broadcasts over it.

    None if there are none, or if more than so many `readers` would see the change.
    """
    if value is None or (node := _private_producer(value, readers)) is None:
        return None
    first, rank = node.inputs[0], len(value.shape or ())
    by_channel = rank > 2 and gain.shape == (gain.size, *(1,) * (rank - 2))
    if indices := _normalisation(node, gain):
        return [(node, index, gain.reshape(-1)) for index in indices]
    if is_op(node, *_HOMOGENEOUS) or (is_op(node, *_SPATIAL) and by_channel):
        return scaling(first, gain)
    if is_op(node, "Mul"):
        return _constant(node, 0, gain) or _constant(node, 1, gain) or _either(node, gain)
    if is_op(node, "Add"):
        return _all([_operand(node, index, gain) for index in (0, 1)])
    if is_op(node, "Conv") and by_channel:
        bias = [_constant(node, 2, gain.reshape(-1))] if operand(node, 2) else []
        return _all([_constant(node, 1, gain[..., None]), *bias])
    if is_op(node, "Gemm") and gain.ndim == 1:
        bias = [_operand(node, 2, gain)] if operand(node, 2) else []
        return _all(
            [_operand(node, 1, gain[:, None] if attribute(node, "transB") else gain), *bias]
        )
    if is_op(node, "MatMul") and gain.shape[-2:-1] in ((), (1,)):
        return _operand(node, 1, gain) if len(_shape(node.inputs[1]) or "any") > 1 else None
    if is_op(node, "DequantizeLinear"):
        scale, last = constant(node.inputs[1]), len(_shape(first)) - 1
        fits = scale is not None and scale.shape[-1:] == gain.shape and gain.all()
        by_column = attribute(node, "block_size") or attribute(node, "axis", 1) == last
        return [(node, 1, gain)] if fits and by_column else None
    if is_op(node, "Transpose") and rank >= gain.ndim:
        order = np.argsort(attribute(node, "perm", range(rank - 1, -1, -1)))
        return scaling(first, _trimmed(gain[(None,) * (rank - gain.ndim)].transpose(order)))
    if is_op(node, "Reshape", "Flatten"):
        return _reshaped(first, _shape(value)[-gain.ndim :], gain)
    if is_op(node, "Concat") and rank and attribute(node, "axis") % rank == rank - gain.ndim:
        sizes = [_shape(x)[-gain.ndim] if _shape(x) else None for x in node.inputs]
        if all(sizes) and sum(filter(None, sizes)) == len(gain):
            shares = np.split(gain, np.cumsum(np.array(sizes))[:-1])
            return _all([scaling(x, share) for x, share in zip(node.inputs, shares, strict=True)])
    return None


def shifting(value: ir.Value, offset: Array, readers: int = 1) -> Edits | None:
    """The edits that add `offset` to each channel of `value`."""
    node = _private_producer(value, readers)
    if node is not None and 2 in _normalisation(node, offset):
        return [(node, 2, offset.reshape(-1))]
    if node is not None and is_op(node, "Add"):
        return _constant(node, 0, offset) or _constant(node, 1, offset)
    return None


def _private_producer(value: ir.Value, readers: int) -> ir.Node | None:
    uses = [use for use in value.uses() if not is_op(use.node, "Shape")]
    node = value.producer() if len(uses) <= readers and not value.is_graph_output() else None
    return node if node is not None and len(node.outputs) == 1 else None


def _shape(value: ir.Value | None) -> list[int | None]:
    return [x if isinstance(x, int) else None for x in (value and value.shape) or ()]


def _trimmed(gain: Array) -> Array:
    return _trimmed(gain[0]) if gain.ndim > 1 and len(gain) == 1 else gain


def _constant(node: ir.Node, index: int, change: Array) -> Edits | None:
    value = node.inputs[index]
    stored = value is not None and value.const_value is not None and not value.is_graph_input()
    return [(node, index, change)] if stored else None


def _operand(node: ir.Node, index: int, gain: Array) -> Edits | None:
    return _constant(node, index, gain) or _unless_broadcast(node.inputs[index], gain)


def _either(node: ir.Node, gain: Array) -> Edits | None:
    return _unless_broadcast(node.inputs[0], gain) or _unless_broadcast(node.inputs[1], gain)


def _unless_broadcast(value: ir.Value | None, gain: Array) -> Edits | None:
    shape = _shape(value)
    spread = shape and len(shape) < gain.ndim
    sizes = zip(shape[::-1], gain.shape[::-1], strict=False)
    return None if spread or any(b != 1 and a != b for a, b in sizes) else scaling(value, gain)


def _reshaped(before: ir.Value | None, sizes: list[int | None], gain: Array) -> Edits | None:
    """`gain` has to cover the last axes whole, both after a Reshape and before it."""
    if tuple(sizes) != gain.shape:
        return None
    for start in reversed(range(len(shape := _shape(before)))):
        if None not in (last := shape[start:]) and math.prod(filter(None, last)) == gain.size:
            return scaling(before, gain.reshape(np.array(last)))
    return None


def _normalisation(node: ir.Node, factor: Array) -> list[int]:
    """The inputs with the constant scale and bias of the channels that `factor` runs along."""
    shape = node.outputs[0].shape
    if is_op(node, "LayerNormalization", "RMSNormalization"):
        aligned = factor.ndim == 1 and attribute(node, "axis", -1) in (-1, shape and len(shape) - 1)
    else:
        aligned = is_op(node, "BatchNormalization", "InstanceNormalization") and (
            shape is not None and factor.shape == (factor.size, *(1,) * (len(shape) - 2))
        )
    given = [index for index in (1, 2) if aligned and operand(node, index)]
    contents = (constant(node.inputs[index]) for index in given)
    return given if all(x is not None and x.shape == (factor.size,) for x in contents) else []


def _all(parts: list[Edits | None]) -> Edits | None:
    if any(part is None for part in parts):
        return None
    return [change for part in parts for change in part or ()]
