"""A BatchNormalization that could not be folded becomes a depthwise Conv, which has an integer
kernel and absorbs the Relu after it."""

import numpy as np
import onnx_ir as ir

from quantcli.calibration.operators import OPERATORS, absorbed_clamp
from quantcli.config.matching import settings_for
from quantcli.config.schema import Config
from quantcli.graph import edit


def lower_batch_norms(model: ir.Model, config: Config) -> None:
    """Convert each one that would otherwise be a float island between integer kernels."""
    editor = None
    for node in list(model.graph.all_nodes()):
        if edit.is_op(node, "BatchNormalization") and _is_wanted(node, config) and _fits(node):
            editor = editor or edit.Editor(model)
            _to_conv(editor, node)
    if editor is not None:
        edit.remove_unused(model)


def _is_wanted(node: ir.Node, config: Config) -> bool:
    settings = settings_for(config, [], ["Conv"])
    if (
        "Conv" not in (config.quantize_op_types or ("Conv",))
        or settings.bits.activations == "float"
        or (settings.activation_scales, settings.granularity) != ("static", "channel")
    ):
        return False
    integer = ["Conv", "Relu", "Clip", *(name for name, x in OPERATORS.items() if x.smart)]
    readers = absorbed_clamp(node.outputs[0])[0].consumers()
    source = node.inputs[0].producer() if node.inputs[0] else None
    return config.mode == "full" or (
        settings.bits.weights == settings.bits.activations == 8
        and edit.is_op(source, *integer)
        and any(edit.is_op(reader, *integer) for reader in readers)
    )


def _fits(node: ir.Node) -> bool:
    x = node.inputs[0]
    return (
        len(node.outputs) == 1
        and x is not None
        and x.dtype == ir.DataType.FLOAT
        and x.shape is not None
        and len(x.shape) > 2
        and all(edit.is_constant(v) and v and len(v.shape or ()) == 1 for v in node.inputs[1:])
    )


def _to_conv(editor: edit.Editor, node: ir.Node) -> None:
    gamma, beta, mean, variance = (np.asarray(edit.constant(v), float) for v in node.inputs[1:])
    gain = gamma / np.sqrt(variance + edit.attribute(node, "epsilon", 1e-5))
    assert node.inputs[0] is not None and node.inputs[0].shape is not None
    weight = gain.reshape(-1, *(1,) * (len(node.inputs[0].shape) - 1))
    node.op_type = "Conv"
    node.attributes.clear()
    node.attributes["group"] = ir.AttrInt64("group", len(gain))
    node.resize_inputs(3)
    for index, content in enumerate((weight, beta - mean * gain), start=1):
        node.replace_input_with(index, editor.constant(content.astype("f4"), f"{node.name}_conv"))
