"""What is known about the operators between layers."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from quantcli.calibration.plan import UNBOUNDED, Span
from quantcli.graph.edit import attribute, constant, is_op, operand, sole_consumer


@dataclass(frozen=True)
class Traits:
    """How an operator behaves on integers."""

    # Worth quantizing between two layers; the others are quantized only on request.
    smart: bool = False
    # It only moves or picks values, so its output keeps its input's grid.
    passes_codes: bool = False
    # f(s x) = s f(x) for a positive scale s on each channel.
    keeps_channels: bool = False
    # Every input is data, not just the first.
    variadic: bool = False


OPERATORS = {
    "Add": Traits(smart=True, keeps_channels=True, variadic=True),
    "Concat": Traits(smart=True, keeps_channels=True, variadic=True),
    "AveragePool": Traits(smart=True, keeps_channels=True),
    "GlobalAveragePool": Traits(smart=True, keeps_channels=True),
    "LeakyRelu": Traits(smart=True, keeps_channels=True),
    "MaxPool": Traits(smart=True, keeps_channels=True, passes_codes=True),
    "Resize": Traits(smart=True, keeps_channels=True, passes_codes=True),
    "Mul": Traits(variadic=True),
    "MatMul": Traits(variadic=True),
    "Sigmoid": Traits(),
    "Softmax": Traits(),
    "Relu": Traits(),
    "Clip": Traits(),
    **dict.fromkeys(
        ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"), Traits(passes_codes=True)
    ),
}


def data_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The inputs that carry activations, by position."""
    inputs = node.inputs if OPERATORS[node.op_type].variadic else node.inputs[:1]
    return {index: value for index, value in enumerate(inputs) if value is not None}


def has_integer_form(node: ir.Node) -> bool:
    """Whether `node` can run between a DequantizeLinear and a QuantizeLinear."""
    if not is_op(node, *OPERATORS) or len(node.outputs) != 1:
        return False
    if node.op_type == "Resize" and (
        attribute(node, "mode", "nearest") != "nearest"
        or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    ):
        return False
    return all(value.dtype == ir.DataType.FLOAT for value in data_inputs(node).values())


def absorbed_clamp(value: ir.Value) -> tuple[ir.Value, Span]:
    """The output of a Relu or Clip that a quantizer on `value` can stand in for, and its limits."""
    node = sole_consumer(value)
    if node is not None and is_op(node, "Relu"):
        return node.outputs[0], (0.0, math.inf)
    if node is not None and is_op(node, "Clip") and node.inputs[0] is value:
        low, high = _limit(node, 1, -math.inf), _limit(node, 2, math.inf)
        if low <= 0 < high:
            return node.outputs[0], (low, high)
    return value, UNBOUNDED


def _limit(clip: ir.Node, index: int, default: float) -> float:
    if operand(clip, index) is None:
        return default
    content = constant(operand(clip, index))
    return math.nan if content is None else float(content.reshape(-1)[0])


def useful_span(value: ir.Value) -> Span:
    """The span outside which no reader of `value` can tell one number from another."""
    spans = [_responds_within(node, value) for node in value.consumers()]
    if value.is_graph_output() or not spans:
        return UNBOUNDED
    return min(0.0, *(low for low, _ in spans)), max(0.0, *(high for _, high in spans))


def _responds_within(node: ir.Node, value: ir.Value) -> Span:
    if is_op(node, "Relu"):
        return 0.0, math.inf
    if is_op(node, "HardSwish"):
        return -3.0, math.inf
    if is_op(node, "Gelu"):
        return -5.0, math.inf  # |gelu(-5)| < 2e-6
    if is_op(node, "HardSigmoid") and (alpha := attribute(node, "alpha", 0.2)) > 0:
        beta = attribute(node, "beta", 0.5)
        return -beta / alpha, (1 - beta) / alpha
    if is_op(node, "Mul"):  # x * HardSigmoid(x)
        for gate in (other.producer() for other in node.inputs if other is not None):
            if gate is not None and is_op(gate, "HardSigmoid") and gate.inputs[0] is value:
                return _responds_within(gate, value)[0], math.inf
    return UNBOUNDED
