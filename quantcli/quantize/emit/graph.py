"""Writing a solution into the graph: tables with their decoders, and layers as QDQ."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from quantcli.graph import edit
from quantcli.graph.edit import Editor, remove_unused
from quantcli.graph.folding import fold
from quantcli.numerics.arithmetic import QParams
from quantcli.quantize.embedding.decoder import decode_lookup
from quantcli.quantize.embedding.head import rewrite_head
from quantcli.quantize.embedding.split import joined
from quantcli.quantize.embedding.stored import Stored
from quantcli.quantize.embedding.verify import check_decoder
from quantcli.quantize.embedding.writer import Writer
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
        if "places" in parts:
            parts = joined(Writer(editor, model.graph[0]), parts, table.width)
        stored = Stored(table, solved.coding, solved.peak, **parts)
        for lookup, mask in zip(table.lookups, table.lookup_masks, strict=True):
            lookup = replace(lookup, node=nodes[lookup.node.name])
            write = Writer(editor, lookup.node)
            decoded = decode_lookup(write, stored, lookup, mask)
            check_decoder(model, stored, lookup, mask, decoded, solved.decoded)
            write.replace_anchor(decoded)
        for head in table.tied:
            head, qparams = (
                replace(head, node=nodes[head.node.name]),
                heads.get(head.node.name or ""),
            )
            rewrite_head(Writer(editor, head.node), stored, head, qparams, plan.target.symmetric)
    remove_unused(model)
    return model


class Emitter:
    """Rewrites a copy of `model`, which has the planned one's names, one node at a time."""

    def __init__(self, model: ir.Model, solution: Solution) -> None:
        self.model, self._plan = model.clone(), solution.plan
        self._editor = edit.Editor(self.model)
        self.nodes = {node.name or "": node for node in self.model.graph.all_nodes()}
        self.activations = Activations(self._editor, solution.quantizers)
        self.layers = Layers(self._editor, self.activations, self.nodes)
        for operator in self._plan.operators:
            node = self.nodes[operator.name]
            for index, quantizer in operator.inputs.items():
                node.replace_input_with(index, self.activations.read(quantizer, node))

    def finish(self) -> ir.Model:
        edit.remove_unused(self.model)
        for node in self.activations.affine_nodes:
            fold(self._editor, node)
        layers = (x for x in self._plan.layers if not x.at_load)
        gives_codes = {x.layer.name: bool(x.output) if x.fuses else None for x in layers}
        for final_pass in self._plan.target.final_passes:
            final_pass(self._editor, gives_codes)
        edit.remove_unused(self.model)
        return self.model


def emit(model: ir.Model, solution: Solution) -> ir.Model:
    emitter = Emitter(model, solution)
    for planned in solution.plan.layers:
        emitter.layers.rewrite(planned, solution.layers[planned.layer.label])
    return emitter.finish()
