"""The one model of a weighted layer: rows[G, R, K] @ matrix[G, K, N] + bias."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import attribute, constant, is_constant
from quantcli.graph.layers.patches import Window
from quantcli.numerics.arrays import Array

QUANTIZED = "it is quantized already"


@dataclass(frozen=True)
class Origin:
    """The largest stored tensor that a constant is computed from."""

    stored: ir.Value
    size: int
    quantized: bool


def is_weight(value: ir.Value | None) -> bool:
    """Whether it is a stored array of floats."""
    tensor = None if value is None else value.const_value
    return tensor is not None and tensor.dtype.is_floating_point() and len(tensor.shape) > 0


@dataclass(frozen=True, eq=False)
class Layer:
    """A node with constant weights, which arrive through the input `operand`.

    A subclass says what its matrix is, in which K runs over (input channel, tap). A node with
    several weights is a layer for each.
    """

    node: ir.Node
    operand: int
    origin: Origin
    weights: int

    # The axis of the input's and the output's channels.
    channel_axis: ClassVar[int] = -1

    @property
    def name(self) -> str:
        return self.node.name or self.node.outputs[0].name or ""

    @property
    def label(self) -> str:
        """Its node's name; for a node's further weights, with the input's number."""
        first = not any(map(is_weight, self.node.inputs[: self.operand]))
        return self.name if first else f"{self.name}:{self.operand}"

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @property
    def input(self) -> ir.Value:
        return self._given(0)

    @property
    def weight(self) -> ir.Value:
        return self._given(self.operand)

    def _given(self, index: int) -> ir.Value:
        value = self.node.inputs[index]
        assert value is not None
        return value

    @property
    def output(self) -> ir.Value:
        return (self.bias_add or self.node).outputs[0]

    @property
    def tensor(self) -> ir.TensorProtocol:
        assert self.origin.stored.const_value is not None
        return self.origin.stored.const_value

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())

    def refusal(self) -> str | None:
        """Why the weight cannot even be stored as codes."""
        if not is_constant(self.weight):
            return "its weight is an input that callers may override"
        if self.origin.quantized:
            return QUANTIZED
        return None if self.weights else "its weight is empty"

    def obstacle(self) -> str | None:
        """Why the layer cannot run on integers."""
        if self.operand == 0:
            return "its constant is the first operand, for which there is no integer kernel"
        if self.tensor.dtype != ir.DataType.FLOAT:
            return f"its weight is {self.tensor.dtype.name.lower()}, which no integer kernel takes"
        return "its weight is a vector" if len(self.shape) < 2 else None

    @property
    def bias(self) -> ir.Value | None:
        """The constant that is added to each output channel."""
        return None

    @property
    def bias_add(self) -> ir.Node | None:
        """The Add that holds the bias, where the operator has no input for one."""
        return None

    @property
    def is_dense(self) -> bool:
        """Whether it is a plain matrix on the input's last axis."""
        return False

    @property
    def is_plain(self) -> bool:
        """Whether the matrix really multiplies rows of the input; else it only groups scales."""
        return self.is_dense

    @property
    def groups(self) -> int:
        return 1

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a convolution that multiplies each position by one matrix."""
        return False

    @property
    def is_depthwise(self) -> bool:
        return self.window is not None and self.shape[:2] == (self.groups, 1)

    @property
    def window(self) -> Window | None:
        return None

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel) if self.window else 1

    @property
    def output_axis(self) -> int:
        return len(self.shape) - 1

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """In which one scale for each output broadcasts over the `stored` weight."""
        return (-1, *(1,) * (0 if self.is_dense else len(self.shape) - 1 - self.output_axis))

    @property
    def depth(self) -> int:
        """K: how many products an output sums."""
        return self.weights // self.shape[self.output_axis]

    def matrix(self) -> Array:
        """The weight as [G, K, N], with any alpha applied."""
        stored = self.tensor.numpy()
        if (alpha := attribute(self.node, "alpha", 1.0)) != 1:
            stored = stored * np.float32(alpha)
        return self._grouped(stored, self.output_axis)

    def as_matrix(self, stored: Array) -> Array:
        """The inverse of `stored`."""
        return self._grouped(stored, 1 if self.is_dense else self.output_axis)

    def _grouped(self, stored: Array, output_axis: int) -> Array:
        by_output = np.moveaxis(stored, output_axis, 0)
        return by_output.reshape(self.groups, len(by_output) // self.groups, -1).transpose(0, 2, 1)

    def stored(self, matrix: Array) -> Array:
        """The inverse of `matrix`; dense layers come out as [K, N], whatever transB was."""
        if self.is_dense:
            return np.ascontiguousarray(matrix[0])
        axis = self.output_axis
        moved = (self.shape[axis], *self.shape[:axis], *self.shape[axis + 1 :])
        return np.ascontiguousarray(np.moveaxis(matrix.transpose(0, 2, 1).reshape(moved), 0, axis))

    def bias_vector(self) -> Array | None:
        """One bias for each output channel, with any beta applied."""
        stored = constant(self.bias)
        if stored is None:
            return None
        scaled = stored.reshape(-1) * np.float32(attribute(self.node, "beta", 1.0))
        return np.broadcast_to(scaled, self.shape[self.output_axis])

    def along_k(self, per_channel: Array) -> Array:
        """One value for each input channel, spread to [G, K]."""
        return np.repeat(per_channel.reshape(self.groups, -1), self.taps, axis=1)

    def runs(self) -> Array | None:
        """Rows of k in the order in which integer kernels add them; None if not in pairs."""
        return None

    def partners(self) -> Array | None:
        """For each k, the k that integer kernels add it to; itself if there is none."""
        if (runs := self.runs()) is None:
            return None
        even = runs.shape[1] // 2 * 2
        first, second = runs[:, 0:even:2], runs[:, 1:even:2]
        partners = np.arange(self.depth)
        partners[first], partners[second] = second, first
        return partners
