"""Element types and shapes of a model's values.

ONNX infers each node, and `symbols` supplies the sizes that it cannot follow. Taking the nodes one
at a time reads no weight, and gets past a computed Reshape at any opset.
"""

from collections.abc import Sequence
from itertools import count

import onnx
import onnx_ir as ir

from quantcli.core.samples import Array
from quantcli.graph import symbols
from quantcli.graph.edit import is_constant, subgraphs
from quantcli.graph.symbols import Dim, dimensions, rank

__all__ = ["dimensions", "infer_node", "infer_shapes", "rank"]

_SIZED_BY_SYMBOLS = {
    "Reshape": symbols.reshaped,
    "Expand": symbols.expanded,
    "Range": symbols.counted,
    "Conv": symbols.convolved,
}
_OWN_SYMBOL = "size__"
_LARGEST_PARAMETER = 64  # elements of a constant that may decide a shape
_REFUSALS = (
    onnx.defs.SchemaError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    ValueError,
)


def infer_shapes(model: ir.Model) -> None:
    """Work out every inner value's type and shape from the inputs, in place.

    Shapes that the file declared are replaced, since they are often left over from another input
    size. Those of graph outputs stay, as do those of custom operators, which nothing can infer.
    """
    _Inference(model).visit(model.graph)


def infer_node(
    node: ir.Node, types: Sequence[onnx.TypeProto | None], version: int
) -> list[onnx.TypeProto]:
    """The types of a node's outputs, given its inputs'; empty where ONNX cannot tell."""
    named, contents = {}, {}
    for value, kind in zip(node.inputs, types, strict=True):
        if value is not None and kind is not None:
            named[value.name or ""] = kind
            if (content := _parameter(value)) is not None:
                contents[value.name or ""] = onnx.numpy_helper.from_array(content)
    inferred = {}
    if all(kind is None or kind.WhichOneof("value") for kind in types):
        try:
            schema = onnx.defs.get_schema(node.op_type, version, node.domain)
            proto = ir.serde.serialize_node(node)
            inferred = onnx.shape_inference.infer_node_outputs(schema, proto, named, contents)
        except _REFUSALS:
            pass  # an unknown shape only makes its readers more careful
    return [inferred.get(value.name or "", onnx.TypeProto()) for value in node.outputs]


def _parameter(value: ir.Value) -> Array | None:
    """The content of a short vector that is constant, or that follows from fixed sizes."""
    if value.const_value is not None and is_constant(value):
        short = value.const_value.size <= _LARGEST_PARAMETER and len(value.const_value.shape) < 2
        return value.const_value.numpy() if short else None
    return symbols.fixed_content(value)


class _Inference:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.types: dict[ir.Value, onnx.TypeProto] = {}
        ends = [value for graph in model.graphs() for value in (*graph.inputs, *graph.outputs)]
        taken = {dim for value in ends for dim in dimensions(value) or ()}
        self.symbols = (name for n in count() if (name := f"{_OWN_SYMBOL}{n}") not in taken)

    def visit(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None and is_constant(value):
                tensor = value.const_value
                value.type, value.shape = (
                    ir.TensorType(tensor.dtype),
                    ir.Shape(tensor.shape.numpy()),
                )
        for node in graph:
            if bodies := list(subgraphs(node)):
                for body in bodies:
                    self.visit(body)
                inferred = self._from_bodies(node, bodies)
            elif node.domain == "":
                types = [None if value is None else self._type(value) for value in node.inputs]
                inferred = infer_node(node, types, self.model.opset_imports.get("", 1))
            else:
                self._renew_symbols(node)
                continue
            for value, kind in zip(node.outputs, inferred, strict=False):
                self._assign(node, value, kind)

    def _renew_symbols(self, node: ir.Node) -> None:
        """A symbol that an earlier inference left on a custom operator means nothing now."""
        for value in node.outputs:
            if (dims := dimensions(value)) is not None and not value.is_graph_output():
                stale = (dim is None or str(dim).startswith(_OWN_SYMBOL) for dim in dims)
                pairs = zip(dims, stale, strict=True)
                value.shape = ir.Shape(next(self.symbols) if old else dim for dim, old in pairs)

    def _type(self, value: ir.Value) -> onnx.TypeProto:
        if value not in self.types:
            kind = onnx.TypeProto()
            if isinstance(value.type, ir.TensorType):
                kind = onnx.helper.make_tensor_type_proto(value.type.dtype, dimensions(value))
            elif value.type is not None:
                ir.serde.serialize_type_into(kind, value.type)
            self.types[value] = kind
        return self.types[value]

    def _from_bodies(self, node: ir.Node, bodies: Sequence[ir.Graph]) -> list[onnx.TypeProto]:
        """If gives what its branches agree on; a loop, only the element types of its body."""
        inferred = []
        for back in range(-len(node.outputs), 0):
            ends = [
                self._type(b.outputs[back]).tensor_type for b in bodies if len(b.outputs) >= -back
            ]
            shapes = [_read(end) for end in ends if end.HasField("shape")]
            dims = None
            if node.op_type == "If" and len(shapes) == 2 and len(shapes[0]) == len(shapes[1]):
                dims = [a if a == b else None for a, b in zip(*shapes, strict=True)]
            known = node.domain == "" and node.op_type != "SequenceMap" and ends
            element = ends[0].elem_type if known else 0
            kind = onnx.helper.make_tensor_type_proto(element, dims)
            inferred.append(kind if element else onnx.TypeProto())
        return inferred

    def _assign(self, node: ir.Node, value: ir.Value, kind: onnx.TypeProto) -> None:
        declared = value.is_graph_output() and value.type is not None
        if not kind.tensor_type.elem_type:
            if not declared:
                value.shape = None
                value.type = ir.serde.deserialize_type_proto_for_type(kind) or value.type
            return
        dims = _read(kind.tensor_type) if kind.tensor_type.HasField("shape") else None
        better = (
            _SIZED_BY_SYMBOLS[node.op_type](node) if node.op_type in _SIZED_BY_SYMBOLS else None
        )
        if dims is None:
            dims = better
        elif better is not None and len(better) == len(dims):
            dims = [b if a is None else a for a, b in zip(dims, better, strict=True)]
        if dims is not None:
            dims = [next(self.symbols) if dim is None else dim for dim in dims]
        self.types[value] = onnx.helper.make_tensor_type_proto(kind.tensor_type.elem_type, dims)
        if not declared:
            value.type = ir.TensorType(ir.DataType(kind.tensor_type.elem_type))
            value.shape = None if dims is None else ir.Shape(dims)


def _read(tensor: onnx.TypeProto.Tensor) -> list[Dim]:
    return [
        d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in tensor.shape.dim
    ]
