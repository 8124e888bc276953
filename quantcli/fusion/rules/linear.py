"""Constant steps around Conv, ConvTranspose, Gemm and MatMul, folded into weight and bias."""

import numpy as np
import onnx_ir as ir

from quantcli.fusion import weights
from quantcli.fusion.matching import either_order, made_by, require_private
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Declined, Edit, Rule, Stage
from quantcli.fusion.steps import ARITHMETIC, NORM, Step, per_channel, read_step
from quantcli.fusion.weights import LAYERS, foldable
from quantcli.graph.edit import attribute, constant, is_constant, is_op
from quantcli.graph.layers import Layer
from quantcli.graph.shapes import dimensions, rank
from quantcli.numerics.arrays import Array

# x * s + t = (x + t / s) * s loses about log2 of this ratio in bits to cancellation.
_LARGEST_SHIFT_TO_SCALE = 64


def _batch_norm(node: ir.Node) -> Edit | None:
    producer = made_by(node.inputs[0], *LAYERS)
    if producer is None:
        return None
    layer = foldable(producer)
    if layer is None:
        raise Declined(f"the weight of {producer.op_type} is not a constant")
    if producer.op_type == "MatMul" and weights.rank_of(layer) != 2:
        raise Declined("it normalises another axis than the one MatMul produces")
    step = read_step(node, weights.rank_of(layer))
    if step is None:
        raise Declined("its parameters are not all constants, or it is in training mode")
    return _fold_after(layer, step, node)


def _affine_after(node: ir.Node) -> Edit | None:
    if not any(is_constant(value) for value in node.inputs):
        return None
    producers = (made_by(value, *LAYERS, "Add") for value in node.inputs)
    producer = next((found for found in producers if found is not None), None)
    if producer is None or (step := read_step(node)) is None:
        return None
    if producer.op_type == "Add":
        return _scale_through_bias(producer, step, node)
    layer = foldable(producer)
    if layer is None or (producer.op_type == "MatMul" and step.shift.any()):
        return None
    return _fold_after(layer, step, node)


def _channelwise(layer: Layer, step: Step, output: bool) -> tuple[Array, Array] | None:
    place = weights.channels(layer, output), len(layer.shape) - 2, weights.rank_of(layer)
    scale, shift = per_channel(step.scale, *place), per_channel(step.shift, *place)
    return None if scale is None or shift is None else (scale, shift)


def _fold_after(layer: Layer, step: Step, node: ir.Node) -> Edit:
    require_private([layer.node], node)
    found = _channelwise(layer, step, output=True)
    if found is None:
        raise Declined("the constant is not one number for each output channel")
    scale, shift = found
    factor = weights.as_factor(layer, scale, output=True)
    weights.require_scalable(layer, factor)
    weights.require_finite(layer, shift)
    bias = weights.addend(layer) * scale + shift
    weights.require_finite(layer, bias)

    def apply(rewriter: Rewriter) -> None:
        rewriter.scale_constant(layer.node, 1, factor)
        if layer.node.op_type == "MatMul" and bias.any():
            layer.node.op_type = "Gemm"
        weights.set_bias(layer, rewriter, bias)
        rewriter.absorb(layer.node, node)

    return Edit(apply)


def _scale_through_bias(add: ir.Node, step: Step, node: ir.Node) -> Edit | None:
    """(x @ W + b) * s, where x has too many axes for a Gemm."""
    bias = read_step(add)
    product = None if bias is None else made_by(bias.source, "MatMul")
    layer = None if product is None else foldable(product)
    if bias is None or layer is None or np.all(step.scale == 1):
        return None
    require_private([layer.node, add], node)
    found = _channelwise(layer, bias.then(step), output=True)
    if found is None:
        raise Declined("the constant is not one number for each output channel")
    factor = weights.as_factor(layer, found[0], output=True)
    weights.require_scalable(layer, factor)
    weights.require_finite(layer, found[1])

    def apply(rewriter: Rewriter) -> None:
        rewriter.scale_constant(layer.node, 1, factor)
        index = 1 - add.inputs.index(bias.source)
        rewriter.set_constant(add, index, found[1].astype(step.dtype), "bias")
        rewriter.absorb(add, node)

    return Edit(apply)


def _affine_before(node: ir.Node) -> Edit | None:
    producer = made_by(node.inputs[0], *ARITHMETIC, NORM)
    layer = None if producer is None else foldable(node)
    if producer is None or layer is None or attribute(node, "transA", 0):
        return None
    step = read_step(producer)
    found = None if step is None else _input_step(layer, step)
    if step is None or found is None:
        return None
    scale, shift = found
    if shift.any() and not _takes_shift(node):
        return _scale_under_shift(layer, producer, step)
    require_private([producer], node)
    factor = weights.as_factor(layer, scale, output=False)
    weights.require_scalable(layer, factor)
    weights.require_finite(layer, shift)
    bias = weights.addend(layer) + _response(layer, shift) if shift.any() else None
    if bias is not None:
        weights.require_finite(layer, bias)

    def apply(rewriter: Rewriter) -> None:
        rewriter.scale_constant(node, 1, factor)
        if bias is not None:
            weights.set_bias(layer, rewriter, bias)
        rewriter.rewire(node, 0, step.source)

    return Edit(apply)


