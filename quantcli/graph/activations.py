"""What the nodes that read a tensor need of it."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import attribute, constant, is_constant, is_op, operand, sole_consumer
from quantcli.numerics.arrays import UNBOUNDED, Array, Span

_MOVES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Split", "Slice")
_MEANS = ("GlobalAveragePool", "AveragePool", "ReduceMean", "Resize")
# Past the first a Sigmoid is within 1e-5 of its limit, and past the second within 0.25%.
_FLAT_LOGIT, _SURE_LOGIT = 12.0, 6.0
# Where channels compete, the peaks are the result, so a grid reaches this far past those seen.
RANKED_HEADROOM = 1.2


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


@dataclass(frozen=True)
class Demand:
    """What a tensor's readers ask of its range, whatever calibration saw."""

    # Beyond this span every reader is flat, so clipping costs nothing.
    useful: Span = UNBOUNDED
    # This span has to get through, or a score could never reach its threshold.
    needed: Span = (0.0, 0.0)
    # Its channels compete, so any of them may reach what another did.
    ranked: bool = False


def demand_on(value: ir.Value, axis: int | None, inner: Collection[ir.Value], bits: int) -> Demand:
    """`inner` are the values that some layer depends on; the others are results."""
    reads = list(_reads(value, axis))
    spans = [_responds_within(node, read, bits) if node else UNBOUNDED for node, read in reads]
    lows, highs = zip((0.0, 0.0), *spans or [UNBOUNDED], strict=True)
    ends = [node for node, _ in _reads(value, axis, _MEANS)]
    scores = [bool(x and is_op(x, "Sigmoid") and x.outputs[0] not in inner) for x in ends]
    # A layer may depend on a logit in name only, as where boxes and scores are joined and split.
    is_logit = any(scores) and (all(scores) or value not in inner)
    return Demand(
        (min(lows), max(highs)),
        (-_SURE_LOGIT, _SURE_LOGIT) if is_logit else (0.0, 0.0),
        any(x is None or is_op(x, "Softmax", "LogSoftmax", "ArgMax", "TopK") for x in ends),
    )


def _reads(
    value: ir.Value, axis: int | None, also: tuple[str, ...] = ()
) -> Iterator[tuple[ir.Node | None, ir.Value]]:
    """Each node that computes with the numbers in `value`, with its input; None for an output."""
    width = _size(value, axis)
    pending, done = [(value, range(width) if width and axis == 1 else None)], set()
    for read, channels in pending:
        if (read, channels) in done:
            continue
        done.add((read, channels))
        if read.is_graph_output():
            yield None, read
        for node in read.consumers():
            if is_op(node, *_MOVES, *also):
                pending += _moved(node, read, channels)
            elif not is_op(node, "Shape", "Size"):
                yield node, read


def _size(value: ir.Value | None, axis: int | None) -> int | None:
    known = value is not None and axis is not None and len(value.shape or ()) > max(axis, 0)
    size = value.shape[axis] if known and value and value.shape and axis is not None else None
    return size if isinstance(size, int) else None


def _moved(
    node: ir.Node, read: ir.Value, channels: range | None
) -> Iterator[tuple[ir.Value, range | None]]:
    """The outputs that hold these places of axis 1, and where; None if that is not known."""
    along = attribute(node, "axis", 0) % len(read.shape or [0]) == 1
    sizes = [_size(x, 1) for x in (node.inputs if node.op_type == "Concat" else node.outputs)]
    if channels is None or None in sizes or node.op_type not in ("Concat", "Split", "Reshape"):
        yield from ((output, None) for output in node.outputs)
    elif not along:
        yield from ((x, channels if _size(x, 1) == _size(read, 1) else None) for x in node.outputs)
    elif node.op_type == "Concat":
        for start, given in zip(np.cumsum([0, *sizes]).tolist(), node.inputs, strict=False):
            if given is read:
                yield node.outputs[0], range(start + channels.start, start + channels.stop)
    else:
        starts = np.cumsum([0, *sizes]).tolist()
        for start, stop, output in zip(starts, starts[1:], node.outputs, strict=False):
            if part := range(max(channels.start - start, 0), min(channels.stop, stop) - start):
                yield output, part


