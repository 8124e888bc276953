"""Steering onnxruntime's optimizer with a Sum of one input, which it cannot see through."""

import numpy as np
import onnx_ir as ir

from quantcli.calibration.operators import absorbed_clamp
from quantcli.calibration.plan import Plan
from quantcli.core.arithmetic import Grid, IntType
from quantcli.graph import edit

# The runtime moves a DequantizeLinear down through these.
_TRANSPARENT = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Identity")


def add_barriers(editor: edit.Editor, plan: Plan) -> None:
    """Make the runtime fuse what the plan means it to, and nothing else."""
    layers = {planned.layer.name: planned for planned in plan.layers}
    for node in list(editor.model.graph.all_nodes()):
        planned = layers.get(node.name or "")
        if planned is None and edit.is_op(node, "Conv", "ConvTranspose", "Gemm"):
            _keep_in_float(editor, node)
        elif planned is not None and planned.fuses:
            _keep_on_integers(editor, node, planned.output is not None)
        elif edit.is_op(node, "QuantizeLinear") and (grid := _grid_of(node)) is not None:
            if grid.type.bits == 4:
                _isolate(editor, node)
            elif grid.type == IntType(8, True) and not plan.target.shares_signed_codes:
                _unshare(editor, node)


def _shield(editor: edit.Editor, node: ir.Node) -> None:
    barrier = editor.before(node, "Sum", node.inputs[:1], f"{node.name}_barrier")
    node.replace_input_with(0, barrier)


def _grid_of(quantizer: ir.Node) -> Grid | None:
    scale, zero_point = (edit.constant(edit.operand(quantizer, index)) for index in (1, 2))
    dtype = quantizer.inputs[-1].dtype if quantizer.inputs[-1] else None
    if scale is None or zero_point is None or dtype is None:
        return None
    type_ = IntType(dtype.bitwidth, dtype.is_signed())
    return Grid(float(scale), int(zero_point.astype(np.int32)), type_)


def _keep_in_float(editor: edit.Editor, layer: ir.Node) -> None:
    """The runtime would itself quantize a float layer that reads a DequantizeLinear."""
    source = layer.inputs[0]
    while source is not None and (producer := source.producer()) is not None:
        if edit.is_op(producer, "DequantizeLinear"):
            _shield(editor, layer)
        source = producer.inputs[0] if edit.is_op(producer, *_TRANSPARENT) else None


def _keep_on_integers(editor: edit.Editor, layer: ir.Node, gives_codes: bool) -> None:
    """A Relu or Clip that no quantizer can stand in for would make its layer run in float."""
    clamp = edit.sole_consumer(layer.outputs[0])
    if clamp is None or not edit.is_op(clamp, "Relu", "Clip"):
        return
    result, (low, high) = absorbed_clamp(layer.outputs[0])
    reader = edit.sole_consumer(result)
    grid = _grid_of(reader) if reader and edit.is_op(reader, "QuantizeLinear") else None
    if grid is not None and low <= grid.low and grid.high <= high:
        return
    if not gives_codes or reader is None:
        _shield(editor, clamp)
        return
    # Rounding to the same grid before the clamp as after it changes nothing.
    stem, parameters = f"{layer.name}_unclamped", reader.inputs[1:]
    codes = editor.before(clamp, "QuantizeLinear", [layer.outputs[0], *parameters], stem)
    clamp.replace_input_with(
        0, editor.before(clamp, "DequantizeLinear", [codes, *parameters], stem)
    )


def _isolate(editor: edit.Editor, quantizer: ir.Node) -> None:
    """The runtime would hand 4-bit codes to its 8-bit kernels, and then refuse its own graph."""
    _shield(editor, quantizer)
    for dequantizer in quantizer.outputs[0].consumers():
        value = dequantizer.outputs[0]
        barrier = editor.node("Sum", [None], f"{dequantizer.name}_barrier")
        dequantizer.append(barrier)
        editor.take_over(value, barrier.outputs[0])
        barrier.replace_input_with(0, value)


def _unshare(editor: edit.Editor, quantizer: ir.Node) -> None:
    """int8 codes with several readers would make all their neighbours run in float."""
    readers, grid, stem = quantizer.outputs[0].consumers(), quantizer.inputs[1:], quantizer.name
    if len(readers) < 2:
        return
    nodes = [editor.node("DequantizeLinear", [quantizer.outputs[0], *grid], f"{stem}_shared")]
    value = nodes[0].outputs[0]
    for reader in readers:
        # In a chain, because the runtime would merge equal nodes that read the same value.
        nodes.append(editor.node("Sum", [value], f"{stem}_barrier"))
        value = nodes[-1].outputs[0]
        own = editor.before(reader, "QuantizeLinear", [value, *grid], f"{stem}_own")
        reader.replace_input_with(0, own)
    quantizer.append(nodes)
