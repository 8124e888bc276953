"""Comparing two models one rewrite at a time, so that no difference is passed on and amplified."""

from collections.abc import Mapping

import onnx_ir as ir

from quantcli.graph.edit import is_constant


def rewritten_values(original: ir.Model, candidate: ir.Model) -> set[str]:
    """The inner floats of the main graph that both models have, and compute in different ways."""
    before = {value.name: _recipe(node) for node in original.graph for value in node.outputs}
    return {
        value.name
        for node in candidate.graph
        for value in node.outputs
        if value.name
        and value.name in before
        and before[value.name] != _recipe(node)
        and isinstance(value.type, ir.TensorType)
        and value.type.dtype.is_floating_point()
        and not value.is_graph_output()
    }


def cut_open(model: ir.Model, inputs: Mapping[str, str]) -> ir.Model:
    """A copy in which each of these values is an output, and its readers take a new input."""
    model = model.clone()
    for value in [v for node in model.graph for v in node.outputs if v.name in inputs]:
        fed = ir.Value(name=inputs[value.name or ""], type=value.type)
        value.replace_all_uses_with(fed)
        model.graph.inputs.append(fed)
        model.graph.outputs.append(value)
    return model


def _recipe(node: ir.Node) -> tuple[str | None, ...]:
    return node.op_type, *(v.name for v in node.inputs if v is not None and not is_constant(v))
