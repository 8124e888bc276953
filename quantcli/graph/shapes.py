"""Element types and shapes of a model's values."""

import re

import onnx
import onnx_ir as ir

from quantcli.graph import storage

# Exporters write these for "any size", so two of them say nothing about being equal.
_PLACEHOLDER = re.compile(r"\W*|-\d+|none|null|unk|unknown|dyn|dynamic", re.IGNORECASE)


def infer_shapes(model: ir.Model) -> None:
    """Work out every inner value's type and shape from the inputs, in place.

    Shapes that the file declared are dropped first, since they are often left over from another
    input size. Only those of custom operators, which nothing can infer, are believed.
    """
    inner = {}
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.name and not (value.is_graph_output() and value.graph is model.graph):
                inner[value.name] = value
                if node.domain == "" and not value.is_graph_output():
                    value.shape = None
    for value, tensor in storage.initializers(model):
        if not value.is_graph_input():
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    proto = storage.to_proto(model)
    for info in (*proto.graph.input, *proto.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_value < 0 or (dim.dim_param and not is_symbol(dim.dim_param)):
                dim.Clear()
    try:
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except onnx.shape_inference.InferenceError:
        return  # an unknown shape only makes its readers more careful
    _copy_back(proto.graph, inner)


def is_symbol(name: str | None) -> bool:
    """Whether dimensions that share this name are the same size."""
    return name is not None and not _PLACEHOLDER.fullmatch(name)


def rank(value: ir.Value | None) -> int | None:
    """The number of axes, if known."""
    return None if value is None or value.shape is None else len(value.shape)


def dimensions(value: ir.Value | None) -> list[int | str | None] | None:
    """Each axis as a size, a symbol or None; or None where even the rank is unknown."""
    if value is None or value.shape is None:
        return None
    return [
        (dim if dim >= 0 else None)
        if isinstance(dim, int)
        else (dim.value if is_symbol(dim.value) else None)
        for dim in value.shape
    ]


def _copy_back(graph: onnx.GraphProto, inner: dict[str, ir.Value]) -> None:
    for info in (*graph.value_info, *graph.output):
        value = inner.get(info.name)
        if value is None:
            continue
        if not info.type.HasField("tensor_type"):
            value.type = ir.serde.deserialize_type_proto_for_type(info.type) or value.type
            continue
        tensor = info.type.tensor_type
        if tensor.elem_type:
            value.type = ir.TensorType(ir.DataType(tensor.elem_type))
        if tensor.HasField("shape"):
            value.shape = ir.Shape(
                d.dim_value if d.HasField("dim_value") else d.dim_param or None
                for d in tensor.shape.dim
            )
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                _copy_back(attribute.g, inner)
