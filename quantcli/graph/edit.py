"""Reading and changing a graph, subgraphs included."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from quantcli.numerics.arrays import Array

# That of onnxruntime's own operators.
RUNTIME_DOMAIN = "com.microsoft"
# In the metadata of each node that decodes a table, where it also keeps fusion away. The value
# versions the layout.
DECODER_MARK = {"quantcli.table": "1"}


def is_decoder(node: ir.Node) -> bool:
    return DECODER_MARK.keys() <= node.metadata_props.keys()


def is_constant(value: ir.Value | None) -> bool:
    """Whether `value` is an initializer that callers cannot override."""
    return value is not None and value.const_value is not None and not value.is_graph_input()


def constant(value: ir.Value | None) -> Array | None:
    """The read-only content of a constant, or None for any other value."""
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An input, or None where an optional one is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """The one node that reads `value`, if nothing else does and it sits in the same graph."""
    consumers = value.consumers()
    if value.is_graph_output() or len(consumers) != 1 or consumers[0].graph is not value.graph:
        return None
    return consumers[0]


def opset(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH:
            yield attr.as_graph()
        elif attr.type == ir.AttributeType.GRAPHS:
            yield from attr.as_graphs()


def values(model: ir.Model) -> Iterator[ir.Value]:
    """Every input, initializer and node output, once each, outer graphs first."""
    for graph in model.graphs():
        yield from graph.inputs
        yield from (v for v in graph.initializers.values() if not v.is_graph_input())
        for node in graph:
            yield from node.outputs


class Editor:
    """Adds nodes and constants to one model, under names that are new in all its graphs."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken = {value.name for value in values(model)}
        self._taken |= {node.name for node in model.graph.all_nodes()}
        self._next: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        """`stem`, numbered if that name is in use."""
        name = stem
        while name in self._taken:
            self._next[stem] = self._next.get(stem, 0) + 1
            name = f"{stem}_{self._next[stem]}"
        self._taken.add(name)
        return name

    def constant(self, content: ArrayLike | ir.TensorProtocol, stem: str) -> ir.Value:
        """A new initializer of the main graph, which every subgraph can see."""
        tensor = (
            content if isinstance(content, ir.TensorProtocol) else ir.Tensor(np.asarray(content))
        )
        value = ir.Value(
            name=self.fresh(stem),
            const_value=tensor,
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
        )
        self.model.graph.register_initializer(value)
        return value

    def before(
        self,
        anchor: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        stem: str,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Value:
        """Insert a one-output node in front of `anchor`, and return its output."""
        node = self.node(op_type, inputs, stem, domain, **attributes)
        anchor.prepend(node)
        return node.outputs[0]

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        stem: str,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Node:
        """A one-output node that is in no graph yet. It and its output share a name."""
        name = self.fresh(stem)
        outputs = [ir.Value(name=name)]
        return ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name)

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """Give the fresh node output `new` the name, type and every reader of `old`."""
        name = old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name, new.name = self.fresh(f"{name}_old"), name
        new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string


def part_of(
    model: ir.Model, inputs: Mapping[ir.Value, ir.Value], outputs: Sequence[ir.Value]
) -> ir.Model:
    """A model that computes `outputs` from constants and `inputs`, for which new values stand."""
    imports, copies = dict(model.opset_imports), dict(inputs)
    graph = ir.Graph(list(inputs.values()), [], nodes=[], opset_imports=imports, name="part")
    needed, pending = set[ir.Node](), list(outputs)
    for value in pending:
        if value not in inputs and (node := value.producer()) and node not in needed:
            needed.add(node)
            pending += filter(None, node.inputs)
    for value in dict.fromkeys(pending):
        if value not in inputs and value.producer() is None:
            copies[value] = ir.Value(name=value.name, const_value=value.const_value)
            graph.register_initializer(copies[value])
    for node in filter(needed.__contains__, model.graph.all_nodes()):
        copies |= {value: ir.Value(name=value.name) for value in node.outputs}
        given, made = [v and copies[v] for v in node.inputs], [copies[v] for v in node.outputs]
        graph.append(
            ir.Node(node.domain, node.op_type, given, node.attributes.values(), outputs=made)
        )
    graph.outputs.extend(copies[value] for value in outputs)
    return ir.Model(graph, ir_version=max(model.ir_version, 4))


def remove_unused(model: ir.Model) -> None:
    """Drop the nodes and constants that no output depends on."""
    _remove_unused_nodes(model.graph)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


def _remove_unused_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for inner in subgraphs(node):
                _remove_unused_nodes(inner)
            continue
        for nested in (n for inner in subgraphs(node) for n in inner.all_nodes()):
            for index in range(len(nested.inputs)):
                nested.replace_input_with(index, None)
        graph.remove(node, safe=True)


def make_names_unique(model: ir.Model) -> None:
    """Name the unnamed nodes and number repeated names; the first holder keeps its own."""
    editor = Editor(model)
    seen: set[str] = set()
    for node in model.graph.all_nodes():
        if not node.name or node.name in seen:
            node.name = editor.fresh(node.name or node.op_type)
        seen.add(node.name)
    seen.clear()
    for value in list(values(model)):
        if not value.name:
            continue  # an optional output that is left out
        if value.name in seen:
            value.name = editor.fresh(value.name)
        seen.add(value.name)
