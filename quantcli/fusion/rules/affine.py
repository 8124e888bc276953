"""Chains of constant affine steps, as at most one Mul and one Add."""

import math

import numpy as np
import onnx_ir as ir

from quantcli.fusion.matching import bypass, fits_within, is_representable, made_by
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Declined, Edit, Rule, Stage
from quantcli.fusion.steps import ARITHMETIC, NORM, Step, per_channel, read_step
from quantcli.graph.edit import sole_consumer
from quantcli.graph.symbols import rank

# Larger shifts are masks, or are added and taken away again in order to round.
_LARGEST_SHIFT = 4096
_LONGEST_CHAIN = 3  # each node is tried in turn, so what precedes it is two nodes at most


def _neutral(node: ir.Node) -> Edit | None:
    step = read_step(node)
    if step is None or np.any(step.scale != 1) or step.shift.any():
        return None
    same_shape = fits_within(step.scale, step.source) and fits_within(step.shift, step.source)
    return bypass(node.outputs[0], step.source) if same_shape else None


def _affine_chain(node: ir.Node) -> Edit | None:
    if (whole := read_step(node)) is None:
        return None
    nodes, steps = [node], [whole]
    while len(nodes) < _LONGEST_CHAIN and sole_consumer(whole.source) is nodes[-1]:
        before = made_by(whole.source, *ARITHMETIC, NORM)
        if before is None or (step := read_step(before)) is None or _grows(step, whole):
            break
        nodes, steps, whole = [*nodes, before], [*steps, step], step.then(whole)
        if edit := _as_norm(nodes, whole) or _as_arithmetic(nodes, whole):
            _require_harmless(steps, whole)
            return edit
    return _neutral(node)


def _grows(first: Step, second: Step) -> bool:
    """Whether constants along different axes would multiply out into a larger one."""
    shapes = [array.shape for step in (first, second) for array in (step.scale, step.shift)]
    return math.prod(np.broadcast_shapes(*shapes)) > max(map(math.prod, shapes))


def _require_harmless(steps: list[Step], whole: Step) -> None:
    if any(np.abs(step.shift).max(initial=0) > _LARGEST_SHIFT for step in steps):
        raise Declined("a constant is so large that regrouping would change the rounding")
    lost = np.any((whole.scale != 0) & (np.abs(whole.scale) < np.finfo(whole.dtype).tiny))
    if lost or not all(is_representable(a, whole.dtype) for a in (whole.scale, whole.shift)):
        raise Declined(f"the merged constant is out of the range of {whole.dtype.name}")


def _as_norm(nodes: list[ir.Node], whole: Step) -> Edit | None:
    """One BatchNormalization, with mean 0 and variance 1, in place of a chain that holds one."""
    norm = next((node for node in nodes if node.op_type == NORM), None)
    gamma = None if norm is None or norm.inputs[1] is None else norm.inputs[1].const_value
    count = rank(whole.source)
    if norm is None or gamma is None or count is None or count != rank(norm.inputs[0]):
        return None
    scale, shift = (
        per_channel(a, gamma.size, count - 2, count) for a in (whole.scale, whole.shift)
    )
    if scale is None or shift is None or not fits_within(whole.scale, whole.source):
        return None
    contents = {"scale": scale, "bias": shift, "mean": 0 * shift, "variance": 0 * shift + 1}

    def apply(rewriter: Rewriter) -> None:
        inputs = [
            rewriter.constant(content.astype(whole.dtype), f"{norm.name}_{role}")
            for role, content in contents.items()
        ]
        rewriter.replace(nodes[0], NORM, [whole.source, *inputs], norm, epsilon=0.0)

    return Edit(apply)


def _as_arithmetic(nodes: list[ir.Node], whole: Step) -> Edit | None:
    parts = [
        (op_type, array)
        for op_type, array, neutral in (("Mul", whole.scale, 1), ("Add", whole.shift, 0))
        if np.any(array != neutral) or not fits_within(array, whole.source)
    ]
    if not parts:
        return bypass(nodes[0].outputs[0], whole.source)
    if len(parts) >= len(nodes):
        return None

    def apply(rewriter: Rewriter) -> None:
        last, value = nodes[0], whole.source
        for position, (op_type, array) in enumerate(parts, 1):
            fixed = rewriter.constant(array.astype(whole.dtype), f"{last.name}_{op_type}_by")
            if position == len(parts):
                rewriter.replace(last, op_type, [value, fixed])
            else:
                value = rewriter.before(last, op_type, [value, fixed], f"{last.name}_{op_type}")

    return Edit(apply)


RULES = (
    Rule(
        "affine_chain",
        "Constant Mul, Div, Add, Sub and BatchNormalization in a row, and those that do nothing",
        Stage.MERGE,
        (*ARITHMETIC, NORM),
        _affine_chain,
    ),
)
