"""The weighted layers of any model, float or quantized, by whichever tool."""

from dataclasses import dataclass

import onnx_ir as ir

from quantcli.graph.edit import operand, subgraphs

# Which inputs of each operator can hold its weights.
FLOAT_OPS = {
    "Conv": (1,),
    "ConvTranspose": (1,),
    "FusedConv": (1,),
    "Gemm": (1, 0),
    "FusedGemm": (1, 0),
    "MatMul": (1, 0),
    "FusedMatMul": (1, 0),
    "Einsum": (1, 0),
    "Attention": (1,),
    "LSTM": (1, 2),
    "GRU": (1, 2),
    "RNN": (1, 2),
}
INTEGER_OPS = {
    "QLinearConv": (3,),
    "QLinearConvTranspose": (3,),
    "QLinearMatMul": (3, 0),
    "QGemm": (3, 0),
    "ConvInteger": (1,),
    "MatMulInteger": (1, 0),
    "MatMulIntegerToFloat": (1, 0),
    "DynamicQuantizeMatMul": (1,),
    "DynamicQuantizeLSTM": (1, 2),
    "QAttention": (1,),
}
WEIGHT_ONLY_OPS = {"MatMulNBits": (1,), "MatMulBnb4": (1,), "MatMulFpQ4": (1,)}
_WEIGHT_INPUTS = FLOAT_OPS | INTEGER_OPS | WEIGHT_ONLY_OPS


@dataclass(frozen=True)
class Origin:
    """The largest stored tensor that a constant is computed from."""

    stored: ir.Value
    size: int
    quantized: bool


@dataclass(frozen=True)
class Layer:
    """A node with constant weights. `operand` is the input through which they arrive."""

    node: ir.Node
    operand: int
    origin: Origin
    weights: int

    @property
    def name(self) -> str:
        return self.node.name or self.node.outputs[0].name or ""


def constant_origins(model: ir.Model) -> dict[ir.Value, Origin]:
    """Every value that depends on stored tensors alone."""
    origins = {
        value: Origin(value, tensor.size, tensor.dtype.is_integer() or tensor.dtype.bitwidth <= 8)
        for graph in model.graphs()
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None and tensor.dtype != ir.DataType.STRING
    }
    for node in model.graph.all_nodes():
        given = [value for value in node.inputs if value is not None]
        if given and all(value in origins for value in given) and not any(subgraphs(node)):
            largest = max((origins[value] for value in given), key=lambda origin: origin.size)
            if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
                first = origins[given[0]]
                largest = Origin(first.stored, first.size, quantized=True)
            origins |= dict.fromkeys(node.outputs, largest)
    return origins


def weighted_layers(model: ir.Model) -> list[Layer]:
    """In graph order, subgraphs included."""
    origins = constant_origins(model)
    layers = []
    for node in model.graph.all_nodes():
        found = [
            (index, origins[value])
            for index in _WEIGHT_INPUTS.get(node.op_type, ())
            if (value := operand(node, index)) in origins
        ]
        # With every input constant, the node is folded away when the model is loaded.
        if found and node.outputs[0] not in origins:
            weights = sum(origin.size for _, origin in found)
            if node.op_type in WEIGHT_ONLY_OPS:  # whose weights are packed
                weights = node.attributes.get_int("K", weights) * node.attributes.get_int("N", 1)
            layers.append(Layer(node, *found[0], weights))
    return layers
