"""A BatchNormalization that could not be folded becomes a depthwise Conv, which has an integer
kernel and absorbs the Relu after it."""

import onnx_ir as ir

from quantcli.fusion.steps import Step, read_step
from quantcli.graph import edit
from quantcli.graph.activations import absorbed_clamp
from quantcli.quantize.settings import NodeSettings
from quantcli.targets.scheme import W8A8
from quantcli.targets.target import Target


def lower_batch_norms(model: ir.Model, conv: NodeSettings, target: Target) -> None:
    """Convert each float island between integer kernels, if a `conv` would be quantized."""
    if conv.float_reason or not (conv.scheme.is_static and conv.per_channel):
        return
    integer = ["Conv", "Relu", "Clip", *(name for name, x in target.operators.items() if x.smart)]

    def is_island(node: ir.Node) -> bool:
        readers = absorbed_clamp(node.outputs[0])[0].consumers()
        return (
            conv.scheme == W8A8
            and edit.is_op(node.inputs[0].producer() if node.inputs[0] else None, *integer)
            and any(edit.is_op(reader, *integer) for reader in readers)
        )

    editor = edit.Editor(model)
    for node in [n for n in model.graph.all_nodes() if edit.is_op(n, "BatchNormalization")]:
        step = read_step(node)
        if step and step.dtype == "f4" and step.scale.ndim > 1 and (conv.full or is_island(node)):
            _to_conv(editor, node, step)
    edit.remove_unused(model)


def _to_conv(editor: edit.Editor, node: ir.Node, step: Step) -> None:
    node.op_type = "Conv"
    node.attributes.clear()
    node.attributes["group"] = ir.AttrInt64("group", step.scale.size)
    node.resize_inputs(3)
    for index, content in enumerate((step.scale[..., None], step.shift.ravel()), start=1):
        node.replace_input_with(index, editor.constant(content.astype("f4"), f"{node.name}_conv"))
