"""Every weighted operator seen as the same thing: rows[G, R, K] @ matrix[G, K, N] + bias."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.calibration.patches import Window
from quantcli.core.samples import Array
from quantcli.graph.edit import attribute, constant, is_constant, is_op, operand, sole_consumer

LAYER_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul")
WEIGHTLESS = "it multiplies two activations, and has no weight"


@dataclass(frozen=True, eq=False)
class Layer:
    """A node with a constant weight. K runs over (input channel, tap), as Conv stores it."""

    node: ir.Node
    weight: ir.Value
    shape: tuple[int, ...]
    bias: ir.Value | None
    # The Add that holds a MatMul's bias.
    bias_add: ir.Node | None

    @property
    def name(self) -> str:
        return self.node.name or ""

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @property
    def input(self) -> ir.Value:
        value = self.node.inputs[0]
        assert value is not None
        return value

    @property
    def output(self) -> ir.Value:
        return (self.bias_add or self.node).outputs[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        return self.op_type in ("Gemm", "MatMul") and len(self.shape) == 2

    @property
    def is_plain(self) -> bool:
        """Whether the matrix really multiplies rows of the input; else it only groups scales."""
        return self.is_dense or self.op_type == "Conv"

    @property
    def channel_axis(self) -> int:
        return -1 if self.op_type in ("Gemm", "MatMul") else 1

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1)) if self.op_type == "Conv" else 1

    @property
    def taps(self) -> int:
        return math.prod(self.shape[2:]) if self.op_type == "Conv" else 1

    @property
    def window(self) -> Window | None:
        return Window.of(self.node, self.shape[2:]) if self.op_type == "Conv" else None

    @property
    def output_axis(self) -> int:
        """The weight's axis that runs over output channels."""
        if self.op_type == "Conv" or attribute(self.node, "transB", 0):
            return 0
        return 1 if self.op_type == "ConvTranspose" else len(self.shape) - 1

    def matrix(self) -> Array:
        """The weight as [G, K, N], with Gemm's alpha applied."""
        stored = constant(self.weight)
        assert stored is not None
        if (alpha := attribute(self.node, "alpha", 1.0)) != 1:
            stored = stored * np.float32(alpha)
        by_output = np.moveaxis(stored, self.output_axis, 0)
        return by_output.reshape(self.groups, len(by_output) // self.groups, -1).transpose(0, 2, 1)

    def stored(self, matrix: Array) -> Array:
        """The inverse of `matrix`; dense layers come out as [K, N], whatever transB was."""
        if self.is_dense:
            return np.ascontiguousarray(matrix[0])
        axis = self.output_axis
        moved = (self.shape[axis], *self.shape[:axis], *self.shape[axis + 1 :])
        return np.ascontiguousarray(np.moveaxis(matrix.transpose(0, 2, 1).reshape(moved), 0, axis))

    def bias_vector(self) -> Array | None:
        """One bias for each output channel, with Gemm's beta applied."""
        stored = constant(self.bias)
        if stored is None:
            return None
        scaled = stored.reshape(-1) * np.float32(attribute(self.node, "beta", 1.0))
        return np.broadcast_to(scaled, self.shape[self.output_axis])

    def along_k(self, per_channel: Array) -> Array:
        """One value for each input channel, spread to [G, K]."""
        return np.repeat(per_channel.reshape(self.groups, -1), self.taps, axis=1)

    def partners(self) -> Array | None:
        """For each k, the k that integer kernels add it to; itself if there is none."""
        if self.op_type == "ConvTranspose":
            return None
        if self.op_type == "Conv" and self.shape[:2] == (self.groups, 1):
            return None  # the depthwise kernel widens before it adds
        size = self.size // self.shape[self.output_axis]
        if self.is_plain:  # kernels run over (tap, input channel)
            runs = np.arange(size).reshape(-1, self.taps).T.reshape(1, -1)
        else:
            runs = np.arange(size).reshape(-1, self.shape[-2])
        even = runs.shape[1] // 2 * 2
        first, second = runs[:, 0:even:2], runs[:, 1:even:2]
        partners = np.arange(size)
        partners[first], partners[second] = second, first
        return partners


def read_layer(node: ir.Node) -> Layer | str:
    """The layer that `node` is, or the reason why it is none."""
    weight, bias = operand(node, 1), operand(node, 2)
    if weight is None or weight.const_value is None or not is_constant(weight):
        if is_constant(operand(node, 0)):
            return "its constant is the first operand, for which there is no integer kernel"
        if weight is not None and weight.is_initializer():
            return "its weight is an input that callers may override"
        return WEIGHTLESS
    tensor = weight.const_value
    shape = tuple(tensor.shape.numpy())
    if tensor.dtype != ir.DataType.FLOAT:
        return f"its weight is {tensor.dtype.name.lower()}, not float32 or float16"
    if len(shape) < 2 or tensor.size == 0:
        return "its weight is a vector or empty"
    if attribute(node, "transA", 0):
        return "its input is transposed (transA)"
    if node.op_type == "Conv" and bias is not None and not is_constant(bias):
        return "its bias is computed at run time"
    if node.op_type == "MatMul":
        return Layer(node, weight, shape, *_following_bias(node, shape[-1]))
    if node.op_type == "Gemm" and not _is_row(bias, 2):
        bias = None
    return Layer(node, weight, shape, None if node.op_type == "ConvTranspose" else bias, None)


def _following_bias(node: ir.Node, width: int) -> tuple[ir.Value | None, ir.Node | None]:
    add = sole_consumer(node.outputs[0])
    if add is not None and is_op(add, "Add"):
        for value in add.inputs:
            if value is not None and _is_row(value, 1) and value.shape == (width,):
                return value, add
    return None, None


def _is_row(value: ir.Value | None, max_rank: int) -> bool:
    content = constant(value)
    return (
        content is not None
        and content.ndim <= max_rank
        and math.prod(content.shape[:-1]) == 1
        and bool(np.isfinite(content).all())
    )
