"""Folding a factor or a bias into a weighted layer, channel by channel."""

import numpy as np
import onnx_ir as ir

from quantcli.fusion.matching import FLOATS, is_representable
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Declined
from quantcli.graph.edit import attribute, constant, is_constant, is_op, operand
from quantcli.graph.layers import Layer, read_layer
from quantcli.graph.shapes import rank
from quantcli.numerics.arrays import Array

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# Layers that share a weight may each get a copy of a moderate one; a table stays one.
_FREE_COPY_BYTES, _LARGEST_COPY_BYTES = 4096, 1 << 20


def foldable(node: ir.Node) -> Layer | None:
    """The layer that `node` is, if its weight is a float constant that starts with its channels."""
    layer = read_layer(node) if is_op(node, *LAYERS) and is_constant(operand(node, 1)) else None
    if layer is None or layer.tensor.dtype not in FLOATS or not layer.weights:
        return None
    return layer if layer.is_dense or (layer.channel_axis == 1 and len(layer.shape) > 2) else None


def rank_of(layer: Layer) -> int:
    """Of the input and the output; at least this, where it is unknown."""
    return (rank(layer.input) or 1) if layer.op_type == "MatMul" else len(layer.shape)


def channels(layer: Layer, output: bool) -> int:
    if output == (layer.output_axis == 0):
        return layer.shape[0]
    return layer.shape[1] * int(attribute(layer.node, "group", 1))


def as_factor(layer: Layer, scale: Array, output: bool) -> Array:
    """One number for each output or input channel, laid out to multiply the weight."""
    ones, groups = (1,) * (len(layer.shape) - 2), attribute(layer.node, "group", 1)
    if output == (layer.output_axis == 0):
        return scale.reshape(-1, 1, *ones)
    rows = np.repeat(scale.reshape(groups, -1), layer.shape[0] // groups if groups > 1 else 1, 0)
    return rows.reshape(*rows.shape, *ones)


def addend(layer: Layer) -> Array:
    """What is added to the products, in float64."""
    value = operand(layer.node, 2)
    content = np.zeros(()) if value is None else constant(value)
    if content is None:
        raise Declined(f"the bias of {layer.op_type} is not a constant")
    return np.asarray(content.astype(np.float64) * attribute(layer.node, "beta", 1.0))


def require_scalable(layer: Layer, factor: Array) -> None:
    """Decline if multiplying the weight would overflow it or store a large one twice."""
    if np.all(factor == 1):
        return
    tensor = layer.tensor
    if tensor.nbytes > _FREE_COPY_BYTES and len(readers := layer.weight.consumers()) > 1:
        large = tensor.nbytes > _LARGEST_COPY_BYTES
        if large or not all(is_op(reader, *LAYERS) for reader in readers):
            raise Declined("the weight is shared, and a copy would make the file larger")
    require_finite(layer, factor)
    if tensor.dtype == ir.DataType.FLOAT16:
        require_finite(layer, np.abs(factor).max() * float(np.abs(tensor.numpy()).max()))


def require_finite(layer: Layer, array: Array) -> None:
    dtype = layer.tensor.dtype.numpy()
    if not is_representable(array, dtype):
        raise Declined(f"the folded values would not be finite in {dtype.name}")


def set_bias(layer: Layer, rewriter: Rewriter, bias: Array) -> None:
    if operand(layer.node, 2) is None and not bias.any():
        return
    layer.node.attributes.pop("beta", None)
    rewriter.set_constant(layer.node, 2, bias.astype(layer.tensor.dtype.numpy()), "bias")