def _responds_within(node: ir.Node, value: ir.Value, bits: int) -> Span:
    if is_op(node, "Relu"):
        return 0.0, math.inf
    if is_op(node, "HardSwish"):
        return -3.0, math.inf
    if is_op(node, "Gelu"):
        return -5.0, math.inf  # |gelu(-5)| < 2e-6
    if is_op(node, "Sigmoid") and is_gate(node, value):
        # |silu(-5)| < 0.034, which is about one step at 8 bits, and |silu(-8)| < 0.003.
        return -5.0 if bits <= 8 else -8.0, math.inf
    if is_op(node, "HardSigmoid") and (alpha := attribute(node, "alpha", 0.2)) > 0:
        beta = attribute(node, "beta", 0.5)
        return -beta / alpha, (1 - beta) / alpha
    if is_op(node, "Sigmoid") and not any(is_op(x, "Log") for x in node.outputs[0].consumers()):
        return -_FLAT_LOGIT, _FLAT_LOGIT
    if is_op(node, "Mul"):
        for gate in (other.producer() for other in node.inputs if other is not None):
            if gate is not None and is_gate(gate, value):
                return _responds_within(gate, value, bits)[0], math.inf
    return UNBOUNDED


def is_gate(node: ir.Node, value: ir.Value) -> bool:
    """Whether `node` is the second factor of x * sigmoid(x)."""
    product = sole_consumer(node.outputs[0]) if is_op(node, "Sigmoid", "HardSigmoid") else None
    gates = product is not None and is_op(product, "Mul") and value in product.inputs
    return gates and node.inputs[0] is value


def slope_after(value: ir.Value) -> Callable[[Array], Array] | None:
    """About how steep the activation function that reads `value` is, if one does."""
    result, (low, high) = absorbed_clamp(value)
    if result is not value:
        return lambda x: ((x > low) & (x < high)).astype(np.float32)
    readers = value.consumers()
    if any(is_op(x, "Gelu", "HardSwish") or is_gate(x, value) for x in readers):
        steepness = 0.85 if is_op(readers[0], "Gelu") else 0.5

        def gated(x: Array) -> Array:
            half = x * np.float32(steepness)
            gate = np.tanh(half)
            return np.asarray((1 + gate) * (1 + half * (1 - gate)) / 2)

        return gated
    return None


def spectrum_reader(value: ir.Value) -> str | None:
    """Log or Sqrt, if `value` is part of a spectrum that goes there. Its quiet bands then count."""
    pending, found = [(value, False)], set()
    for read, squared in pending:
        for node in (node for node, _ in _reads(read, None) if node):
            first, second = operand(node, 0), operand(node, 1)
            fixed = constant(second)
            if is_op(node, "Log") or (is_op(node, "Sqrt") and squared):
                found.add(node.op_type)
            square = is_op(node, "Pow") or (is_op(node, "Mul") and first is second)
            weighs = (
                is_op(node, "MatMul", "Conv") and fixed is not None and fixed.min(initial=0) >= 0
            )
            keeps = is_op(node, "Sqrt", "Abs", "Clip", "Max", "Relu") or weighs
            sums = is_op(node, "Add", "Mul", "ReduceSum") and (squared or fixed is not None)
            if (square or keeps or sums) and (
                step := (node.outputs[0], squared or square)
            ) not in pending:
                pending.append((step[0], step[1] and not is_op(node, "ReduceSum")))
    return min(found, default=None)


def is_angle(value: ir.Value) -> bool:
    """Whether only Sin and Cos read `value`, as it is or after a constant scale or shift.

    A value that has other readers too is an ordinary activation, as in Snake's `x + sin(x)²`.
    """
    readers = [node for node, _ in _reads(value, None)]
    return bool(readers) and all(node is not None and _takes_angle(node) for node in readers)


def _takes_angle(node: ir.Node) -> bool:
    if is_op(node, "Mul", "Add") and any(map(is_constant, node.inputs)):
        return is_angle(node.outputs[0])
    return is_op(node, "Sin", "Cos")
