"""Moving a model to a newer standard operator set, with ONNX's converter."""

import math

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
    opset,
    remove_unused,
    values,
)
from quantcli.graph.shapes import infer_shapes, rank
from quantcli.system.errors import ModelError

_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_CHANNEL_GAINS_FROM = 21
# The last opset of IR version 8, and the operators that ONNX's converter rewrites from there to 20.
OLD_OPSET, _GELU_FROM = 18, 20
_CHANGED_WITH_GELU = ("GridSample", "DFT")
# Before this IR version, every initializer had to be a graph input.
FREE_INITIALIZERS = 4
# The IR version that brought each element type, and those numbered after it.
_NEWER_TYPES = {
    ir.DataType.FLOAT8E4M3FN: 9,
    ir.DataType.UINT4: 10,
    ir.DataType.FLOAT4E2M1: 11,
    ir.DataType.FLOAT8E8M0: 12,
    ir.DataType.UINT2: 13,
}


def raise_opset(model: ir.Model, version: int) -> ir.Model:
    """An equal model at opset `version` with the same names, or `model` if it is there already."""
    if opset(model) >= version:
        return model
    source = model.clone()
    _mark_last_axis(source)
    if source.functions:  # the converter would drop them
        InlinePass()(source)
    source.opset_imports.setdefault("", version)
    if opset(source) < _CHANNEL_GAINS_FROM <= version:
        _spell_group_norms(source)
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
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    result.ir_version = max(model.ir_version, needed)
    return result


def without_gelu(model: ir.Model) -> None:
    """Go back to opset 18, in a model that came from there and was raised to 20 only for Gelu.

    onnxruntime fuses the spelled-out form again, and its older releases load no newer opset.
    """
    nodes = list(model.graph.all_nodes())
    if opset(model) != _GELU_FROM or any(is_op(node, *_CHANGED_WITH_GELU) for node in nodes):
        return
    editor = Editor(model)
    for node in (node for node in nodes if is_op(node, "Gelu")):
        editor.take_over(node.outputs[0], _spelled_gelu(editor, node))
    remove_unused(model)
    for graph in model.graphs():
        if "" in graph.opset_imports:
            graph.opset_imports[""] = OLD_OPSET


def _spelled_gelu(editor: Editor, gelu: ir.Node) -> ir.Value:
    x = gelu.inputs[0]
    assert x is not None
    dtype = (x.dtype or gelu.outputs[0].dtype or ir.DataType.FLOAT).numpy()

    def op(op_type: str, *given: ir.Value | float) -> ir.Value:
        inputs = [
            editor.constant(np.array(each, dtype), "gelu") if isinstance(each, float) else each
            for each in given
        ]
        return editor.before(gelu, op_type, inputs, f"{gelu.name}_{op_type}")

    if attribute(gelu, "approximate", "none") == "tanh":
        cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
        gate = op("Add", op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi))), 1.0)
        return op("Mul", op("Mul", x, 0.5), gate)
    gate = op("Add", op("Erf", op("Div", x, math.sqrt(2))), 1.0)
    return op("Mul", op("Mul", x, gate), 0.5)


def lowest_ir_version(model: ir.Model) -> int:
    """For its opsets, types and features. A runtime refuses any version that is newer than itself.

    Metadata on nodes and values came with version 10, but an older runtime just skips it.
    """
    opsets = [onnx.helper.make_opsetid(*each) for each in model.opset_imports.items()]
    needed = [FREE_INITIALIZERS, onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)]
    for value in values(model):
        kind = value.const_value.dtype if value.const_value is not None else value.dtype
        needed += [version for first, version in _NEWER_TYPES.items() if (kind or 0) >= first]
    if model.functions:  # whose form has changed in several versions
        needed.append(model.ir_version)
    return max(needed)


def _mark_last_axis(model: ir.Model) -> None:
    """Say -1 for the last axis, which spares a Flatten and a Reshape on the way to opset 13."""
    if not 11 <= opset(model) < 13:
        return
    for node in (node for node in model.graph.all_nodes() if is_op(node, *_SOFTMAXES)):
        if attribute(node, "axis", 1) == (rank(node.inputs[0]) or 0) - 1:
            node.attributes["axis"] = ir.AttrInt64("axis", -1)


def _spell_group_norms(model: ir.Model) -> None:
    """GroupNormalization once had a gain for each group, which the converter would not spread."""
    editor = Editor(model)
    for node in [x for x in model.graph.all_nodes() if is_op(x, "GroupNormalization")]:
        (x, *affine), stem = node.inputs, f"{node.name}_groups"
        shape = editor.constant([0, attribute(node, "num_groups"), -1], stem)
        y, epsilon = (
            editor.before(node, "Reshape", [x, shape], stem),
            attribute(node, "epsilon", 1e-5),
        )
        y = editor.before(node, "InstanceNormalization", [y, *affine], stem, epsilon=epsilon)
        y = editor.before(node, "Reshape", [y, editor.before(node, "Shape", [x], stem)], stem)
        editor.take_over(node.outputs[0], y)
    remove_unused(model)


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
