"""The QuantizeLinear and DequantizeLinear nodes of activations."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantcli.graph import edit
from quantcli.numerics.arithmetic import QParams
from quantcli.quantize.plan.plan import Quantizer
from quantcli.quantize.solve.activations import SolvedQuantizer
from quantcli.quantize.solve.solver import integer_tensor
from quantcli.quantize.transforms.transform import GROUP, ROTATION, Transform


class Activations:
    """Writes each quantizer once, and gives each reader a DequantizeLinear of its own."""

    def __init__(
        self, editor: edit.Editor, quantizers: Mapping[Quantizer, SolvedQuantizer]
    ) -> None:
        self._editor, self.quantizers = editor, quantizers
        self._values = {value.name: value for value in edit.values(editor.model)}
        self._codes: dict[tuple[Quantizer, ir.Graph | None], ir.Value] = {}
        self._unquantized: dict[tuple[Quantizer, ir.Graph | None], ir.Value] = {}
        self._rotation: ir.Value | None = None
        self._places = {node: place for place, node in enumerate(editor.model.graph.all_nodes())}
        self._parameters: dict[QParams, list[ir.Value]] = {}
        # The Mul and Add nodes that apply transforms, which a neighbour may be able to absorb.
        self.affine_nodes: list[ir.Node] = []
        for quantizer in quantizers:
            if quantizer.at_source:
                self._quantize_at_source(quantizer)

    def original(self, quantizer: Quantizer) -> ir.Value:
        """The float tensor that `quantizer` quantizes."""
        return self._values[quantizer.tensor]

    def rebind(self, old: ir.Value, new: ir.Value) -> None:
        """Note that `new` is about to take the place of `old`."""
        self._values[old.name] = new

    def read(
        self, quantizer: Quantizer, reader: ir.Node, rearranged: ir.Value | None = None
    ) -> ir.Value:
        """The dequantized, still transformed tensor, in front of `reader`."""
        inputs = [rearranged or self.codes(quantizer, reader), *self._qparams(quantizer)]
        return self._editor.before(reader, "DequantizeLinear", inputs, f"{quantizer.tensor}_dq")

    def codes(self, quantizer: Quantizer, reader: ir.Node) -> ir.Value:
        key = quantizer, None if quantizer.at_source else reader.graph
        if key not in self._codes:
            first = self._first_reader(quantizer, reader)
            inputs = [self._transformed(quantizer, first), *self._qparams(quantizer)]
            self._codes[key] = self._editor.before(
                first, "QuantizeLinear", inputs, f"{quantizer.tensor}_q"
            )
        return self._codes[key]

    def transformed(self, quantizer: Quantizer, reader: ir.Node) -> ir.Value:
        """The float tensor in transformed units, where it has no static scale."""
        if (key := (quantizer, reader.graph)) not in self._unquantized:
            first = self._first_reader(quantizer, reader)
            self._unquantized[key] = self._transformed(quantizer, first)
        return self._unquantized[key]

    def _first_reader(self, quantizer: Quantizer, reader: ir.Node) -> ir.Node:
        """Readers are not rewritten in the order in which they run."""
        others = (
            node for node in self.original(quantizer).consumers() if node.graph is reader.graph
        )
        return min(
            (x for x in (reader, *others) if x in self._places), key=self._places.__getitem__
        )

    def _restoring(self, quantizer: Quantizer, codes: ir.Value) -> list[ir.Node]:
        editor, transform = self._editor, self.quantizers[quantizer].transform
        nodes = [
            editor.node(
                "DequantizeLinear", [codes, *self._qparams(quantizer)], f"{quantizer.tensor}_dq"
            )
        ]
        if transform is not None:
            for op_type, operand in ("Mul", transform.scale), ("Add", transform.shift):
                if operand is not None:
                    stem = f"{quantizer.tensor}_restore"
                    inputs = [
                        nodes[-1].outputs[0],
                        editor.constant(transform.shaped(operand), stem),
                    ]
                    nodes.append(editor.node(op_type, inputs, stem))
        return nodes

    def _quantize_at_source(self, quantizer: Quantizer) -> None:
        value = self.original(quantizer)
        node = self._editor.node(
            "QuantizeLinear", [value, *self._qparams(quantizer)], f"{quantizer.tensor}_q"
        )
        producer, codes = value.producer(), node.outputs[0]
        assert producer is not None
        # Float readers get the original units back. Where there are none, these nodes are removed.
        restoring = self._restoring(quantizer, codes)
        producer.append([node, *restoring])
        self._editor.take_over(value, restoring[-1].outputs[0])
        node.replace_input_with(0, value)
        self._codes[quantizer, None], self._values[quantizer.tensor] = (
            codes,
            restoring[-1].outputs[0],
        )

    def _transformed(self, quantizer: Quantizer, reader: ir.Node) -> ir.Value:
        value = self.original(quantizer)
        transform = self.quantizers[quantizer].transform
        if transform is None:
            return value
        offset = None if transform.shift is None else -transform.shift * transform.gain
        for op_type, operand in ("Mul", transform.gain), ("Add", offset):
            if operand is not None:
                stem = f"{quantizer.tensor}_equalise"
                inputs = [value, self._editor.constant(transform.shaped(operand), stem)]
                node = self._editor.node(op_type, inputs, stem)
                reader.prepend(node)
                self.affine_nodes.append(node)
                value = node.outputs[0]
        return self._rotated(value, transform, reader) if transform.rotated_rank else value

    def _rotated(self, value: ir.Value, transform: Transform, reader: ir.Node) -> ir.Value:
        editor, stem, width = self._editor, f"{reader.name}_rotation", len(transform.scale)
        kept = [0] * (transform.rotated_rank - 1)
        self._rotation = self._rotation or editor.constant(ROTATION, "rotation")
        grouped, whole = (
            editor.constant(np.array([*kept, *last], np.int64), f"{stem}_shape")
            for last in ([width // GROUP, GROUP], [width])
        )
        value = editor.before(reader, "Reshape", [value, grouped], f"{stem}_groups")
        value = editor.before(reader, "MatMul", [value, self._rotation], stem)
        return editor.before(reader, "Reshape", [value, whole], f"{stem}_rows")

    def _qparams(self, quantizer: Quantizer) -> list[ir.Value]:
        qparams = self.quantizers[quantizer].qparams
        if qparams not in self._parameters:
            zero_point = integer_tensor(np.asarray(qparams.zero_point), qparams.type.name)
            self._parameters[qparams] = [
                self._editor.constant(np.float32(qparams.scale), "scale"),
                self._editor.constant(zero_point, "zero_point"),
            ]
        return self._parameters[qparams]
