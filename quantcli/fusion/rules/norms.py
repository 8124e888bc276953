"""LayerNorm and RMSNorm, spelled out as x / sqrt(mean(x ** 2) + epsilon)."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.fusion.matching import (
    either_order,
    fits_within,
    followed_by,
    made_by,
    require_kernel,
    require_private,
    scalar,
)
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Declined, Edit, Rule, Stage
from quantcli.graph.edit import attribute, constant
from quantcli.graph.symbols import dimensions, integers, rank
from quantcli.numerics.arrays import Array


@dataclass(frozen=True)
class _Scaling:
    """`source` over its root mean square along `axes`, by `nodes` and then the anchor."""

    source: ir.Value
    axes: list[int]
    epsilon: float
    nodes: list[ir.Node]


def _layer_norm(node: ir.Node) -> Edit | None:
    scaling = _read_scaling(node)
    centring = None if scaling is None else _centring(scaling)
    if scaling is None or centring is None:
        return None
    return _fuse("LayerNormalization", 17, centring, node)


def _rms_norm(node: ir.Node) -> Edit | None:
    scaling = _read_scaling(node)
    if scaling is None or _centring(scaling) is not None:
        return None
    return _fuse("RMSNormalization", 23, scaling, node)


def _read_scaling(node: ir.Node) -> _Scaling | None:
    for source, other in either_order(node):
        root = _root(other) if node.op_type == "Div" else _inverse_root(other)
        if root is None or (node.op_type == "Div" and other is not node.inputs[1]):
            continue
        add = made_by(root[0].inputs[0], "Add")
        for mean_square, offset in either_order(add):
            mean, epsilon = made_by(mean_square, "ReduceMean"), scalar(offset, source)
            square = None if mean is None else _square(mean.inputs[0], source)
            axes = _axes(mean)
            if add and mean and square and axes and epsilon is not None:
                return _Scaling(source, axes, epsilon, [square, mean, add, *root])
    return None


def _root(value: ir.Value | None) -> list[ir.Node] | None:
    node = made_by(value, "Sqrt", "Pow")
    return [node] if node and (node.op_type == "Sqrt" or scalar(node.inputs[1]) == 0.5) else None


def _inverse_root(value: ir.Value) -> list[ir.Node] | None:
    node = made_by(value, "Reciprocal", "Div", "Pow")
    if node is None or (node.op_type == "Div" and scalar(node.inputs[0]) != 1):
        return None
    if node.op_type == "Pow":
        return [node] if scalar(node.inputs[1]) == -0.5 else None
    root = _root(node.inputs[-1])
    return None if root is None else [*root, node]


def _square(value: ir.Value | None, source: ir.Value) -> ir.Node | None:
    node = made_by(value, "Pow", "Mul")
    if node is None or node.inputs[0] is not source:
        return None
    squares = node.inputs[1] is source if node.op_type == "Mul" else scalar(node.inputs[1]) == 2
    return node if squares else None


def _axes(mean: ir.Node | None) -> list[int] | None:
    """The axes that a ReduceMean averages and keeps, counted from the end."""
    axes = None if mean is None else integers(mean, 1, "axes")
    if mean is None or not axes or not attribute(mean, "keepdims", 1):
        return None
    count = rank(mean.inputs[0])
    if count is None and max(axes) >= 0:
        return None
    return sorted(axis if axis < 0 else axis - (count or 0) for axis in axes)


def _centring(scaling: _Scaling) -> _Scaling | None:
    """The same with the subtraction of the mean in front, if there is one."""
    sub = made_by(scaling.source, "Sub")
    mean = None if sub is None else made_by(sub.inputs[1], "ReduceMean")
    if sub is None or mean is None or (x := sub.inputs[0]) is None:
        return None
    if mean.inputs[0] is not x or _axes(mean) != scaling.axes:
        return None
    return _Scaling(x, scaling.axes, scaling.epsilon, [mean, sub, *scaling.nodes])


def _fuse(op_type: str, version: int, scaling: _Scaling, node: ir.Node) -> Edit:
    x, axis = scaling.source, scaling.axes[0]
    if scaling.axes != list(range(axis, 0)):
        raise Declined(f"{op_type} normalises only the last axes")
    require_private(scaling.nodes, node)
    require_kernel(x, op_type)
    shape = [dim for dim in (dimensions(x) or [])[axis:] if isinstance(dim, int)]
    if len(shape) != -axis or x.dtype is None:
        raise Declined("the size of the normalised axes is not fixed")
    last, parameters = node, [np.ones(shape, x.dtype.numpy())]
    if gain := _follower(last, "Mul", x, shape):
        last, parameters = gain[0], [gain[1]]
    if op_type == "LayerNormalization" and (bias := _follower(last, "Add", x, shape)):
        last, parameters = bias[0], [*parameters, bias[1]]

    def apply(rewriter: Rewriter) -> None:
        inputs = [
            rewriter.constant(content, f"{last.name}_{role}")
            for role, content in zip(("scale", "bias"), parameters, strict=False)
        ]
        rewriter.replace(last, op_type, [x, *inputs], axis=axis, epsilon=scaling.epsilon)

    return Edit(apply, version)


def _follower(
    node: ir.Node, op_type: str, x: ir.Value, shape: list[int]
) -> tuple[ir.Node, Array] | None:
    """The next node and its constant, if that varies only along the normalised axes."""
    reader = followed_by(node, op_type)
    for _, other in either_order(reader):
        content = constant(other)
        if reader is None or content is None or not fits_within(content, x):
            continue
        trailing = content.shape[-len(shape) :]
        if np.prod(trailing) == content.size:
            return reader, np.broadcast_to(content.reshape(trailing), shape).copy()
    return None


RULES = (
    Rule(
        "layer_norm",
        "Spelled-out layer normalisation into LayerNormalization (opset 17)",
        Stage.RECOGNISE,
        ("Div", "Mul"),
        _layer_norm,
    ),
    Rule(
        "rms_norm",
        "Spelled-out RMS normalisation into RMSNormalization (opset 23)",
        Stage.RECOGNISE,
        ("Div", "Mul"),
        _rms_norm,
    ),
)
