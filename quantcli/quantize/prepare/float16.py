"""Quantizing a float16 model: it computes in float32 between its float16 inputs and outputs.

Integer kernels take and give only float32, and on a CPU the runtime widens float16 anyway.
"""

import numpy as np
import onnx_ir as ir

from quantcli.graph import edit, storage
from quantcli.graph.layers import KINDS, Layer
from quantcli.quantize.embedding.finder import find_tables

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_WORTH_A_CAST = 256

# The 16-bit form of each widened constant, by name.
Originals = dict[str, ir.TensorProtocol]


def widen(model: ir.Model) -> Originals:
    """Turn float16 into float32 inside `model`, if any layer has a float16 weight."""
    types = [name for name, kind in KINDS.items() if kind.layer is not Layer]
    layers = (node for node in model.graph.all_nodes() if edit.is_op(node, *types))
    if not any(edit.is_constant(v) and v and v.dtype == _HALF for n in layers for v in n.inputs):
        return {}
    graph, editor, originals = model.graph, edit.Editor(model), {}
    outputs = [v for v in graph.outputs if v.type == ir.TensorType(_HALF) and v.producer()]
    names = {table.name for table in find_tables(model)[0]}  # which may be too large to copy
    kept = [*graph.inputs, *(x for x, _ in storage.initializers(model) if x.name in names)]
    for node in graph.all_nodes():
        _widen_attributes(node)
    for value in edit.values(model):
        if value.dtype != _HALF or value in kept:
            continue
        if value.is_initializer() and (tensor := value.const_value) is not None:
            originals[value.name or ""] = tensor
            value.const_value = _widened(tensor)
        if isinstance(value.type, ir.SequenceType):
            value.type = ir.SequenceType(ir.TensorType(_FLOAT))
        else:
            value.type = ir.TensorType(_FLOAT)
    for value in kept:
        if value.dtype == _HALF:
            _read_as_float(editor, value)
    for value in dict.fromkeys(outputs):
        _give_as_half(editor, value)
    return originals


def narrow(model: ir.Model, originals: Originals) -> None:
    """Store in 16 bits again the widened constants that were not quantized."""
    editor = None
    for value, tensor in list(storage.initializers(model)):
        if value.name in originals and tensor.size >= _WORTH_A_CAST:
            editor = editor or edit.Editor(model)
            value.const_value = narrower = originals[value.name]
            value.type = ir.TensorType(narrower.dtype)
            _read_as_float(editor, value)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    wide = tensor.numpy().astype(np.float32)
    large = storage.is_large(tensor)
    return storage.store([wide], _FLOAT, wide.shape) if large else ir.Tensor(wide)


def _widen_attributes(node: ir.Node) -> None:
    for name, attr in list(node.attributes.items()):
        if name in _TYPE_ATTRIBUTES and attr.value == _HALF:
            node.attributes[name] = ir.AttrInt64(name, _FLOAT)
        elif attr.type == ir.AttributeType.TENSOR and attr.value.dtype == _HALF:
            node.attributes[name] = ir.AttrTensor(name, ir.Tensor(attr.value.numpy().astype("f4")))


def _read_as_float(editor: edit.Editor, value: ir.Value) -> None:
    if not (readers := list(value.uses())):
        return
    assert value.graph is not None
    wide = editor.before(value.graph[0], "Cast", [value], f"{value.name}_float", to=_FLOAT)
    wide.type, wide.shape = ir.TensorType(_FLOAT), value.shape
    for node, index in readers:
        node.replace_input_with(index, wide)


def _give_as_half(editor: edit.Editor, value: ir.Value) -> None:
    graph, name = editor.model.graph, value.name
    cast = editor.node("Cast", [value], f"{name}_half", to=_HALF)
    graph.append(cast)
    half = cast.outputs[0]
    value.name, half.name = editor.fresh(f"{name}_float"), name
    half.type, half.shape, half.doc_string = ir.TensorType(_HALF), value.shape, value.doc_string
    for index, output in enumerate(graph.outputs):
        if output is value:
            graph.outputs[index] = half
