"""Constants that a Loop carries from one iteration to the next, unchanged."""

from functools import partial

import onnx_ir as ir

from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Edit, Rule, Stage
from quantcli.graph.edit import attribute, is_constant, is_op

# A Loop's inputs, and its body's, start with the count and the condition.
_FIRST_CARRIED = 2


def _loop_constants(node: ir.Node) -> Edit | None:
    """Paddle's exporter passes weights in like this, where nothing can tell that they are fixed."""
    body: ir.Graph = attribute(node, "body")
    for index in range(_FIRST_CARRIED, len(node.inputs)):
        given, inner, returned = node.inputs[index], body.inputs[index], body.outputs[index - 1]
        copy = returned.producer()
        source = copy.inputs[0] if copy is not None and is_op(copy, "Identity") else returned
        result = node.outputs[index - _FIRST_CARRIED]
        returns = sum(value in (inner, returned) for value in body.outputs)
        is_private = not result.is_graph_output() and returns == 1
        if is_constant(given) and source is inner and is_private and len(node.outputs) > 1:
            return Edit(partial(_read_directly, node=node, index=index))
    return None


def _read_directly(rewriter: Rewriter, node: ir.Node, index: int) -> None:
    body: ir.Graph = attribute(node, "body")
    given, place = node.inputs[index], index - _FIRST_CARRIED
    assert given is not None
    returned = body.outputs.pop(index - 1)
    body.inputs.pop(index).replace_all_uses_with(given)
    rewriter.prune(returned.producer())
    node.outputs[place].replace_all_uses_with(given)
    for later in range(index + 1, len(node.inputs)):
        node.replace_input_with(later - 1, node.inputs[later])
    node.resize_inputs(len(node.inputs) - 1)
    for later in range(place + 1, len(node.outputs)):
        rewriter.take_over(node.outputs[later], node.outputs[later - 1])
    node.resize_outputs(len(node.outputs) - 1)


RULES = (
    Rule(
        "loop_constants",
        "Constants that a Loop carries unchanged are read directly",
        Stage.TIDY,
        ("Loop",),
        _loop_constants,
    ),
)
