"""The weighted layers of any model, float or quantized, by whichever tool."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from quantcli.graph.edit import operand, subgraphs
from quantcli.graph.layers.conv import Conv, ConvTranspose
from quantcli.graph.layers.dense import Gemm, MatMul
from quantcli.graph.layers.layer import Layer, Origin, is_weight
from quantcli.graph.layers.stored import Einsum, Stored, StoredFilters, StoredProduct

__all__ = [
    "KINDS",
    "Layer",
    "constant_origins",
    "kernel_of",
    "read_layer",
    "stored_layers",
    "weighted_layers",
]


@dataclass(frozen=True)
class Kind:
    """The inputs that can hold an operator's weights, and how it computes.

    `layer` reads it for an integer kernel, and `stored` reads a weight that is only stored small.
    """

    operands: tuple[int, ...]
    kernel: Literal["float", "integer", "weight_only"] = "float"
    layer: type[Layer] = Layer
    stored: type[Stored] = Stored


_FUSED_CONVS = ("FusedConv", "NhwcConv", "NhwcFusedConv", "DeformConv")
_FUSED_PRODUCTS = ("FusedGemm", "FusedMatMul", "FusedMatMulActivation", "GemmFastGelu")
KINDS = {
    "Conv": Kind((1,), layer=Conv, stored=StoredFilters),
    "ConvTranspose": Kind((1,), layer=ConvTranspose, stored=StoredFilters),
    "Gemm": Kind((1, 0), layer=Gemm, stored=StoredProduct),
    "MatMul": Kind((1, 0), layer=MatMul, stored=StoredProduct),
    **dict.fromkeys(_FUSED_CONVS, Kind((1,), stored=StoredFilters)),
    **dict.fromkeys(_FUSED_PRODUCTS, Kind((1, 0), stored=StoredProduct)),
    "Attention": Kind((1,), stored=StoredProduct),
    "Einsum": Kind((1, 0, 2, 3), stored=Einsum),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), Kind((1, 2))),
    "MoE": Kind((2, 4, 6)),
    **dict.fromkeys(("QLinearConv", "QLinearConvTranspose"), Kind((3,), "integer")),
    **dict.fromkeys(("QLinearMatMul", "QGemm"), Kind((3, 0), "integer")),
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat"), Kind((1, 0), "integer")),
    **dict.fromkeys(("ConvInteger", "DynamicQuantizeMatMul", "QAttention"), Kind((1,), "integer")),
    "DynamicQuantizeLSTM": Kind((1, 2), "integer"),
    **dict.fromkeys(("MatMulNBits", "MatMulBnb4", "MatMulFpQ4"), Kind((1,), "weight_only")),
}


def kernel_of(node: ir.Node) -> str | None:
    """How the operator computes, if it can hold weights."""
    return KINDS[node.op_type].kernel if node.op_type in KINDS else None


def read_layer(node: ir.Node, origins: Mapping[ir.Value, Origin] | None = None) -> Layer | None:
    """The layer that `node` is. Without `origins`, its weight has to be an initializer."""
    if (kind := KINDS.get(node.op_type)) is None:
        return None
    found = [
        (index, origin)
        for index in kind.operands
        if (value := operand(node, index))
        and (origin := _stored(value) if origins is None else origins.get(value))
    ]
    if not found:
        return None
    weights = sum(origin.size for _, origin in found)
    if kind.kernel == "weight_only":  # whose weights are packed
        weights = node.attributes.get_int("K", weights) * node.attributes.get_int("N", 1)
    reader = Layer if node.domain else kind.layer
    return reader(node, *found[0], weights if reader is Layer else found[0][1].size)


def stored_layers(node: ir.Node, why: str = "") -> list[Layer]:
    """Each float weight of `node`, as a layer that computes in float."""
    kind = KINDS[node.op_type]
    weights = ((index, operand(node, index)) for index in sorted(kind.operands))
    return [
        kind.stored(node, index, origin, origin.size, why)
        for index, value in weights
        if value and is_weight(value) and (origin := _stored(value))
    ]


def weighted_layers(model: ir.Model) -> list[Layer]:
    """In graph order, subgraphs included."""
    origins = constant_origins(model)
    # With every input constant, a node is folded away when the model is loaded.
    nodes = (node for node in model.graph.all_nodes() if node.outputs[0] not in origins)
    return [layer for node in nodes if (layer := read_layer(node, origins))]


def constant_origins(model: ir.Model) -> dict[ir.Value, Origin]:
    """Every value that depends on stored tensors alone."""
    stored = (value for graph in model.graphs() for value in graph.initializers.values())
    origins = {value: origin for value in stored if (origin := _stored(value))}
    for node in model.graph.all_nodes():
        given = [value for value in node.inputs if value is not None]
        if given and all(value in origins for value in given) and not any(subgraphs(node)):
            largest = max((origins[value] for value in given), key=lambda origin: origin.size)
            if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
                first = origins[given[0]]
                largest = Origin(first.stored, first.size, quantized=True)
            origins |= dict.fromkeys(node.outputs, largest)
    return origins


def _stored(value: ir.Value) -> Origin | None:
    if (tensor := value.const_value) is None or tensor.dtype == ir.DataType.STRING:
        return None
    return Origin(value, tensor.size, tensor.dtype.is_integer() or tensor.dtype.bitwidth <= 8)
