"""Taking a packed query, key and value apart, so that each can have a width of its own.

At 4 bits the values need 8 far more often than the queries, which hold most of the weights.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from quantcli.graph import edit, storage
from quantcli.graph.layers import Layer, read_layer
from quantcli.graph.shapes import infer_shapes

_ROLES = ("query", "key", "value")


def unpack_attention(model: ir.Model, may_split: Callable[[str], bool]) -> None:
    """Give each GroupQueryAttention its three inputs from three MatMuls, if one now gives them."""
    editor, changed = edit.Editor(model), False
    for node in list(model.graph.all_nodes()):
        layer = read_layer(node) if edit.is_op(node, "MatMul") else None
        if layer is None or layer.refusal() or not layer.is_dense or not may_split(layer.name):
            continue
        attention = edit.sole_consumer(layer.output)
        if attention is not None and _takes_packed(attention, layer.output):
            _split(editor, layer, attention)
            changed = True
    if changed:
        edit.remove_unused(model)
        infer_shapes(model)


def _takes_packed(node: ir.Node, value: ir.Value) -> bool:
    is_attention = (node.domain, node.op_type) == (edit.RUNTIME_DOMAIN, "GroupQueryAttention")
    return is_attention and list(node.inputs[:3]) == [value, None, None]


def _split(editor: edit.Editor, layer: Layer, attention: ir.Node) -> None:
    queries, keys = (edit.attribute(attention, name) for name in ("num_heads", "kv_num_heads"))
    head_size = layer.shape[1] // (queries + 2 * keys)
    ends = head_size * np.array([queries, queries + keys])
    weights, bias = np.split(layer.tensor.numpy(), ends, axis=1), layer.bias_vector()
    for index, (role, weight) in enumerate(zip(_ROLES, weights, strict=True)):
        stored = storage.store([np.ascontiguousarray(weight)], layer.tensor.dtype, weight.shape)
        inputs = [layer.input, editor.constant(stored, f"{layer.weight.name}_{role}")]
        value = editor.before(attention, "MatMul", inputs, f"{layer.name}_{role}")
        if bias is not None:
            part = np.split(bias, ends)[index].astype(weight.dtype)
            inputs = [value, editor.constant(part, f"{layer.name}_{role}_bias")]
            value = editor.before(attention, "Add", inputs, f"{layer.name}_{role}_add")
        attention.replace_input_with(index, value)
