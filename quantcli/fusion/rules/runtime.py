"""onnxruntime's FusedConv and FusedGemm."""

from typing import Any

import onnx_ir as ir

from quantcli.fusion.contrib import CONV_ACTIVATIONS, GEMM_ACTIVATIONS
from quantcli.fusion.matching import followed_by, made_by, require_float32, require_private
from quantcli.fusion.rule import Declined, Edit, Rule, Stage
from quantcli.fusion.rules.activations import bounds
from quantcli.graph.edit import RUNTIME_DOMAIN, attribute, is_constant, is_op, operand
from quantcli.graph.symbols import dimensions, same_dimensions

_WITHOUT_KERNEL = ("Celu", "Gelu", "HardSwish", "Mish", "PRelu", "Swish")
_ACTIVATIONS = (*sorted({*CONV_ACTIVATIONS, *GEMM_ACTIVATIONS}), *_WITHOUT_KERNEL)


def _parameters(node: ir.Node, kernel: str, known: dict[str, dict[str, float]]) -> dict[str, float]:
    if node.op_type not in known:
        raise Declined(f"{kernel} has no kernel for {node.op_type}")
    if node.op_type != "Clip":
        return {name: attribute(node, name, x) for name, x in known[node.op_type].items()}
    if (limits := bounds(node)) is None:
        raise Declined("the limits of Clip are not constants")
    return {
        "min": max(limits[0], known["Clip"]["min"]),
        "max": min(limits[1], known["Clip"]["max"]),
    }


def _conv_attributes(activation: ir.Node) -> dict[str, Any]:
    parameters = list(_parameters(activation, "FusedConv", CONV_ACTIVATIONS).values())
    listed = {"activation_params": parameters} if parameters else {}
    return {"activation": activation.op_type, **listed}


def _fused_conv(node: ir.Node) -> Edit | None:
    if node.op_type == "Add":
        return _conv_with_residual(node)
    source = node.inputs[0]
    conv = None if source is None else source.producer()
    if conv is None or not (is_op(conv, "Conv") or _is_bare_sum(conv)):
        return None
    require_private([conv], node)
    require_float32(conv.outputs[0], "FusedConv")
    return _replace(node, "FusedConv", conv, [], _conv_attributes(node))


def _conv_with_residual(add: ir.Node) -> Edit | None:
    """Either operand may be the Conv. The kernel applies the activation after the sum."""
    for index, value in enumerate(add.inputs):
        conv, residual = made_by(value, "Conv"), add.inputs[1 - index]
        if conv is None or followed_by(conv, "Add") is None or residual is value:
            continue
        if is_constant(residual):
            return None
        if not same_dimensions(dimensions(value), dimensions(residual)):
            raise Declined("the residual is not known to have the shape of the Conv's result")
        require_float32(conv.outputs[0], "FusedConv")
        tail, activation = [operand(conv, 2), residual], followed_by(add, *CONV_ACTIVATIONS)
        if activation is None or (activation.op_type == "Clip" and bounds(activation) is None):
            return _replace(add, "FusedConv", conv, tail, {})
        return _replace(activation, "FusedConv", conv, tail, _conv_attributes(activation))
    return None


def _is_bare_sum(node: ir.Node) -> bool:
    fused = (node.domain, node.op_type) == (RUNTIME_DOMAIN, "FusedConv")
    return fused and "activation" not in node.attributes


def _fused_gemm(node: ir.Node) -> Edit | None:
    if (gemm := made_by(node.inputs[0], "Gemm")) is None:
        return None
    require_private([gemm], node)
    require_float32(gemm.outputs[0], "FusedGemm")
    parameters = _parameters(node, "FusedGemm", GEMM_ACTIVATIONS)
    named = {f"activation_{name}": value for name, value in parameters.items()}
    return _replace(node, "FusedGemm", gemm, [], {"activation": node.op_type, **named})


def _replace(
    last: ir.Node, op_type: str, layer: ir.Node, tail: list[ir.Value | None], added: dict[str, Any]
) -> Edit:
    inputs = [*layer.inputs[:2], *(tail or layer.inputs[2:])]
    attributes = {**layer.attributes, **added}
    return Edit(
        lambda writer: writer.replace(last, op_type, inputs, layer, RUNTIME_DOMAIN, **attributes)
    )


RULES = (
    Rule(
        "fused_conv",
        "Conv, a residual Add and an activation into FusedConv",
        Stage.RUNTIME,
        ("Add", *_ACTIVATIONS),
        _fused_conv,
    ),
    Rule(
        "fused_gemm",
        "Gemm and an activation into FusedGemm",
        Stage.RUNTIME,
        _ACTIVATIONS,
        _fused_gemm,
    ),
)
