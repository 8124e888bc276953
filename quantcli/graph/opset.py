"""Moving a model to a newer standard operator set.

Most operators only gain types and options, and the common others need a small edit. ONNX's
converter, which costs a round trip of the whole model, is kept for the rest.
"""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, LiftConstantsToInitializersPass

from quantcli.graph import storage
from quantcli.graph.edit import (
    Editor,
    attribute,
    is_op,
    make_names_unique,
    operand,
    opset,
    remove_unused,
    values,
)
from quantcli.graph.shapes import infer_shapes, rank
from quantcli.system.errors import ModelError

# The tables below list every change of meaning or of form between these opsets.
_OLDEST_EDITED, _NEWEST_EDITED = 11, 23
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_BECAME_INPUT = {
    **{f"Reduce{kind}": (18, "axes") for kind in _REDUCTIONS},
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, "axes")),
    "Split": (13, "split"),
}
_SPLIT_COUNTS_OUTPUTS = 18
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_REDEFINED = {
    **dict.fromkeys(_SOFTMAXES, 13),
    "Dropout": 12,
    "Resize": 13,
    "BatchNormalization": 14,
    "RoiAlign": 16,
    "DFT": 20,
    "GridSample": 20,
    "GroupNormalization": 21,
}


def raise_opset(model: ir.Model, version: int) -> ir.Model:
    """An equal model at opset `version` with the same names, or `model` if it is there already."""
    return model if opset(model) >= version else raised(Editor(model.clone()), version)


def raised(editor: Editor, version: int) -> ir.Model:
    """The same for a model that may be edited: itself where possible, or else a converted one."""
    model, steps = editor.model, range(opset(editor.model) + 1, version + 1)
    nodes = [node for node in model.graph.all_nodes() if node.domain == ""]
    _mark_last_axis(model, nodes)
    known = opset(model) >= _OLDEST_EDITED and version <= _NEWEST_EDITED and not model.functions
    if known and not any(_needs_converter(node, steps) for node in nodes):
        for node in nodes:
            _respell(editor, node, steps)
        model.opset_imports[""] = version
    else:
        model = _converted(model, version)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    model.ir_version = max(editor.model.ir_version, needed)
    return model


def _needs_converter(node: ir.Node, steps: range) -> bool:
    if _REDEFINED.get(node.op_type) not in steps:
        return False
    if node.op_type in _SOFTMAXES:
        return bool(attribute(node, "axis") != -1)
    if node.op_type == "Resize":
        return bool(attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn")
    return node.op_type != "BatchNormalization" or len(node.outputs) > 1


def _respell(editor: Editor, node: ir.Node, steps: range) -> None:
    since, name = _BECAME_INPUT.get(node.op_type, (None, ""))
    if since in steps and name in node.attributes:
        content = np.array(node.attributes.pop(name).value, np.int64)
        node.resize_inputs(2)
        node.replace_input_with(1, editor.constant(content, f"{node.name}_{name}"))
    if node.op_type == "Split" and _SPLIT_COUNTS_OUTPUTS in steps and operand(node, 1) is None:
        node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))


def _converted(model: ir.Model, version: int) -> ir.Model:
    source = model.clone()
    if source.functions:  # the converter would drop them
        InlinePass()(source)
    source.opset_imports.setdefault("", version)
    try:
        proto = onnx.version_converter.convert_version(storage.to_proto(source), version)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        reason = " ".join(str(error).split()).rpartition("failed: ")[2].rstrip(".")
        raise ModelError(
            f"Cannot convert the model from opset {opset(model)} to {version}: {reason}. "
            f"Export it again with opset {version} or newer."
        ) from error
    result = storage.from_proto(proto)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(result)
    _restore_annotations(source, result)
    remove_unused(result)
    make_names_unique(result)
    infer_shapes(result)
    return result


def _mark_last_axis(model: ir.Model, nodes: list[ir.Node]) -> None:
    """Say -1 for the last axis, which spares a Flatten and a Reshape on the way to opset 13."""
    if not 11 <= opset(model) < 13:
        return
    for node in (node for node in nodes if is_op(node, *_SOFTMAXES)):
        if attribute(node, "axis", 1) == (rank(node.inputs[0]) or 0) - 1:
            node.attributes["axis"] = ir.AttrInt64("axis", -1)


def _restore_annotations(source: ir.Model, result: ir.Model) -> None:
    """Put back the metadata that the converter drops and the interface that it rewrites."""
    result.metadata_props.update(source.metadata_props)
    result.graph.metadata_props.update(source.graph.metadata_props)
    nodes = {node.name: node for node in source.graph.all_nodes() if node.name}
    for node in result.graph.all_nodes():
        if old_node := nodes.get(node.name or ""):
            node.metadata_props.update(old_node.metadata_props)
    originals = {value.name: value for value in values(source)}
    for value in values(result):
        if (old := originals.get(value.name)) is None:
            continue
        value.metadata_props.update(old.metadata_props)
        value.doc_string = old.doc_string
        if old.graph is source.graph and (old.is_graph_input() or old.is_graph_output()):
            value.type, value.shape = old.type, old.shape
