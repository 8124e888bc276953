"""Weights that the file holds in another form than their layers read."""

import onnx_ir as ir

from quantcli.fusion.prepare import evaluate
from quantcli.graph import storage
from quantcli.graph.edit import Editor, attribute, is_constant, is_op, remove_unused
from quantcli.graph.layers import kernel_of
from quantcli.graph.layers.layer import is_weight
from quantcli.quantize.prepare.float16 import Originals

_VIEWS = ("Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze")


def uncover(model: ir.Model) -> Originals:
    """Give each layer its weight as a constant, in place, even where that makes a copy.

    A weight that is quantized on every run, as training leaves it, becomes its codes.
    """
    editor, originals = Editor(model), Originals()
    for node in list(model.graph.all_nodes()):
        source, result = node.inputs[0] if node.inputs else None, node.outputs[0]
        if (
            source is None
            or not is_weight(source)
            or not all(map(is_constant, filter(None, node.inputs)))
        ):
            continue
        quantizes = is_op(node, "QuantizeLinear") and result.dtype and result.dtype.bitwidth >= 8
        is_view = is_op(node, *_VIEWS) and _reaches(result) and not _reaches(source, "Gather")
        if result.is_graph_output() or not (quantizes or is_view):
            continue
        tensor = source.const_value
        assert tensor is not None
        if is_op(node, "Cast"):  # numpy can hold what the runtime cannot return
            content = tensor.numpy().astype(ir.DataType(attribute(node, "to")).numpy())
        elif (found := evaluate(model, [node])) is not None:
            content = found[result]
        else:
            continue
        if is_op(node, "Cast") and tensor.dtype.bitwidth == 16 and content.dtype == "float32":
            originals[result.name or ""] = tensor
        editor.take_over(result, editor.constant(content, "uncovered"))
        assert node.graph is not None
        node.graph.remove(node, safe=True)
        storage.spill(model)
    remove_unused(model)
    return originals


def _reaches(value: ir.Value, op_type: str | None = None) -> bool:
    """Whether a weighted layer, or else this operator, reads a view of `value`."""
    return any(
        (is_op(node, op_type) if op_type else kernel_of(node) == "float")
        or (is_op(node, *_VIEWS) and _reaches(node.outputs[0], op_type))
        for node in value.consumers()
    )
