"""Bring any valid model into the one form that the rest of the engine reads."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, LiftConstantsToInitializersPass

from quantcli.core.errors import ModelError
from quantcli.graph.edit import remove_unused
from quantcli.graph.fold import fold_constants
from quantcli.graph.names import make_names_unique
from quantcli.graph.shapes import infer_shapes

_FIRST_IR_WITH_UNLISTED_INITIALIZERS = 4


def prepare(model: ir.Model, *, fold: bool = True) -> ir.Model:
    """An equal model without functions, with plain constants, unique names and known shapes."""
    model = model.clone()
    unlist_initializers(model)
    try:
        if model.functions:
            _inline(model)
        model.graph.sort()
    except (ValueError, ir.passes.PassError) as error:
        raise ModelError(f"The graph is not valid: {error}. Export the model again.") from error
    make_names_unique(model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    remove_unused(model)
    if fold:
        fold_constants(model)
    infer_shapes(model)
    return model


def unlist_initializers(model: ir.Model) -> None:
    """Old exporters list every weight as an input. Where only some are, callers may feed them."""
    graph = model.graph
    old_format = model.ir_version < _FIRST_IR_WITH_UNLISTED_INITIALIZERS
    if old_format or all(value.is_graph_input() for value in graph.initializers.values()):
        fed = [value for value in graph.inputs if not value.is_initializer()]
        graph.inputs.clear()
        graph.inputs.extend(fed)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_UNLISTED_INITIALIZERS)


def _inline(model: ir.Model) -> None:
    domains = {domain for domain, _, _ in model.functions}
    InlinePass()(model)
    for domain in domains - {"", *(node.domain for node in model.graph.all_nodes())}:
        model.opset_imports.pop(domain, None)
