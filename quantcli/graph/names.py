"""Names that are unique across all the graphs of a model."""

import onnx_ir as ir

from quantcli.graph.edit import Editor, values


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
