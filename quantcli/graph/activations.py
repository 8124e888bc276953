"""What the activation functions that read a tensor make of its range."""

import math

import onnx_ir as ir

from quantcli.graph.edit import attribute, constant, is_op, operand, sole_consumer
from quantcli.numerics.arrays import UNBOUNDED, Span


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
