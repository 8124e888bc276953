"""Back from onnxruntime's fused operators, which hide their weights from a quantizer."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from quantcli.fusion.contrib import CONV_ACTIVATIONS, GEMM_ACTIVATIONS
from quantcli.fusion.rewriter import Rewriter
from quantcli.graph.edit import RUNTIME_DOMAIN, attribute, constant, operand, opset, remove_unused
from quantcli.graph.opset import raise_opset
from quantcli.graph.shapes import dimensions, infer_shapes

LOOKUP = "EmbedLayerNormalization"
_BIAS_INPUT = 5


class _Spelling:
    """The standard nodes that stand in for one fused node."""

    def __init__(self, rewriter: Rewriter, node: ir.Node) -> None:
        self.rewriter, self.node = rewriter, node

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        stem = f"{self.node.name}_{op_type}"
        return self.rewriter.before(self.node, op_type, inputs, stem, "", **attributes)

    def layer(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """The node that inherits the fused one's name."""
        value = self.op(op_type, *inputs, **attributes)
        made = value.producer()
        assert made is not None
        made.name = self.node.name
        return value

    def constant(self, content: Any, role: str) -> ir.Value:
        return self.rewriter.constant(content, f"{self.node.name}_{role}")

    def number(self, content: float, role: str) -> ir.Value:
        dtype = next((v.dtype for v in self.node.inputs if v and v.dtype), ir.DataType.FLOAT)
        with np.errstate(over="ignore"):
            return self.constant(np.array(content).astype(dtype.numpy()), role)


def to_standard(model: ir.Model, op_types: Collection[str] | None = None) -> ir.Model:
    """An equal model with these fused operators undone, or all; `model` if it has none.

    A node that cannot be undone stays, and its weights are still stored in 8 bits.
    """

    def fused_nodes() -> list[ir.Node]:
        nodes = (x for x in model.graph.all_nodes() if x.op_type in (op_types or _UNDO))
        return [node for node in nodes if node.domain == RUNTIME_DOMAIN and _can_undo(node)]

    if not fused_nodes():
        return model
    model = raise_opset(model, 11).clone()
    rewriter = Rewriter(model)
    for node in fused_nodes():
        rewriter.take_over(node.outputs[0], _UNDO[node.op_type](_Spelling(rewriter, node)))
        rewriter.prune(node)
    remove_unused(model)
    if all(node.domain != RUNTIME_DOMAIN for node in model.graph.all_nodes()):
        model.opset_imports.pop(RUNTIME_DOMAIN, None)
    infer_shapes(model)
    return model


def _can_undo(node: ir.Node) -> bool:
    if node.op_type.endswith("Attention"):
        return _is_plain_attention(node)
    if node.op_type == "FusedMatMul":
        flags = zip(node.inputs, ("transA", "transB"), strict=True)
        known = all(dimensions(value) for value, flag in flags if attribute(node, flag, 0))
        return known and not any(attribute(node, f"transBatch{side}", 0) for side in "AB")
    return attribute(node, "activation", "") in ("", "Clip", *GEMM_ACTIVATIONS)


def _own_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: a for name, a in node.attributes.items() if not name.startswith("activation")}


def _activate(spelling: _Spelling, value: ir.Value, parameters: dict[str, float]) -> ir.Value:
    kind = attribute(spelling.node, "activation", "")
    if kind == "Clip":
        return spelling.op(kind, value, *(spelling.number(x, k) for k, x in parameters.items()))
    return spelling.op(kind, value, **parameters) if kind else value


def _conv(spelling: _Spelling) -> ir.Value:
    node = spelling.node
    inputs = [value for value in node.inputs[:3] if value is not None]
    value = spelling.layer("Conv", *inputs, **_own_attributes(node))
    if (residual := operand(node, 3)) is not None:
        value = spelling.op("Add", value, residual)
    names = CONV_ACTIVATIONS.get(attribute(node, "activation"), {})
    given = attribute(node, "activation_params", ())
    return _activate(spelling, value, dict(zip(names, given, strict=False)))


def _gemm(spelling: _Spelling) -> ir.Value:
    node = spelling.node
    value = spelling.layer("Gemm", *node.inputs, **_own_attributes(node))
    defaults = GEMM_ACTIVATIONS.get(attribute(node, "activation"), {})
    parameters = {name: attribute(node, f"activation_{name}", x) for name, x in defaults.items()}
    return _activate(spelling, value, parameters)


