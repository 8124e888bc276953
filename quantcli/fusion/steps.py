"""Nodes that compute `x * scale + shift` with constants, in one form."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.fusion.matching import FLOATS
from quantcli.graph.edit import attribute, constant, is_constant, is_op
from quantcli.graph.shapes import rank
from quantcli.numerics.arrays import Array

ARITHMETIC = ("Add", "Sub", "Mul", "Div")
NORM = "BatchNormalization"
_LARGEST_CONSTANT = 1 << 20  # elements; anything larger is data rather than a parameter


@dataclass(frozen=True)
class Step:
    """`source * scale + shift`. The arrays are float64 and broadcast as numpy does."""

    source: ir.Value
    scale: Array
    shift: Array
    dtype: np.dtype[np.floating]

    def then(self, after: "Step") -> "Step":
        with np.errstate(all="ignore"):
            shift = self.shift * after.scale + after.shift if self.shift.any() else after.shift
            return Step(self.source, self.scale * after.scale, shift, self.dtype)


def read_step(node: ir.Node | None, source_rank: int | None = None) -> Step | None:
    """What `node` computes, if it is an affine step on floats."""
    if node is not None and is_op(node, NORM):
        return _read_norm(node, source_rank or rank(node.inputs[0]))
    if node is None or not is_op(node, *ARITHMETIC) or "broadcast" in node.attributes:
        return None
    first, second = node.inputs
    leads = is_constant(first)
    source, fixed = (second, first) if leads else (first, second)
    if source is None or fixed is None or is_constant(source) or not is_constant(fixed):
        return None
    tensor = fixed.const_value
    if tensor is None or tensor.dtype not in FLOATS or tensor.size > _LARGEST_CONSTANT:
        return None
    number, one, zero = tensor.numpy().astype(np.float64), np.ones(()), np.zeros(())
    if node.op_type == "Div" and (leads or not number.all()):
        return None
    if node.op_type in ("Mul", "Div"):
        scale, shift = (number if node.op_type == "Mul" else 1 / number), zero
    elif node.op_type == "Add":
        scale, shift = one, number
    else:
        scale, shift = (-one, number) if leads else (one, -number)
    return Step(source, np.asarray(scale), np.asarray(shift), tensor.dtype.numpy())


def _read_norm(node: ir.Node, source_rank: int | None) -> Step | None:
    source, parameters = node.inputs[0], [constant(value) for value in node.inputs[1:]]
    training = attribute(node, "training_mode", 0) or any(v.name for v in node.outputs[1:])
    if training or source is None or source.dtype not in FLOATS or (source_rank or 0) < 2:
        return None
    arrays = [p.astype(np.float64) for p in parameters if p is not None and p.ndim == 1]
    if len(arrays) != 4 or len({array.size for array in arrays}) != 1:
        return None
    gamma, beta, mean, variance = arrays
    shape = (-1, *[1] * ((source_rank or 0) - 2))
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        shift = beta - mean * scale
    assert source.dtype is not None
    return Step(source, scale.reshape(shape), shift.reshape(shape), source.dtype.numpy())


def per_channel(array: Array, channels: int, trailing_axes: int, value_rank: int) -> Array | None:
    """`array` as one number a channel, unless it varies along another axis or adds one."""
    shape = (1,) * (trailing_axes + 1 - array.ndim) + array.shape
    along = shape[-1 - trailing_axes]
    if array.ndim > value_rank or along != array.size or along not in (1, channels):
        return None
    return np.broadcast_to(array.reshape(-1), (channels,))
