"""Back from onnxruntime's fused operators, which hide their weights from a quantizer."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from quantcli.fusion.contrib import CONV_ACTIVATIONS, DOMAIN, GEMM_ACTIVATIONS
from quantcli.fusion.rewriter import Rewriter
from quantcli.graph.edit import attribute, constant, operand
from quantcli.graph.opset import raise_opset
from quantcli.graph.shapes import dimensions, infer_shapes
from quantcli.system.errors import ModelError

_REMEDY = "Start from the model as it was before onnxruntime's optimizer or --runtime-operators."
_LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
_OTHER_WEIGHTED = ("NhwcConv", "NhwcFusedConv", "GemmFastGelu", "FusedMatMulActivation")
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

    def refusal(self, why: str) -> ModelError:
        what = f"{self.node.name!r} is onnxruntime's {self.node.op_type}"
        return ModelError(f"{what}, which cannot be quantized or undone: {why}. {_REMEDY}")


def to_standard(model: ir.Model) -> ir.Model:
    """An equal model whose weighted layers are standard operators; `model` if they already are."""
    if not any(_is_fused(node) for node in model.graph.all_nodes()):
        return model
    model = raise_opset(model, 11).clone()
    rewriter = Rewriter(model)
    for node in [node for node in model.graph.all_nodes() if _is_fused(node)]:
        spelling = _Spelling(rewriter, node)
        if node.domain != DOMAIN or node.op_type not in _UNDO:
            raise spelling.refusal("it has no standard form")
        rewriter.take_over(node.outputs[0], _UNDO[node.op_type](spelling))
        rewriter.prune(node)
    if all(node.domain != DOMAIN for node in model.graph.all_nodes()):
        model.opset_imports.pop(DOMAIN, None)
    infer_shapes(model)
    return model


def _is_fused(node: ir.Node) -> bool:
    if node.domain == DOMAIN and node.op_type == "MultiHeadAttention":
        return _attention_obstacle(node) is None  # it holds no weight, so it may also stay
    fused = node.domain == DOMAIN and node.op_type in (*_UNDO, *_OTHER_WEIGHTED)
    return fused or node.domain in _LAYOUT_DOMAINS


def _own_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: a for name, a in node.attributes.items() if not name.startswith("activation")}


def _activate(spelling: _Spelling, value: ir.Value, parameters: dict[str, float]) -> ir.Value:
    kind = attribute(spelling.node, "activation", "")
    if kind == "Clip":
        return spelling.op(kind, value, *(spelling.number(x, k) for k, x in parameters.items()))
    if kind and kind not in GEMM_ACTIVATIONS:
        raise spelling.refusal(f"its activation {kind} is unknown")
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
    if attribute(node, "transBatchA", 0) or attribute(node, "transBatchB", 0):
        raise spelling.refusal("it transposes batch axes")
    for value, flag in zip(node.inputs, ("transA", "transB"), strict=True):
        count = len(dimensions(value) or ())
        if attribute(node, flag, 0) and count != 1:
            if not count:
                raise spelling.refusal("the rank of its input is unknown")
            value = spelling.op("Transpose", value, perm=[*range(count - 2), count - 1, count - 2])
        operands.append(value)
    value, alpha = spelling.layer("MatMul", *operands), attribute(node, "alpha", 1.0)
    return value if alpha == 1 else spelling.op("Mul", value, spelling.number(alpha, "alpha"))


def _attention_obstacle(node: ir.Node) -> str | None:
    extras = [v for index, v in enumerate(node.inputs) if index > 2 and index != _BIAS_INPUT]
    options = ("unidirectional", "do_rotary", "past_present_share_buffer")
    if any(extras) or any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        return "it has a padding mask or a cache"
    if any(attribute(node, name, 0) for name in options):
        return "it is causal or rotary"
    if node.op_type == "Attention":
        return None if constant(node.inputs[1]) is not None else "its weight is not a constant"
    sizes = {(dimensions(operand(node, i)) or [None] * 3)[2:] == _width(node) for i in range(3)}
    return None if sizes == {True} and isinstance(_width(node)[0], int) else "its layout is unusual"


def _width(node: ir.Node) -> list[Any]:
    return (dimensions(node.inputs[0]) or [])[2:3] or [None]


def _projections(spelling: _Spelling) -> tuple[list[ir.Value], list[int]]:
    node = spelling.node
    weight, bias = constant(node.inputs[1]), constant(operand(node, 2))
    if weight is None or (bias is None and operand(node, 2) is not None):
        raise spelling.refusal("its bias is not a constant")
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
    if (obstacle := _attention_obstacle(node)) is not None:
        raise spelling.refusal(obstacle)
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


_UNDO: dict[str, Callable[[_Spelling], ir.Value]] = {
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "Attention": _attention,
    "MultiHeadAttention": _attention,
}
