"""Writing a solution into the graph: tables with their decoders, and layers as QDQ."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from quantcli.graph import edit
from quantcli.graph.edit import Editor, remove_unused
from quantcli.numerics.arithmetic import QParams
from quantcli.quantize.embedding.decoder import decode_lookup
from quantcli.quantize.embedding.head import rewrite_head
from quantcli.quantize.embedding.stored import Stored
from quantcli.quantize.embedding.verify import check_decoder
from quantcli.quantize.embedding.writer import Writer
from quantcli.quantize.emit.absorb import absorb_transforms
from quantcli.quantize.emit.activations import Activations
from quantcli.quantize.emit.layers import Layers
from quantcli.quantize.plan.plan import Plan
from quantcli.quantize.solve.solver import Solution
from quantcli.quantize.solve.tables import SolvedTable


def emit_tables(
    model: ir.Model, plan: Plan, tables: Mapping[str, SolvedTable], heads: Mapping[str, QParams]
) -> ir.Model:
    """A copy of `model` with codes for tables. A head not in `heads` scales each token itself."""
    model = model.clone()
    editor, nodes = Editor(model), {node.name: node for node in model.graph.all_nodes()}
    for table in (planned.table for planned in plan.tables):
        solved = tables[table.name]
        parts = {k: editor.constant(x, f"{table.name}_{k}") for k, x in solved.parts.items()}
        stored = Stored(table, solved.coding, solved.peak, **parts)
        for lookup, mask in zip(table.lookups, table.lookup_masks, strict=True):
            lookup = replace(lookup, node=nodes[lookup.node.name])
            write = Writer(editor, lookup.node)
            decoded = decode_lookup(write, stored, lookup, mask)
            check_decoder(model, stored, lookup, mask, decoded)
            write.replace_anchor(decoded)
        for head in table.tied:
            head, qparams = (
                replace(head, node=nodes[head.node.name]),
                heads.get(head.node.name or ""),
            )
            rewrite_head(Writer(editor, head.node), stored, head, qparams, plan.target.symmetric)
    remove_unused(model)
    return model


def emit(model: ir.Model, solution: Solution) -> ir.Model:
    """A quantized copy of `model`, which has the node and tensor names of the planned one."""
    plan, model = solution.plan, model.clone()
    editor = edit.Editor(model)
    nodes = {node.name: node for node in model.graph.all_nodes()}
    activations = Activations(editor, solution.quantizers)
    layers = Layers(editor, activations, nodes)
    planned_layers = {planned.layer.name: planned for planned in plan.layers}
    operators = {operator.name: operator for operator in plan.operators}
    for name, node in nodes.items():
        if name in planned_layers:
            layers.rewrite(planned_layers[name], solution.layers[name])
        elif name in operators:
            for index, quantizer in operators[name].inputs.items():
                node.replace_input_with(index, activations.read(quantizer, node))
    activations.restore_for_float_readers()
    edit.remove_unused(model)
    absorb_transforms(editor, activations.affine_nodes)
    gives_codes = {k: bool(x.output) if x.fuses else None for k, x in planned_layers.items()}
    for final_pass in plan.target.final_passes:
        final_pass(editor, gives_codes)
    edit.remove_unused(model)
    return model
