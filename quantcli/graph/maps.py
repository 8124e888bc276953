"""Models with map types, such as ZipMap's output, to protos and back.

onnx-ir has no map type. So in memory each is an opaque type, whose name holds the real one.
"""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

_DOMAIN = "quantcli.map"


def deserialize(proto: onnx.ModelProto) -> ir.Model:
    """`proto` is used up."""
    for type_ in _types(proto.graph):
        if type_.HasField("map_type"):
            name = type_.SerializeToString().hex()
            type_.opaque_type.domain, type_.opaque_type.name = _DOMAIN, name
    return ir.serde.deserialize_model(proto)


def serialize(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    for type_ in _types(proto.graph):
        if type_.opaque_type.domain == _DOMAIN:
            type_.ParseFromString(bytes.fromhex(type_.opaque_type.name))
    return proto


def _types(graph: onnx.GraphProto) -> Iterator[onnx.TypeProto]:
    """Each value's type, or for a sequence that of its members."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        type_ = value.type
        yield type_.sequence_type.elem_type if type_.HasField("sequence_type") else type_
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.type == attribute.GRAPH:
            yield from _types(attribute.g)
