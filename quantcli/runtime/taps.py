"""Making inner tensors visible, those inside If and Loop included."""

from collections.abc import Iterable

import onnx_ir as ir

from quantcli.graph import edit
from quantcli.graph.opset import raise_opset

_SEQUENCES_IN_CONTROL_FLOW = 16
_LIST = ir.SequenceType(ir.TensorType(ir.DataType.FLOAT))


def owners(model: ir.Model) -> dict[ir.Graph, ir.Node]:
    """The node that holds each subgraph."""
    return {inner: node for node in model.graph.all_nodes() for inner in edit.subgraphs(node)}


def nesting(graph: ir.Graph | None, owner_of: dict[ir.Graph, ir.Node]) -> list[ir.Graph]:
    """The subgraphs that lead to `graph`, outermost first."""
    if graph is None or graph not in owner_of:
        return []
    return [*nesting(owner_of[graph].graph, owner_of), graph]


def tapped(model: ir.Model, tensors: Iterable[str]) -> tuple[ir.Model, dict[str, str]]:
    """A copy of `model` with an output for each float32 tensor, and those outputs' names.

    A tensor inside a subgraph comes out as a list, with an entry for each time it was computed.
    """
    names = list(tensors)
    model = model.clone()
    by_name = {value.name: value for value in edit.values(model)}
    if any(by_name[name].graph is not model.graph for name in names):
        model = raise_opset(model, _SEQUENCES_IN_CONTROL_FLOW)
        by_name = {value.name: value for value in edit.values(model)}
    editor, owner_of, outputs = edit.Editor(model), owners(model), {}
    for name in names:
        value = by_name[name]
        if path := nesting(value.graph, owner_of):
            empty = editor.before(model.graph[0], "SequenceEmpty", [], "taps")
            value = _thread(editor, owner_of, path, empty, value)
        elif value.producer() is None:
            value = _append(editor, model.graph, "Identity", [value], value.type)
        if not value.is_graph_output():
            model.graph.outputs.append(value)
        outputs[name] = value.name or ""
    return model, outputs


def _thread(
    editor: edit.Editor,
    owner_of: dict[ir.Graph, ir.Node],
    path: list[ir.Graph],
    seen: ir.Value,
    value: ir.Value,
) -> ir.Value:
    """Pass the list `seen` down through `path`, and return it with `value` appended."""
    graph, owner = path[0], owner_of[path[0]]
    position = len(owner.outputs)
    if owner.op_type == "Loop":
        position = len(graph.inputs) - 2  # after the carried values, before the scan outputs
        owner.resize_inputs(position + 3)
        owner.replace_input_with(position + 2, seen)
        inner = ir.Value(name=editor.fresh("taps"), type=_LIST)
        graph.inputs.append(inner)
    else:
        inner = seen
        for other in edit.subgraphs(owner):
            if other is not graph:
                other.outputs.append(_append(editor, other, "Identity", [seen], _LIST))
    if len(path) > 1:
        result = _thread(editor, owner_of, path[1:], inner, value)
    else:
        result = _append(editor, graph, "SequenceInsert", [inner, value], _LIST)
    graph.outputs.insert(position + (owner.op_type == "Loop"), result)
    return _insert_output(editor, owner, position)


def _insert_output(editor: edit.Editor, node: ir.Node, position: int) -> ir.Value:
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = editor.fresh("taps")
    for index in range(len(node.outputs) - 1, position, -1):
        editor.take_over(node.outputs[index - 1], node.outputs[index])
    added = node.outputs[position]
    added.type, added.shape = _LIST, None
    return added


def _append(
    editor: edit.Editor,
    graph: ir.Graph,
    op_type: str,
    inputs: list[ir.Value],
    type_: ir.TypeProtocol | None,
) -> ir.Value:
    node = editor.node(op_type, inputs, "taps")
    graph.append(node)
    node.outputs[0].type = type_
    return node.outputs[0]