def _matmul(spelling: _Spelling) -> ir.Value:
    node, operands = spelling.node, []
    for value, flag in zip(node.inputs, ("transA", "transB"), strict=True):
        count = len(dimensions(value) or ())
        if attribute(node, flag, 0) and count != 1:
            value = spelling.op("Transpose", value, perm=[*range(count - 2), count - 1, count - 2])
        operands.append(value)
    value, alpha = spelling.layer("MatMul", *operands), attribute(node, "alpha", 1.0)
    return value if alpha == 1 else spelling.op("Mul", value, spelling.number(alpha, "alpha"))


def _is_plain_attention(node: ir.Node) -> bool:
    """Whether it has no padding mask, cache or option. Otherwise the fused kernel is the faster."""
    extras = [v for index, v in enumerate(node.inputs) if index > 2 and index != _BIAS_INPUT]
    options = ("unidirectional", "do_rotary", "past_present_share_buffer")
    if any(extras) or any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        return False
    if any(attribute(node, name, 0) for name in options):
        return False
    if node.op_type == "Attention":
        return all(constant(value) is not None for value in node.inputs[1:3] if value)
    sizes = {(dimensions(operand(node, i)) or [None] * 3)[2:] == _width(node) for i in range(3)}
    return sizes == {True} and isinstance(_width(node)[0], int)


def _width(node: ir.Node) -> list[Any]:
    return (dimensions(node.inputs[0]) or [])[2:3] or [None]


def _projections(spelling: _Spelling) -> tuple[list[ir.Value], list[int]]:
    node = spelling.node
    weight, bias = constant(node.inputs[1]), constant(operand(node, 2))
    assert weight is not None
    widths = list(attribute(node, "qkv_hidden_sizes", [weight.shape[1] // 3] * 3))
    parts = []
    for role, stop, width in zip("qkv", np.cumsum(widths), widths, strict=True):
        columns = slice(stop - width, stop)
        part = spelling.op(
            "MatMul", node.inputs[0], spelling.constant(weight[:, columns].copy(), role)
        )
        if bias is not None:
            part = spelling.op("Add", part, spelling.constant(bias[columns].copy(), f"{role}_bias"))
        parts.append(part)
    return parts, widths


def _attention(spelling: _Spelling) -> ir.Value:
    node, op = spelling.node, spelling.op
    packed = node.op_type == "Attention"
    parts, widths = _projections(spelling) if packed else (node.inputs[:3], _width(node) * 3)
    heads = attribute(node, "num_heads")
    orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    query, key, value = (
        op(
            "Transpose",
            op("Reshape", part, spelling.constant([0, 0, heads, width // heads], "heads")),
            perm=order,
        )
        for part, width, order in zip(parts, widths, orders, strict=True)
    )
    scale = attribute(node, "scale", 0) or 1 / math.sqrt(widths[0] // heads)
    scores = op("Mul", op("MatMul", query, key), spelling.number(scale, "scale"))
    if (mask := operand(node, _BIAS_INPUT)) is not None:
        scores = op("Add", scores, mask)
    mixed = op("MatMul", spelling.layer("Softmax", scores, axis=-1), value)
    joined = spelling.constant([0, 0, widths[2]], "joined")
    return op("Reshape", op("Transpose", mixed, perm=orders[0]), joined)


def _lookup(spelling: _Spelling) -> ir.Value:
    """Plain Gathers, which the search for tables can see, and the sum's normalisation."""
    node, op, rewriter = spelling.node, spelling.op, spelling.rewriter
    ids, kinds, words, places, segments, gain, bias, mask, positions = (
        operand(node, index) for index in range(9)
    )
    zero, one = (spelling.constant(np.int64(x), "number") for x in (0, 1))
    shape, rows = op("Shape", ids), spelling.layer("Gather", words, ids)
    if positions is None:
        positions = op("Range", zero, op("Gather", shape, one), one)
    rest = op("Gather", places, op("Expand", positions, shape))
    rest = op("Add", rest, op("Gather", segments, kinds)) if kinds else rest
    lengths, total = (*node.outputs[1:], None, None)[:2]
    if lengths is not None and lengths.name:
        counted = mask or op("Sub", ids, ids)
        if opset(rewriter.model) < 13:
            found = op("ReduceSum", counted, axes=[1], keepdims=0)
        else:
            found = op("ReduceSum", counted, spelling.constant([1], "axes"), keepdims=0)
        rewriter.take_over(lengths, found)
    if total is not None and total.name:
        rewriter.take_over(total, op("Add", rows, rest))
    inputs, epsilon = [rows, rest, gain, bias], attribute(node, "epsilon", 1e-12)
    stem = f"{node.name}_norm"
    return rewriter.before(
        node, "SkipLayerNormalization", inputs, stem, RUNTIME_DOMAIN, epsilon=epsilon
    )


_UNDO: dict[str, Callable[[_Spelling], ir.Value]] = {
    LOOKUP: _lookup,
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "Attention": _attention,
    "MultiHeadAttention": _attention,
}
