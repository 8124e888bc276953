"""The QuantizeLinear and DequantizeLinear nodes of activations."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantcli.calibration.grids import SolvedSite
from quantcli.calibration.plan import Site
from quantcli.calibration.solve import integer_tensor
from quantcli.calibration.transform import Transform
from quantcli.core.arithmetic import Grid
from quantcli.graph import edit


class Activations:
    """Quantizes each site once, and gives each reader a DequantizeLinear of its own."""

    def __init__(self, editor: edit.Editor, sites: Mapping[Site, SolvedSite]) -> None:
        self._editor, self.sites = editor, sites
        self._values = {value.name: value for value in edit.values(editor.model)}
        self._codes: dict[tuple[Site, ir.Graph | None], ir.Value] = {}
        self._parameters: dict[Grid, list[ir.Value]] = {}
        # The Mul and Add nodes that apply transforms, which a neighbour may be able to absorb.
        self.affine_nodes: list[ir.Node] = []
        for site in sites:
            if site.at_source:
                self._quantize_at_source(site)

    def original(self, site: Site) -> ir.Value:
        """The float tensor that `site` quantizes."""
        return self._values[site.tensor]

    def rebind(self, old: ir.Value, new: ir.Value) -> None:
        """Note that `new` is about to take the place of `old`."""
        self._values[old.name] = new

    def read(self, site: Site, reader: ir.Node) -> ir.Value:
        """The dequantized, still transformed tensor, in front of `reader`."""
        key = site, None if site.at_source else reader.graph
        grid = self._grid(site)
        if key not in self._codes:
            value = self._transformed(site, reader)
            stem = f"{site.tensor}_q"
            self._codes[key] = self._editor.before(reader, "QuantizeLinear", [value, *grid], stem)
        inputs = [self._codes[key], *grid]
        return self._editor.before(reader, "DequantizeLinear", inputs, f"{site.tensor}_dq")

    def restore_for_float_readers(self) -> None:
        """Give the original units back to all that still read a tensor quantized at its source."""
        for site in self.sites:
            if not site.at_source:
                continue
            codes = self._codes[site, None]
            quantizer = codes.producer()
            assert quantizer is not None
            value = quantizer.inputs[0]
            assert value is not None
            if len(value.uses()) == 1 and not value.is_graph_output():
                continue
            nodes = self._restoring(site, codes)
            quantizer.append(nodes)
            self._editor.take_over(value, nodes[-1].outputs[0])
            quantizer.replace_input_with(0, value)

    def _restoring(self, site: Site, codes: ir.Value) -> list[ir.Node]:
        editor, transform = self._editor, self.sites[site].transform
        nodes = [editor.node("DequantizeLinear", [codes, *self._grid(site)], f"{site.tensor}_dq")]
        if transform is not None:
            for op_type, operand in ("Mul", transform.scale), ("Add", transform.shift):
                if operand is not None:
                    stem = f"{site.tensor}_restore"
                    inputs = [
                        nodes[-1].outputs[0],
                        editor.constant(transform.shaped(operand), stem),
                    ]
                    nodes.append(editor.node(op_type, inputs, stem))
        return nodes

    def _quantize_at_source(self, site: Site) -> None:
        value = self.original(site)
        node = self._editor.node("QuantizeLinear", [value, *self._grid(site)], f"{site.tensor}_q")
        producer = value.producer()
        assert producer is not None
        producer.append(node)
        self._codes[site, None] = node.outputs[0]

    def _transformed(self, site: Site, reader: ir.Node) -> ir.Value:
        value = self.original(site)
        transform: Transform | None = self.sites[site].transform
        if transform is None:
            return value
        offset = None if transform.shift is None else -transform.shift * transform.gain
        for op_type, operand in ("Mul", transform.gain), ("Add", offset):
            if operand is not None:
                stem = f"{site.tensor}_equalise"
                inputs = [value, self._editor.constant(transform.shaped(operand), stem)]
                node = self._editor.node(op_type, inputs, stem)
                reader.prepend(node)
                self.affine_nodes.append(node)
                value = node.outputs[0]
        return value

    def _grid(self, site: Site) -> list[ir.Value]:
        grid = self.sites[site].grid
        if grid not in self._parameters:
            zero_point = integer_tensor(np.asarray(grid.zero_point), grid.type.name)
            self._parameters[grid] = [
                self._editor.constant(np.float32(grid.scale), "scale"),
                self._editor.constant(zero_point, "zero_point"),
            ]
        return self._parameters[grid]
