"""Element types and shapes of a model's values.

ONNX infers each node, and `symbols` supplies the sizes that it cannot follow. Taking the nodes one
at a time reads no weight, gets past a computed Reshape at any opset, and lets the many nodes that
ask ONNX the same question share one answer.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from quantcli.graph import symbols
from quantcli.graph.edit import is_constant, subgraphs
from quantcli.graph.symbols import Dim, dimensions, rank

__all__ = ["Kind", "conflict", "dimensions", "infer_node", "infer_shapes", "rank"]

_SIZED_BY_SYMBOLS = {
    "Reshape": symbols.reshaped,
    "Expand": symbols.expanded,
    "Range": symbols.counted,
    "Conv": symbols.convolved,
}
_SIZED_BY_FLOATS = ("Resize", "Upsample", "Range", "OneHot")
_OWN_SYMBOL = "size__"
_LARGEST_PARAMETER = 64  # elements of a constant that may decide a shape
_REFUSALS = (
    onnx.defs.SchemaError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    ValueError,
)
_A = ir.AttributeType
_PLAIN_ATTRIBUTES = (_A.INT, _A.FLOAT, _A.STRING)
_LISTED_ATTRIBUTES = (_A.INTS, _A.FLOATS, _A.STRINGS)


class Kind(NamedTuple):
    """A value's type. By default nothing is known."""

    element: int = 0
    dims: tuple[Dim, ...] | None = None
    container: bytes = b""
    """The serialized type of a sequence or an optional."""


def infer_shapes(
    model: ir.Model, outputs: bool = False, custom: Callable[[ir.Node], None] = lambda _: None
) -> None:
    """Work out every inner value's type and shape from the inputs, in place.

    Shapes that the file declared are replaced, since they are often left over from another input
    size. Those of custom operators stay, since nothing can infer them. So do those of graph
    outputs, unless they are wrong, or `outputs` asks for those that are known in full. `custom` may
    give types to the outputs of a node that ONNX does not know.
    """
    (inference := _Inference(model, custom)).visit(model.graph)
    for value in model.graph.outputs if outputs else ():
        dims = inference.kinds.get(value, Kind()).dims
        if dims is not None and all(isinstance(dim, int) for dim in dims):
            value.shape = ir.Shape(dims)


def conflict(declared: Sequence[Dim] | None, found: Sequence[Dim] | None) -> bool:
    if declared is None or found is None:
        return False
    pairs = zip(declared, found, strict=False)
    differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    return differ or len(declared) != len(found)


def infer_node(node: ir.Node, kinds: Sequence[Kind | None], version: int) -> list[Kind]:
    if Kind() in kinds:
        return [Kind()] * len(node.outputs)
    aliases: dict[Dim, Dim] = {}
    for kind in filter(None, kinds):
        for dim in kind.dims or ():
            if isinstance(dim, str):
                aliases.setdefault(dim, f"s{len(aliases)}")
    floats = node.op_type in _SIZED_BY_FLOATS
    answer = _ask_onnx(
        node.op_type,
        version,
        tuple(map(_setting, node.attributes.values())),
        tuple(kind and _renamed(kind, aliases) for kind in kinds),
        tuple(value and _parameter(value, floats) for value in node.inputs),
        tuple(bool(value.name) for value in node.outputs),
    )
    names = {alias: name for name, alias in aliases.items()}
    return [_renamed(kind, names) for kind in answer]


def _renamed(kind: Kind, names: dict[Dim, Dim]) -> Kind:
    """A symbol without a new name becomes an unknown size."""
    if not kind.dims:
        return kind
    return Kind(kind.element, tuple([names.get(d) if type(d) is str else d for d in kind.dims]))


def _setting(attr: ir.Attr) -> Hashable:
    if attr.type in _PLAIN_ATTRIBUTES:
        return attr.name, attr.type, attr.value
    if attr.type in _LISTED_ATTRIBUTES:
        return attr.name, attr.type, tuple(attr.value)
    return ir.serde.serialize_attribute(attr).SerializeToString()


def _parameter(value: ir.Value, floats: bool) -> bytes | None:
    """The content of a short vector that is constant, or that follows from fixed sizes."""
    tensor = value.const_value
    if tensor is None or not is_constant(value):
        content = symbols.fixed_content(value)
        return None if content is None else content.tobytes()
    telling = tensor.dtype.is_integer() or (floats and tensor.dtype.is_floating_point())
    short = telling and len(tensor.shape) < 2 and tensor.size <= _LARGEST_PARAMETER
    return tensor.numpy().tobytes() if short else None


@lru_cache(maxsize=4096)
def _ask_onnx(
    op_type: str,
    version: int,
    settings: tuple[Any, ...],
    kinds: tuple[Kind | None, ...],
    contents: tuple[bytes | None, ...],
    wanted: tuple[bool, ...],
) -> tuple[Kind, ...]:
    inputs = [f"x{index}" if kind else "" for index, kind in enumerate(kinds)]
    outputs = [f"y{index}" if named else "" for index, named in enumerate(wanted)]
    node = onnx.NodeProto(op_type=op_type, input=inputs, output=outputs)
    for setting in settings:
        if isinstance(setting, bytes):
            node.attribute.add().ParseFromString(setting)
        else:
            ir.serde.serialize_attribute_into(node.attribute.add(), ir.Attr(*setting))
    types, data = {}, {}
    for name, kind, content in zip(inputs, kinds, contents, strict=True):
        if kind is not None:
            types[name] = _to_proto(kind)
        if kind is not None and content is not None:
            array = np.frombuffer(content, ir.DataType(kind.element).numpy())
            data[name] = onnx.numpy_helper.from_array(array if kind.dims else array.reshape(()))
    try:
        schema = onnx.defs.get_schema(op_type, version)
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except _REFUSALS:
        inferred = {}  # an unknown shape only makes its readers more careful
    return tuple(_from_proto(inferred[name]) if name in inferred else Kind() for name in outputs)


