"""Writing a solution into the graph as QDQ. Nothing is decided here."""

import onnx_ir as ir

from quantcli.calibration.absorb import absorb_transforms
from quantcli.calibration.barriers import add_barriers
from quantcli.calibration.emit_activations import Activations
from quantcli.calibration.emit_layers import Layers
from quantcli.calibration.plan import Plan
from quantcli.calibration.solve import Solution
from quantcli.graph import edit
from quantcli.graph.opset import raise_opset

PER_CHANNEL_OPSET, _OTHER_WIDTHS_OPSET = 13, 21


def required_opset(plan: Plan) -> int:
    """The oldest opset that can express `plan`."""
    widths = {site.scheme.bits for site in plan.sites} | {x.weights.type.bits for x in plan.layers}
    blocks = any(planned.weights.block_size for planned in plan.layers)
    return _OTHER_WIDTHS_OPSET if blocks or widths - {8} else PER_CHANNEL_OPSET


def emit(model: ir.Model, solution: Solution) -> ir.Model:
    """A quantized copy of `model`, which has the node and tensor names of the planned one."""
    plan = solution.plan
    model = raise_opset(model.clone(), required_opset(plan))
    editor = edit.Editor(model)
    nodes = {node.name: node for node in model.graph.all_nodes()}
    activations = Activations(editor, solution.sites)
    layers = Layers(editor, activations, nodes)
    planned_layers = {planned.layer.name: planned for planned in plan.layers}
    operators = {operator.name: operator for operator in plan.operators}
    for name, node in nodes.items():
        if name in planned_layers:
            layers.rewrite(planned_layers[name], solution.layers[name])
        elif name in operators:
            for index, site in operators[name].inputs.items():
                node.replace_input_with(index, activations.read(site, node))
    activations.restore_for_float_readers()
    edit.remove_unused(model)
    absorb_transforms(editor, activations.affine_nodes)
    add_barriers(editor, plan)
    edit.remove_unused(model)
    return model