def _input_step(layer: Layer, step: Step) -> tuple[Array, Array] | None:
    """The step by input channel, if its source already has the shape that the layer reads."""
    dims = dimensions(step.source)
    if step.scale.ndim or step.shift.ndim:
        if dims is None or len(dims) != weights.rank_of(layer):
            return None
        varies = step.scale.size > 1 or step.shift.size > 1
        if varies and dims[1 - len(layer.shape)] != weights.channels(layer, output=False):
            return None
    return _channelwise(layer, step, output=False)


def _takes_shift(node: ir.Node) -> bool:
    """A shift of the input is a bias only if every output sees it through the whole kernel."""
    padded = any(attribute(node, "pads", ())) or "SAME" in attribute(node, "auto_pad", "")
    return node.op_type == "Gemm" or (node.op_type == "Conv" and not padded)


def _response(layer: Layer, shift: Array) -> Array:
    """The layer's output, without bias, for an input that is `shift` everywhere."""
    weight = layer.tensor.numpy()
    factor = np.broadcast_to(weights.as_factor(layer, shift, output=False), weight.shape)
    axes = list(range(weight.ndim))
    total = np.einsum(weight, axes, factor, axes, [layer.output_axis])
    return np.asarray(total * attribute(layer.node, "alpha", 1.0))


def _scale_under_shift(layer: Layer, add: ir.Node, shift: Step) -> Edit | None:
    """x * s + t before a padded Conv: the shift has to stay, as t / s, but the scale can go."""
    mul = made_by(shift.source, "Mul", "Div")
    scaling = read_step(mul)
    if mul is None or scaling is None or not is_op(add, "Add"):
        return None
    found = _input_step(layer, scaling.then(shift))
    if found is None:
        return None
    require_private([mul, add], layer.node)
    if not np.all(np.abs(found[1]) < _LARGEST_SHIFT_TO_SCALE * np.abs(found[0])):
        raise Declined("the scale is so much smaller than the shift that precision would be lost")
    factor = weights.as_factor(layer, found[0], output=False)
    weights.require_scalable(layer, factor)

    def apply(rewriter: Rewriter) -> None:
        rewriter.scale_constant(layer.node, 1, factor)
        index = add.inputs.index(shift.source)
        moved = (shift.shift / scaling.scale).astype(shift.dtype)
        rewriter.set_constant(add, 1 - index, moved, "shift")
        rewriter.rewire(add, index, scaling.source)
        _rename_changed(rewriter, add.outputs[0])

    return Edit(apply)


def _rename_changed(rewriter: Rewriter, value: ir.Value) -> None:
    """Layers are compared between models by name, so a name must not outlive its meaning."""
    value.name = rewriter.fresh(f"{value.name}_unscaled")


def _matmul_add(node: ir.Node) -> Edit | None:
    for product, addend in either_order(node):
        matmul, bias = made_by(product, "MatMul"), constant(addend)
        layer = None if matmul is None else foldable(matmul)
        if layer is None or bias is None:
            continue
        if rank(layer.node.inputs[0]) != 2:
            raise Declined("Gemm takes only 2-D inputs")
        require_private([layer.node], node)
        if per_channel(bias, weights.channels(layer, output=True), 0, 2) is None:
            raise Declined("the addend is not one number for each column")
        return _to_gemm(layer.node, addend, node)
    return None


def _to_gemm(matmul: ir.Node, bias: ir.Value, add: ir.Node) -> Edit:
    return Edit(lambda rewriter: rewriter.replace(add, "Gemm", [*matmul.inputs, bias], matmul))


RULES = (
    Rule(
        "batch_norm",
        "BatchNormalization into the Conv, ConvTranspose, Gemm or MatMul before it",
        Stage.MERGE,
        (NORM,),
        _batch_norm,
    ),
    Rule("matmul_add", "MatMul and Add into Gemm", Stage.MERGE, ("Add",), _matmul_add),
    Rule(
        "affine_after",
        "A constant Mul, Div, Add or Sub into the layer before it",
        Stage.MERGE,
        ARITHMETIC,
        _affine_after,
    ),
    Rule(
        "affine_before",
        "A constant scale, and a shift where nothing is padded, into the layer after it",
        Stage.FINISH,
        LAYERS,
        _affine_before,
    ),
)