def _to_proto(kind: Kind) -> onnx.TypeProto:
    if kind.container:
        return onnx.TypeProto.FromString(kind.container)
    return onnx.helper.make_tensor_type_proto(kind.element, kind.dims)


def _from_proto(proto: onnx.TypeProto) -> Kind:
    if not proto.HasField("tensor_type"):
        # The shapes inside a container would hold aliases that mean nothing to the next node.
        return _container(ir.serde.deserialize_type_proto_for_type(proto))
    tensor = proto.tensor_type
    if not tensor.elem_type:
        return Kind()
    sizes = (
        d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in tensor.shape.dim
    )
    return Kind(tensor.elem_type, tuple(sizes) if tensor.HasField("shape") else None)


def _container(declared: ir.TypeProtocol | None) -> Kind:
    proto = onnx.TypeProto()
    if declared is not None:
        ir.serde.serialize_type_into(proto, declared)
    return Kind(container=proto.SerializeToString())


@lru_cache(maxsize=4096)
def _shape(dims: tuple[Dim, ...]) -> ir.Shape:
    return ir.Shape(dims, frozen=True)


class _Inference:
    def __init__(self, model: ir.Model, custom: Callable[[ir.Node], None]) -> None:
        self.version, self.custom = model.opset_imports.get("", 1), custom
        self.kinds: dict[ir.Value, Kind] = {}
        ends = [value for graph in model.graphs() for value in (*graph.inputs, *graph.outputs)]
        taken = {dim for value in ends for dim in dimensions(value) or ()}
        self.symbols = (name for n in count() if (name := f"{_OWN_SYMBOL}{n}") not in taken)

    def visit(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None and is_constant(value):
                dims = tuple(tensor.shape.numpy())
                self.kinds[value] = Kind(int(tensor.dtype), dims)
                value.type, value.shape = ir.TensorType(tensor.dtype), _shape(dims)
        for node in graph:
            if bodies := list(subgraphs(node)):
                for body in bodies:
                    self.visit(body)
                inferred = self._from_bodies(node, bodies)
            elif node.domain == "":
                kinds = [None if value is None else self._kind(value) for value in node.inputs]
                inferred = infer_node(node, kinds, self.version)
                if not inferred or not inferred[0].element:
                    self.custom(node)  # onnxruntime has a few operators in the standard domain
            else:
                self.custom(node)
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

    def _kind(self, value: ir.Value) -> Kind:
        if value in self.kinds:
            return self.kinds[value]
        if not isinstance(value.type, ir.TensorType):
            return _container(value.type)
        dims = dimensions(value)
        return Kind(int(value.type.dtype), None if dims is None else tuple(dims))

    def _from_bodies(self, node: ir.Node, bodies: Sequence[ir.Graph]) -> list[Kind]:
        """If gives what its branches agree on; a loop, only the element types of its body."""
        inferred = []
        for back in range(-len(node.outputs), 0):
            ends = [self._kind(body.outputs[back]) for body in bodies if len(body.outputs) >= -back]
            shapes = [end.dims for end in ends if end.dims is not None]
            dims = None
            if node.op_type == "If" and len(shapes) == 2 and len(shapes[0]) == len(shapes[1]):
                dims = tuple(a if a == b else None for a, b in zip(*shapes, strict=True))
            known = node.domain == "" and node.op_type != "SequenceMap" and ends and ends[0].element
            inferred.append(Kind(ends[0].element, dims) if known else Kind())
        return inferred

    def _assign(self, node: ir.Node, value: ir.Value, kind: Kind) -> None:
        declared = value.is_graph_output() and value.type is not None
        if not kind.element:
            if not declared:
                value.shape = None
            if not declared and kind.container:
                value.type = ir.serde.deserialize_type_proto_for_type(_to_proto(kind))
            return
        dims = kind.dims
        if dims is None or None in dims:
            dims = self._completed(node, dims)
        self.kinds[value] = Kind(kind.element, dims)
        if not declared:
            value.type = ir.TensorType(ir.DataType(kind.element))
            value.shape = None if dims is None else _shape(dims)
        elif conflict(dimensions(value), dims):
            value.shape = ir.Shape(None if _OWN_SYMBOL in str(dim) else dim for dim in dims or ())

    def _completed(self, node: ir.Node, dims: Sequence[Dim] | None) -> tuple[Dim, ...] | None:
        """Each unknown size as one that `symbols` can follow, or else as a new symbol."""
        better = (
            _SIZED_BY_SYMBOLS[node.op_type](node) if node.op_type in _SIZED_BY_SYMBOLS else None
        )
        if dims is None:
            dims = better
        elif better is not None and len(better) == len(dims):
            dims = [b if a is None else a for a, b in zip(dims, better, strict=True)]
        return None if dims is None else tuple(next(self.symbols) if d is None else d for d in dims)
