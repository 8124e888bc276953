"""Conv, ConvTranspose, Gemm and MatMul with a constant weight, seen channel by channel."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.core.samples import Array
from quantcli.fusion.matching import FLOATS, is_representable
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Declined
from quantcli.graph.edit import attribute, constant, is_constant, is_op, operand
from quantcli.graph.shapes import rank

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# Layers that share a weight may each get a copy of a moderate one; a table stays one.
_FREE_COPY_BYTES, _LARGEST_COPY_BYTES = 4096, 1 << 20


@dataclass(frozen=True)
class Layer:
    """A weight's first two axes are the channels: out then in, or the reverse."""

    node: ir.Node
    weight: ir.TensorProtocol
    outputs_first: bool
    groups: int

    @property
    def spatial_axes(self) -> int:
        return len(self.weight.shape) - 2

    @property
    def rank(self) -> int:
        """Of the input and the output; at least this, where it is unknown."""
        if self.node.op_type == "MatMul":
            return rank(self.node.inputs[0]) or 1
        return len(self.weight.shape)

    def channels(self, output: bool) -> int:
        first, second = self.weight.shape.numpy()[:2]
        return first if output == self.outputs_first else second * self.groups

    def factor(self, scale: Array, output: bool) -> Array:
        """One number for each output or input channel, laid out to multiply the weight."""
        ones = (1,) * self.spatial_axes
        if output == self.outputs_first:
            return scale.reshape(-1, 1, *ones)
        if self.groups == 1:
            return scale.reshape(1, -1, *ones)
        rows = self.weight.shape.numpy()[0] // self.groups
        return np.repeat(scale.reshape(self.groups, -1), rows, 0).reshape(
            rows * self.groups, -1, *ones
        )

    def bias(self) -> Array:
        """What is added to the products, in float64."""
        value = operand(self.node, 2)
        content = np.zeros(()) if value is None else constant(value)
        if content is None:
            raise Declined(f"the bias of {self.node.op_type} is not a constant")
        return np.asarray(content.astype(np.float64) * attribute(self.node, "beta", 1.0))

    def require_scalable(self, factor: Array) -> None:
        """Decline if multiplying the weight would overflow it or store a large one twice."""
        if np.all(factor == 1):
            return
        value, dtype = self.node.inputs[1], self.weight.dtype.numpy()
        assert value is not None
        if self.weight.nbytes > _FREE_COPY_BYTES and len(readers := value.consumers()) > 1:
            large = self.weight.nbytes > _LARGEST_COPY_BYTES
            if large or not all(is_op(reader, *LAYERS) for reader in readers):
                raise Declined("the weight is shared, and a copy would make the file larger")
        self.require_finite(factor)
        if dtype == np.float16 and self.weight.size:
            self.require_finite(np.abs(factor).max() * float(np.abs(self.weight.numpy()).max()))

    def require_finite(self, array: Array) -> None:
        dtype = self.weight.dtype.numpy()
        if not is_representable(array, dtype):
            raise Declined(f"the folded values would not be finite in {dtype.name}")

    def set_bias(self, rewriter: Rewriter, bias: Array) -> None:
        if operand(self.node, 2) is None and not bias.any():
            return
        self.node.attributes.pop("beta", None)
        rewriter.set_constant(self.node, 2, bias.astype(self.weight.dtype.numpy()), "bias")


def read_layer(node: ir.Node) -> Layer | None:
    """The layer that `node` is, if its weight is a constant of floats in the usual layout."""
    value = operand(node, 1)
    weight = value.const_value if value is not None and is_constant(value) else None
    if weight is None or weight.dtype not in FLOATS or not is_op(node, *LAYERS):
        return None
    dense = node.op_type in ("Gemm", "MatMul")
    if dense != (len(weight.shape) == 2) or len(weight.shape) < 2 or weight.size == 0:
        return None
    outputs_first = node.op_type == "Conv" or bool(attribute(node, "transB", 0))
    return Layer(node, weight, outputs_first, attribute(node, "group", 1))
